"""Check this machine, or a cluster. Every wait has an end, whatever the workers do."""

import asyncio
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from functools import partial
from importlib import import_module
from ipaddress import ip_address
from typing import Any, NamedTuple

from distributed import Client, Worker
from distributed.comm import get_address_host, parse_address
from distributed.versions import VersionMismatchWarning

from distgpu.backend.checkup import check_backend
from distgpu.backend.findings import Finding, Verdict, attempt, describe_error
from distgpu.backend.select import INSTALL_CURE, resolve_backend
from distgpu.runtime.local_cluster import ClusterChoice
from distgpu.runtime.settings import backend_setting
from distgpu.runtime.software import installed, list_versions, mismatches
from distgpu.runtime.watch import EMPTY_TIMEOUTS, Watch
from distgpu.runtime.wire import error_of

_SILENCE_CURE = "Read its log and restart it, or if it is only slow raise distgpu.worker-timeout."
_LOSS_CURE = "It has died, or the scheduler cannot reach its port. Read its log."
_IMPORT_CURE = "Install the client's distgpu there, and restart the cluster."
_PEER_CURE = (
    "Workers send to one another. Open their ports to each other, or give them a common network "
    "with --interface."
)


class Section(NamedTuple):
    title: str
    findings: Iterable[Finding]


def check_machine() -> Iterator[Section]:
    yield Section("This machine", _check_here(backend_setting()))


def _check_here(setting: str) -> Iterator[Finding]:
    yield list_versions(installed())
    for finding in check_backend(setting):
        yield finding
    if finding.verdict is not Verdict.FAULT and resolve_backend(setting) == "gpu":
        found = attempt("dask-cuda", lambda: import_module("dask_cuda").__version__, INSTALL_CURE)
        # Only the clusters that a workflow starts need it.
        yield found._replace(verdict=Verdict.WARNING) if found.cure else found


def check_cluster(address: str, n_workers: int | None) -> Iterator[Section]:
    """The client's own device is left alone, since it is often a login node's."""
    setting, versions = backend_setting(), installed()
    yield Section("Client", [list_versions(versions)])
    warnings.simplefilter("ignore", VersionMismatchWarning)
    with ClusterChoice(address).connect(), Watch(Client.current()) as watch:
        workers = _await_workers(watch, n_workers)
        # A scheduler that listens everywhere is also at loopback, so ask for its own address.
        access = _check_access([watch.scheduler_address(), *workers])
        calls = {worker: _start(watch, worker, installed) for worker in workers}
        calls[address] = watch.start(partial(watch.client.run_on_scheduler, installed))
        replies = _replies(watch, calls)
        answering = {w: replies[w] for w in workers if not isinstance(replies[w], Finding)}
        compare = partial(_compare, known={"the client": versions, **answering})
        general = [access, _count(workers, n_workers), *compare(replies[address])]
        yield Section(f"Scheduler {address}", general)

        checks = _check_workers(watch, list(answering), setting)
        alike: dict[tuple[Finding, ...], list[str]] = {}
        for worker in workers:
            findings = *compare(replies[worker]), *checks.get(worker, [])
            alike.setdefault(findings, []).append(worker)
        for findings, group in alike.items():
            yield Section(f"Worker{'s' * (len(group) > 1)} {', '.join(group)}", findings)


def _check_workers(watch: Watch, ring: list[str], setting: str) -> dict[str, list[Finding]]:
    """Each runs a kernel, and calls the next."""
    calls = {
        worker: _start(watch, worker, _check_worker, setting, peer, watch.timeout / 2)
        for worker, peer in zip(ring, ring[1:] + ring[:1], strict=True)
    }
    replies = _replies(watch, calls).items()
    return {worker: [found] if isinstance(found, Finding) else found for worker, found in replies}


def _await_workers(watch: Watch, wanted: int | None) -> list[str]:
    """As long as a job would wait for its first worker."""
    deadline = time.monotonic() + EMPTY_TIMEOUTS * watch.timeout
    while len(watch.workers()) < (wanted or 0) and time.monotonic() < deadline:
        watch.pause([])
    return sorted(watch.workers(now=True))


def _count(workers: list[str], wanted: int | None) -> Finding:
    if len(workers) >= (wanted or 1):
        return Finding("workers", str(len(workers)))
    cure = "Read the workers' logs. They need this address, and its certificates if it has TLS."
    text = f"{len(workers)} of {wanted} have joined" if wanted else "none has joined"
    return Finding("workers", text, Verdict.FAULT, cure)


def _check_access(addresses: list[str]) -> Finding:
    plain = [address for address in addresses if parse_address(address)[0] != "tls"]
    if exposed := [address for address in plain if not _is_loopback(get_address_host(address))]:
        text = f"no TLS, so whoever reaches {exposed[0]} can run code there"
        return Finding("access", text, Verdict.WARNING, "Turn on TLS: see docs/clusters.md.")
    return Finding("access", "no TLS, on loopback" if plain else "TLS")


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _compare(reply: dict[str, str] | Finding, known: dict[str, dict[str, str]]) -> list[Finding]:
    if isinstance(reply, Finding):
        return [reply]
    return [list_versions(reply), *mismatches(reply, known)]


def _start(watch: Watch, worker: str, function: Callable[..., Any], *args: Any) -> Future[Any]:
    async def call() -> Any:
        return (await watch.client.run(function, *args, workers=[worker]))[worker]

    return watch.start(call)


def _replies(watch: Watch, calls: dict[str, Future[Any]]) -> dict[str, Any]:
    """What each call returns in time, or else a fault."""
    wait(calls.values(), watch.timeout)
    replies = {}
    for name, call in calls.items():
        if not call.done():
            text = f"none in {watch.timeout:g} s"
            replies[name] = Finding("answer", text, Verdict.FAULT, _SILENCE_CURE)
        elif error := error_of(call):
            is_lost = isinstance(error, OSError | CancelledError)
            cure = _LOSS_CURE if is_lost else _IMPORT_CURE
            replies[name] = Finding("answer", describe_error(error), Verdict.FAULT, cure)
        else:
            replies[name] = call.result()
    return replies


async def _check_worker(setting: str, peer: str, seconds: float, dask_worker: Worker) -> Any:
    kernels = asyncio.to_thread(lambda: list(check_backend(setting)))
    findings, link = await asyncio.gather(kernels, _call_peer(dask_worker, peer, seconds))
    return findings if peer == dask_worker.address else [*findings, link]


async def _call_peer(worker: Worker, peer: str, seconds: float) -> Finding:
    try:
        await asyncio.wait_for(worker.rpc(peer).ping(), seconds)
    except OSError:
        return Finding("network", f"cannot reach worker {peer}", Verdict.FAULT, _PEER_CURE)
    return Finding("network", "reaches another worker")
