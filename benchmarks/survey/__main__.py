"""Time every public call beside its peer: python -m benchmarks.survey [PATTERN]

Each case changes one thing in the usual one. A row is printed for each, and then a table of
speed-ups. The pattern picks among names such as "knn, width 3".
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dask
import numpy as np
import zarr
from distributed import Client
from threadpoolctl import threadpool_limits

import distgpu
from benchmarks.device import ON_GPU
from benchmarks.inputs import SENTENCES, make_rows
from benchmarks.measure import best_time, chosen
from benchmarks.survey.calls import CALLS, Call
from benchmarks.survey.peers import PEERS, for_peer
from benchmarks.tables import header, milliseconds, row
from distgpu.backend.arrays import to_host
from distgpu.runtime.local_cluster import local_cluster

QUERIES = 10_000 if ON_GPU else 1_000
REPEATS = 5


class Change(NamedTuple):
    name: str
    scale: int | None = 1
    """Times the usual number of rows. None stands for 1,000 rows."""
    width: int = 100
    kind: str = "float32"
    interface: str = "arrays"


CHANGES = [
    Change("usual"),
    Change("1,000 rows", None),
    Change("ten times", 10),
    *(Change(f"width {width:,}", width=width) for width in (3, 384, 1_009, 3_072)),
    *(Change(kind, kind=kind) for kind in ("unit length", "uint8", "half equal", "outlier")),
    *([Change("sentences", kind="sentences")] if SENTENCES in os.environ else []),
    *(Change(name, interface=name) for name in ("NumPy", "Zarr", "CLI")[not ON_GPU :]),
]


class Case(NamedTuple):
    call: Call
    change: Change

    def __str__(self) -> str:
        return f"{self.call.name}, {self.change.name}"


def make_arrays(call: Call, change: Change) -> dict[str, Any]:
    n = call.usual_rows * change.scale if change.scale else 1_000
    X = make_rows(change.kind, n, change.width)
    queries = make_rows(change.kind, min(len(X), QUERIES), change.width, 1)
    side = X[:, 0].astype(np.float32) + X[:, 1]
    return {"X": X, "queries": queries, "y": (side > side[:99].mean()).astype(np.int32)}


def ours(call: Call, *given: Any) -> Any:
    """Lazy results are computed, so that every interface does all the work."""
    if call.model:
        model, *arrays = given
        result = getattr(model, call.name.partition(".")[2])(*arrays, **call.options)
    elif isinstance(target := getattr(distgpu, call.name), type):
        result = target(**call.options).fit(*given)
    else:
        result = target(*given, **call.options)
    per_row = (getattr(result, name, None) for name in ("labels_", "indices", "duplicate_of"))
    lazy = [*(result if isinstance(result, tuple) else [result]), *per_row]
    dask.compute(*filter(dask.is_dask_collection, lazy))
    return result


def sizes_of(model: Any) -> dict[str, int]:
    """What an index chose by default, which its peer must be told."""
    return {n: getattr(model, f"{n}_") for n in ("n_lists", "pq_dim") if hasattr(model, f"{n}_")}


def theirs(call: Call, sizes: dict[str, int], *given: Any) -> Any:
    models, arrays = given[: bool(call.model)], given[bool(call.model) :]
    return PEERS[call.name](*models, *map(for_peer, arrays), **sizes)


def arguments(call: Call, arrays: dict[str, Any]) -> list[Any]:
    return [arrays[name] for name in call.arrays.values()]


@contextmanager
def through(interface: str, arrays: dict[str, Any]) -> Iterator[tuple[dict[str, Any], Path]]:
    """The arrays as that interface has them, and the folder of those that are stored."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if interface != "arrays":
            arrays = {name: to_host(array) for name, array in arrays.items()}
        if interface in ("Zarr", "CLI"):
            create = partial(zarr.create_array, compressors=None)
            arrays = {name: create(folder / name, data=array) for name, array in arrays.items()}
        if interface == "Zarr":
            stack.enter_context(Client(stack.enter_context(local_cluster(1))))
        if interface == "arrays" and not ON_GPU:
            stack.enter_context(threadpool_limits(1))
        yield arrays, folder


def time_commands(call: Call, folder: Path, sizes: dict[str, int]) -> list[float]:
    step = {"name": "it", "run": call.step, **call.arrays, **call.options}
    (folder / "flow.yaml").write_text(json.dumps({"output": "out", "steps": [step]}))
    commands = [["distgpu", "run", folder / "flow.yaml", "--rerun"]]
    commands += [["benchmarks.survey.peers", call.name, folder, json.dumps(sizes)]]
    run = partial(subprocess.run, check=True, capture_output=True)
    return [
        best_time(partial(run, [sys.executable, "-m", *command]), 1)[0]
        for command in commands[: 1 + (call.name in PEERS)]
    ]


def measure(call: Call, change: Change) -> list[float]:
    """Our time, and the peer's if there is one."""
    arrays, fit = make_arrays(call, change), call.model or call
    has_peer = call.name in PEERS
    fitted = ours(fit, *arguments(fit, arrays)) if call.model or "IVF" in call.name else None
    sizes = sizes_of(fitted)
    sides: list[Callable[..., Any]] = [partial(ours, call), partial(theirs, call, sizes)]
    if call.model:
        peer = theirs(fit, sizes, *arguments(fit, arrays)) if has_peer else None
        sides = [partial(ours, call, fitted), partial(theirs, call, {}, peer)]
    # One thread's CPU time is steady on a machine that other work shares.
    clock = time.perf_counter if ON_GPU or change.interface != "arrays" else time.process_time
    with through(change.interface, arrays) as (arrays, folder):
        if change.interface == "CLI":
            return time_commands(call, folder, sizes)
        calls = (partial(side, *arguments(call, arrays)) for side in sides[: 1 + has_peer])
        return [best_time(own, REPEATS, clock)[0] for own in calls]


def cases() -> Iterator[Case]:
    for call in CALLS.values():
        has_command = call.step and not call.model
        yield from (Case(call, own) for own in CHANGES if has_command or own.interface != "CLI")


def main() -> None:
    warnings.simplefilter("ignore")
    ratios: dict[str, dict[Change, str]] = {}
    header("Case", "distgpu", "Peer", "Speed-up")
    for case in chosen(__doc__, cases()):
        own, *peer = seconds = measure(*case)
        ratio = f"{peer[0] / own:.1f}" if peer else ""
        ratios.setdefault(case.call.name, {})[case.change] = ratio
        row(case, *[*map(milliseconds, seconds), ""][:2], ratio)
    changes = [change for change in CHANGES if any(change in own for own in ratios.values())]
    header("Call", *(change.name for change in changes))
    for name, own in ratios.items():
        row(f"`{name}`", *(own.get(change, "") for change in changes))


if __name__ == "__main__":
    main()
