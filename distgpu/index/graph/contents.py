"""The contents of a graph index: its rows, their links on each level, and their ids."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from distgpu.backend.arrays import on_gpu, to_host
from distgpu.backend.footprint import Searching
from distgpu.backend.metrics import EUCLIDEAN, Metric
from distgpu.backend.precision import Precision, precision_for
from distgpu.backend.protocol import Array, Backend, NonFiniteError
from distgpu.backend.select import backend_holding
from distgpu.formats.faiss_file import Workshop
from distgpu.formats.saved import SavedResult
from distgpu.index.contents import Found, Original, SearchOptions
from distgpu.index.graph import jobs
from distgpu.index.graph.export import as_faiss
from distgpu.index.graph.layers import Layers, Summit, places_of, row_types
from distgpu.index.graph.search import Searcher, search_bytes
from distgpu.index.graph.space import prepared_bytes
from distgpu.index.graph.walking import Walker
from distgpu.runtime.block import Block
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.fitted import storable_type
from distgpu.runtime.inputs import BadRowError, Home, Input, as_input
from distgpu.runtime.job import Job, Work
from distgpu.runtime.jobs import checkpoint_for, run
from distgpu.runtime.output import Path
from distgpu.runtime.peers import Peers
from distgpu.runtime.residence import backend_here, end_to_end, may_stay, scratch_room
from distgpu.runtime.saving import Saving
from distgpu.runtime.shelved_jobs import Output, run_shelved
from distgpu.runtime.shelves import Shelf
from distgpu.runtime.table import Table

MOST_ROWS = (1 << 31) - 1
"""Links are int32, as Faiss's are."""
MEASURED_BEAMS = 16, 32, 64, 128, 256


