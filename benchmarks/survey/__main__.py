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
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dask
import numpy as np
import zarr
from distributed import Client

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
REPEATS, LONG_SECONDS = 3, 3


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
    owner, _, method = call.name.partition(".")
    if method:
        result = getattr(given[0], method)(*given[1:], **call.options)
    elif isinstance(target := getattr(distgpu, owner), type):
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


def time_peer(call: Call, models: list[Any], arrays: list[Any], **sizes: int) -> tuple[float, Any]:
    def run() -> Any:
        return PEERS[call.name](*models, *map(for_peer, arrays), **sizes)

    if not ON_GPU and "UMAP" not in call.name:  # These compile nothing, so a long run is enough.
        start, result = time.perf_counter(), run()
        if (seconds := time.perf_counter() - start) > LONG_SECONDS:
            return seconds, result
    return best_time(run, REPEATS)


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


def measure(fit: Call, change: Change) -> Iterator[tuple[Call, list[float]]]:
    """For a call and for its model's methods, our time, and the peer's if there is one."""
    with through(change.interface, make_arrays(fit, change)) as (arrays, folder):
        if change.interface == "CLI":
            yield fit, time_commands(fit, folder, sizes_of(ours(fit, *arguments(fit, arrays))))
            return
        our_models: list[Any] = []
        their_models: list[Any] = []
        for call in fit, *fit.methods:
            given = arguments(call, arrays)
            seconds, result = best_time(partial(ours, call, *our_models, *given), REPEATS)
            times, our_models = [seconds], our_models or [result]
            if call.name in PEERS:
                try:
                    seconds, result = time_peer(call, their_models, given, **sizes_of(result))
                    times, their_models = [*times, seconds], their_models or [result]
                except Exception as error:  # A peer may refuse an input that we take.
                    print(f"The peer of {Case(call, change)} failed: {error!r}", file=sys.stderr)
            yield call, times


def cases() -> Iterator[Case]:
    for call in (call for call in CALLS.values() if call.rows):
        yield from (Case(call, own) for own in CHANGES if call.step or own.interface != "CLI")


def main() -> None:
    warnings.simplefilter("ignore")
    ratios: dict[str, dict[Change, str]] = {}
    header("Case", "distgpu", "Peer", "Speed-up")
    for fit, change in chosen(__doc__, cases()):
        for call, times in measure(fit, change):
            ratio = f"{times[1] / times[0]:.1f}" if times[1:] else ""
            ratios.setdefault(call.name, {})[change] = ratio
            row(Case(call, change), *[*map(milliseconds, times), ""][:2], ratio)
    changes = [change for change in CHANGES if any(change in own for own in ratios.values())]
    header("Call", *(change.name for change in changes))
    for name, own in ratios.items():
        row(f"`{name}`", *(own.get(change, "") for change in changes))


if __name__ == "__main__":
    main()
