"""The doctor on this machine. Without a GPU, faults are planted in CuPy's stand-in."""

import sys
from types import SimpleNamespace

import pytest

from distgpu.backend import checkup, select
from distgpu.backend.findings import Verdict
from distgpu.runtime.checkup import _check_access
from distgpu.runtime.software import mismatches
from tests.gpu import standin
from tests.workflow.helpers import run_command

no_gpu = pytest.mark.skipif(select.count_gpus() > 0, reason="needs a machine with no GPU")


def test_this_machine_passes(backend):
    *_, last = findings = list(checkup.check_backend(backend))
    assert {finding.verdict for finding in findings} == {Verdict.OK}
    assert f"on the {backend.upper()} match NumPy's" in last.text


@no_gpu
def test_a_missing_gpu_is_a_fault_only_if_it_is_asked_for():
    assert next(checkup.check_backend("auto")).verdict is Verdict.WARNING
    finished = run_command("doctor", DASK_DISTGPU__BACKEND="gpu")
    assert finished.returncode == 1
    *_, fault, cure, total = (" ".join(line.split()) for line in finished.stdout.splitlines())
    assert fault.startswith("FAULT driver")
    assert cure.endswith("DASK_DISTGPU__BACKEND=cpu.")
    assert total == "1 fault(s), 0 warning(s)."


def test_one_wrong_answer_is_a_fault(monkeypatch):
    cpu = select.get_backend("cpu")

    def nearest(*arguments, right=cpu.nearest):
        distances, labels = right(*arguments)
        labels[-1] ^= 1
        return distances, labels

    monkeypatch.setattr(cpu, "nearest", nearest)
    *_, last = checkup.check_backend("cpu")
    assert last.verdict is Verdict.FAULT
    assert "1 of 2,000 nearest centres differ" in last.text


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A healthy GPU machine whose parts a test can break. It runs no kernel."""
    triton = pytest.importorskip("triton")
    cupy = standin.import_backend().xp
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    from distgpu.backend.gpu import checkup as tools

    def put(owner, **attributes):
        for name, value in attributes.items():
            monkeypatch.setattr(owner, name, value, raising=False)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_INTERPRET")
    put(select, count_gpus=lambda: 1)
    put(checkup, driver_version=lambda: (13, 0), _run_kernels=str)
    put(cupy, __version__="14")
    put(cupy.cuda, nvrtc=SimpleNamespace(getVersion=lambda: (12, 9)))
    put(cupy.cuda.runtime, runtimeGetVersion=lambda: 12090)
    put(tools, product=lambda x, y: x @ y.T)
    return SimpleNamespace(put=put, patch=monkeypatch, cupy=cupy, triton=triton, tools=tools)


def failing(text):
    def fail(*arguments):
        raise RuntimeError(text)

    return fail


def old_driver(m, version, cupy=12090):
    m.put(checkup, driver_version=lambda: version)
    m.put(m.cupy.cuda.runtime, runtimeGetVersion=lambda: cupy)


def new_assembler(m):
    old_driver(m, (12, 8))
    m.put(m.tools, get_ptxas=lambda architecture: SimpleNamespace(version="13.1"))


@no_gpu
def test_a_healthy_gpu_machine_has_no_fault(machine):
    findings = list(checkup.check_backend("auto"))
    assert {finding.verdict for finding in findings} == {Verdict.OK}
    subjects = "driver CuPy Triton memory GPU compiler cache NVRTC cuBLAS kernel"
    assert [finding.subject for finding in findings] == subjects.split()


@no_gpu
@pytest.mark.parametrize(
    ("subject", "cure", "damage"),
    [
        ("driver", "CUDA 12 or later", lambda m: old_driver(m, (11, 8))),
        ("CuPy", ".[cuda13]", lambda m: m.patch.setitem(sys.modules, "cupy", None)),
        ("CuPy", ".[cuda12]", lambda m: old_driver(m, (12, 8), cupy=13000)),
        ("Triton", "pip install", lambda m: m.patch.setitem(sys.modules, "triton", None)),
        ("memory", "full", lambda m: m.put(m.cupy.cuda.runtime, memGetInfo=failing("no memory"))),
        ("GPU", "newer card", lambda m: m.patch.setitem(standin.card, "major", 7)),
        ("compiler", "Unset", lambda m: m.patch.setenv("TRITON_INTERPRET", "1")),
        ("compiler", "Upgrade the driver", new_assembler),
        ("cache", "TRITON_CACHE_DIR", lambda m: m.patch.setenv("TRITON_CACHE_DIR", __file__)),
        ("NVRTC", ".[cuda13]", lambda m: m.put(m.cupy.cuda.nvrtc, getVersion=failing("gone"))),
        ("cuBLAS", ".[cuda13]", lambda m: m.put(m.tools, product=failing("no libcublas"))),
    ],
)
def test_each_broken_part_is_named_alone_with_its_cure(machine, subject, cure, damage):
    damage(machine)
    (found,) = (f for f in checkup.check_backend("auto") if f.verdict is not Verdict.OK)
    assert found.subject == subject
    assert cure in found.cure


@pytest.mark.parametrize(
    ("own", "verdicts"),
    [
        ({}, []),
        ({"Python": "3.11.9"}, []),
        ({"Python": "3.12.7"}, [Verdict.FAULT]),
        ({"dask": "2"}, [Verdict.FAULT]),
        ({"numpy": "2"}, [Verdict.WARNING]),
        ({"triton": "1"}, []),
        ({"triton": "2"}, [Verdict.WARNING]),
    ],
)
def test_versions_are_held_against_the_client_or_else_another_worker(own, verdicts):
    client = {"Python": "3.11.7", "dask": "1", "numpy": "1"}
    others = {"the client": client, "a worker": client | {"triton": "1"}}
    assert [finding.verdict for finding in mismatches(client | own, others)] == verdicts


@pytest.mark.parametrize(
    ("address", "verdict"),
    [
        ("tcp://127.0.0.1:1", Verdict.OK),
        ("tcp://[::1]:1", Verdict.OK),
        ("tls://head.example:1", Verdict.OK),
        ("tcp://head.example:1", Verdict.WARNING),
    ],
)
def test_an_address_beyond_loopback_needs_tls(address, verdict):
    assert _check_access([address]).verdict is verdict