@dataclass(frozen=True, eq=False)
class Network:
    design: jobs.Design
    width: int
    dtype: np.dtype
    arrays: dict[str, Any] = field(default_factory=dict)
    """By their saved names, each with a part for each row. With no ids, rows go by number."""
    summit: Summit = Summit()  # noqa: RUF009
    _resident: dict[Backend, tuple[Walker, Shelf | None]] = field(default_factory=dict, init=False)
    """What a search has brought to this process's device."""
    favours_own_rows = True

    @classmethod
    def from_saved(cls, design: jobs.Design, saved: SavedResult) -> "Network":
        values, arrays = saved.values, {name: Dataset(saved.source(name)) for name in saved.names}
        summit = Summit(values["entry"], values["top_level"])
        return cls(design, values["width"], np.dtype(values["dtype"]), arrays, summit)

    @property
    def n_rows(self) -> int:
        return self.arrays["levels"].shape[0] if self.arrays else 0

    @property
    def metric(self) -> Metric:
        return self.design.metric

    @property
    def precision(self) -> Precision:
        return precision_for(self.dtype)

    @property
    def most_probes(self) -> int:
        return self.n_rows

    def added(
        self, rows: Input, ids: Input | None, checkpoint: Path, saving: Saving | None
    ) -> "Network":
        require_few_enough(self.n_rows + rows.shape[0])
        try:
            return self._with(rows, ids, checkpoint, saving)
        except BadRowError:
            if self.n_rows:
                _name_bad_row(rows)
            raise

    def _with(
        self, rows: Input, ids: Input | None, checkpoint: Path, saving: Saving | None
    ) -> "Network":
        is_same = not self.n_rows or rows.dtype == self.dtype
        dtype = (
            storable_type(rows.dtype) if is_same else precision_for(rows.dtype, self.dtype).dtype
        )
        whole = _appended(self._input("vectors"), rows, dtype) if self.n_rows else rows
        companions = self._layers() + self._all_ids(ids, rows.shape[0])
        spec = self._spec()._replace(has_ids=ids is not None or "ids" in self.arrays)
        # Rows that were joined in memory are a copy already.
        with_rows = whole is rows or whole.home is Home.LAZY or saving is not None
        job = jobs.building_job(whole, spec, companions, with_rows)
        names, grown = list(jobs.result_types(whole, spec, with_rows)), replace(self, dtype=dtype)
        output = saving and Output(saving, names, grown._values, form=lambda stored: stored)
        parameters = self.design._asdict() | {"metric": self.metric.name, "earlier": self.n_rows}
        summit, arrays = run_shelved(
            job,
            jobs.build_index,
            spec,
            with_rows,
            checkpoint=checkpoint_for(checkpoint, job, parameters),
            output=output,
        )
        made = dict(zip(names, arrays, strict=True))
        return replace(grown, arrays={"vectors": whole.data} | made, summit=summit)

    def _all_ids(self, ids: Input | None, count: int) -> list[Input]:
        if ids is None and "ids" not in self.arrays:
            return []
        ids = ids or Input("ids", np.arange(self.n_rows, self.n_rows + count), Home.HOST)
        if not self.n_rows:
            return [ids]
        (old,) = self._ids() or [Input("ids", np.arange(self.n_rows), Home.HOST)]
        return [_appended(old, ids, np.dtype(np.int64))]

    def searcher(self, options: SearchOptions) -> Callable[[Array], Found]:
        n_probes = min(options.n_probes, self.most_probes)
        return partial(self._search, options._replace(n_probes=n_probes, source=None))

    def _search(self, options: SearchOptions, queries: Array) -> Found:
        if on_gpu(queries) and backend_holding(queries).find_non_finite(queries) is not None:
            raise NonFiniteError
        if resident := self._here():
            walker, ids = resident
            shape = len(queries), self.width, self.precision.dtype.itemsize, self.design.degree
            each = search_bytes(*shape, options, bool(walker.whole))[1]
            scanned = 0 if options.allow is None else len(options.allow) * self.width * 16
            room = scratch_room(walker.backend, len(queries) * each + scanned)
            return Searcher(replace(walker, room=room), ids, options)(queries)
        spec, companions = self._spec(), self._layers() + self._ids()
        job = jobs.searching_job(self._input("vectors"), spec, companions, len(queries), options)
        return run(job, jobs.search_index, spec, to_host(queries), options)[0]

    def _here(self) -> tuple[Walker, Shelf | None] | None:
        """The graph and its ids on this process's device, where they stay. None if they cannot."""
        home = self._input("vectors").home
        if not (backend := backend_here(home)):
            return None
        if backend not in self._resident:
            searching = Searching(self.width, self.dtype, self.metric, self.precision, 1)
            added = self.n_rows * prepared_bytes(backend, searching)
            size = sum(math.prod(a.shape) * a.dtype.itemsize for a in self.arrays.values())
            if may_stay(backend, home, size + added):
                self._resident[backend] = self._on(backend, may_stay(backend, Home.LAZY, added))
        return self._resident.get(backend)

    def _on(self, backend: Backend, prepares: bool) -> tuple[Walker, Shelf | None]:
        shelved = partial(Shelf, backend, np.array([0, self.n_rows]), 0)
        rows = shelved(self._input("vectors").on(backend))
        links, upper, levels = (given.on(backend) for given in self._layers())
        layers = Layers(*map(shelved, (links, upper, levels, places_of(levels))))
        whole = backend.prepare(rows.array, self.metric, self.precision) if prepares else None
        fixed = backend, Peers(), self.metric, self.precision, rows, layers, self.summit
        ids = next((shelved(given.on(backend)) for given in self._ids()), None)
        return Walker(*fixed, whole, room=0), ids

    def is_exact(self, options: SearchOptions) -> bool:
        return True

    def efforts(self, k: int) -> list[int]:
        return sorted({max(beam, k) for beam in MEASURED_BEAMS})

    def originals(self, source: Sequence[Input] | None) -> list[Original]:
        return [Original(self._input("vectors"), 0)]

    def stored(self) -> tuple[dict[str, Any], dict[str, Any]]:
        arrays = {name: end_to_end([array], array.dtype) for name, array in self.arrays.items()}
        return self._values(self.summit), arrays

    def portable(self) -> "Network":
        arrays = {name: self._input(name).for_pickle() for name in self.arrays}
        return replace(self, arrays=arrays)

    def as_faiss(self, workshop: Workshop, n_probes: int, on_disk: bool | None) -> Any:
        if on_disk:
            raise ValueError("on_disk is for inverted lists. Faiss keeps an HNSW index in memory.")
        arrays = {name: self._input(name) for name in self.arrays}
        return as_faiss(workshop.faiss, self.design, self.width, arrays, self.summit, n_probes)

    def _values(self, summit: Summit) -> dict[str, Any]:
        shape = {"width": self.width, "dtype": self.dtype.name}
        return shape | {"entry": summit.entry, "top_level": summit.top}

    def _spec(self) -> jobs.Spec:
        return jobs.Spec(self.design, self.n_rows, self.summit, "ids" in self.arrays)

    def _input(self, name: str) -> Input:
        return as_input(self.arrays[name], name, self.arrays[name].ndim)

    def _layers(self) -> list[Input]:
        return [self._input(name) for name in row_types(self.design.degree) if self.arrays]

    def _ids(self) -> list[Input]:
        return [self._input("ids")] if "ids" in self.arrays else []


def require_few_enough(n_rows: int) -> None:
    if n_rows > MOST_ROWS:
        raise ValueError(
            f"A GraphIndex holds up to {MOST_ROWS:,} rows, as Faiss's HNSW does, and this one "
            f"would have {n_rows:,}. Build several, or use IVFPQ."
        )


def _appended(old: Input, new: Input, dtype: np.dtype) -> Input:
    """Both end to end, on the old one's device. If either is lazy, nothing is read."""
    if Home.LAZY in (old.home, new.home):
        return Input(new.name, end_to_end([old.data, new.data], dtype), Home.LAZY)
    backend = backend_holding(old.data)
    joined = backend.xp.empty((old.shape[0] + new.shape[0], *old.shape[1:]), dtype)
    joined[: old.shape[0]], joined[old.shape[0] :] = old.data, new.on(backend)
    return Input(new.name, joined, old.home)


def _name_bad_row(rows: Input) -> None:
    """Read new rows by themselves, so that the error has their own numbers and files."""
    work = Work(1, (), 0, method="within room", row_copies=1)
    run(Job(rows, EUCLIDEAN, precision_for(rows.dtype), work), _require_finite)


def _require_finite(table: Table) -> tuple[None, None]:
    def check(block: Block) -> None:
        block.origin.require_finite(block.backend, block.rows.values)

    return table.fold(check, lambda *_: None), None
