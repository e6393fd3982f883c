"""What a process has installed, and how that differs from what the others have."""

import hashlib
import platform
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from distgpu.backend.findings import Finding, Verdict
from distgpu.runtime.inputs import current_client
from distgpu.runtime.watch import Watch
from distgpu.version import __version__

PATIENCE_SECONDS = 10
_SHARED = ("dask", "distributed", "cloudpickle", "numpy", "scipy", "numba", "zarr", "pyarrow")
_FOR_GPUS = ("cupy", "cupy-cuda12x", "cupy-cuda13x", "triton", "dask-cuda")
_MUST_MATCH = ("distgpu", "Python", "dask", "distributed")


def installed() -> dict[str, str]:
    """Versions by package. This imports none of them, so it is quick in an event loop."""
    versions = {"distgpu": f"{__version__}+{_source_digest()}", "Python": platform.python_version()}
    for package in (*_SHARED, *_FOR_GPUS):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def installed_on_workers() -> list[dict[str, str]]:
    """Each distinct set of versions. There are none if the cluster does not answer in time."""
    if client := current_client():
        with suppress(OSError, CancelledError), Watch(client) as watch:
            call = watch.start(lambda: client.run(installed, on_error="ignore"))
            replies = call.result(PATIENCE_SECONDS).values()
            return list({str(versions): versions for versions in replies}.values())
    return []


def _source_digest() -> str:
    """Two clones can differ and have one version."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def list_versions(versions: Mapping[str, str]) -> Finding:
    return Finding("versions", ", ".join(map(" ".join, versions.items())))


def mismatches(
    own: Mapping[str, str], others: Mapping[str, Mapping[str, str]]
) -> Iterator[Finding]:
    """Each package is held against the first of the `others` that has it."""
    for package in ("distgpu", "Python", *_SHARED, *_FOR_GPUS):
        holder = next((name for name in others if package in others[name]), None)
        if holder is None or (package in _FOR_GPUS and package not in own):
            continue
        version, expected = own.get(package, "missing"), others[holder][package]
        if _release(package, version) != _release(package, expected):
            is_fatal = package in _MUST_MATCH or package not in own
            yield Finding(
                "mismatch",
                f"{package} is {version} here, and {expected} on {holder}",
                Verdict.FAULT if is_fatal else Verdict.WARNING,
                f"Install the same {package} everywhere, and restart the cluster.",
            )


def _release(package: str, version: str) -> str:
    """Python's patch releases read one another's pickled code."""
    return version.rpartition(".")[0] if package == "Python" else version
