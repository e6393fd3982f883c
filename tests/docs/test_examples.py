"""Every code block of the manual runs, or is listed here with what it would need."""

import re
import subprocess
import sys
from contextlib import chdir, contextmanager
from unittest import mock

import fsspec
import pytest

from distgpu.backend.metrics import DISTANCES
from distgpu.backend.select import count_gpus
from tests.docs.pages import PAGES, examples
from tests.docs.reader import Reader
from tests.formats.conftest import bucket, s3_server  # noqa: F401
from tests.gpu.standin import import_backend, interpreting

EXEMPT = {
    "scripts/quickstart": "an install",
    "from dask_cuda import": "a GPU",
    "dask cuda worker tls://": "a GPU",
    "dask cuda worker ucx://": "a GPU",
    "sbatch --nodes": "SLURM",
    "docker build": "Docker",
    "kubectl apply": "Kubernetes",
}
"""By a phrase that only one example has, what that example needs."""

SCHEDULER, BUCKET = "tls://head:8786", "s3://bucket"
# scanpy's default weights compile umap-learn for half a minute. tests/neighbors checks those.
SCANPY_WEIGHTS = "transformer=given)", "transformer=given, method='gauss')"


def is_exempt(example):
    return any(phrase in example.text for phrase in EXEMPT)


def on_loopback(text, folder, request):
    """The text, with this test's own servers in place of any that it names."""
    for address in re.findall(r"\w+://[\w.:-]*", text):
        assert address in (SCHEDULER, BUCKET), f"no server stands in for {address}"
    if SCHEDULER in text:
        text = text.replace(SCHEDULER, request.getfixturevalue("scheduler_address"))
    if BUCKET in text:
        url = request.getfixturevalue("bucket")
        fsspec.filesystem("s3").put(str(folder / "products"), f"{url}/products", recursive=True)
        text = text.replace(BUCKET, url)
    return text


@contextmanager
def cupy_for(text):
    """Without a GPU, a kernel is interpreted."""
    if "import cupy" not in text or count_gpus():
        yield
        return
    pytest.importorskip("triton")
    with interpreting(), pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", import_backend().launch.cp)
        yield


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
@mock.patch.dict(DISTANCES)  # An example adds to it.
def test_the_examples_of_a_page_run_in_order(page, folder, request):
    reader = Reader()
    for example in examples(page):
        if not is_exempt(example):
            print(f"Following {example.place}")
            text = on_loopback(example.text, folder, request).replace(*SCANPY_WEIGHTS)
            with chdir(folder), cupy_for(text):
                reader.follow(example._replace(text=text))


@pytest.mark.parametrize("phrase", EXEMPT)
def test_an_exemption_covers_one_example_that_parses(phrase):
    (example,) = (e for page in PAGES for e in examples(page) if phrase in e.text)
    if example.language == "python":
        compile(example.text, example.place, "exec")
    else:
        subprocess.run(["sh", "-n"], input=example.text, text=True, check=True)
