"""The contents of an IVF index: a quantizer, the entries of each `add`, and their sources."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from distgpu.backend.inverted import MOST_ENTRIES
from distgpu.backend.metrics import Metric
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Array
from distgpu.backend.select import backend_holding
from distgpu.formats.faiss_file import Workshop
from distgpu.formats.location import Location
from distgpu.index.contents import Found, Original, SearchOptions
from distgpu.index.ivf import sources as recorded
from distgpu.index.ivf.entries import ENTRY_NAMES, Entries, merged_runs, total_sizes
from distgpu.index.ivf.export import as_faiss
from distgpu.index.ivf.filling import Filled, fill_lists
from distgpu.index.ivf.jobs import filling_job
from distgpu.index.ivf.quantizer import Quantizer
from distgpu.index.ivf.refining import refined, verified
from distgpu.index.ivf.scanning import Piece
from distgpu.index.ivf.search import search
from distgpu.index.ivf.sources import Source
from distgpu.index.ivf.storing import entry_arrays, model_arrays, read_lists, values_of
from distgpu.runtime.checkpoint import folder_beside
from distgpu.runtime.inputs import Home, Input
from distgpu.runtime.jobs import checkpoint_for
from distgpu.runtime.output import Path
from distgpu.runtime.residence import backend_here, may_stay
from distgpu.runtime.saving import Saving
from distgpu.runtime.shelved_jobs import Output, run_shelved

MOST_MEASURED_PROBES = 256
MERGED_BYTES = 1 << 30
"""Parts in memory are merged up to this size, so that many small adds leave few of them."""


@dataclass(frozen=True, eq=False)
class Lists:
    quantizer: Quantizer
    parts: tuple[Entries, ...] = ()
    sources: tuple[Source, ...] = ()
    favours_own_rows = False

    @property
    def width(self) -> int:
        return self.quantizer.centres.shape[1]

    @property
    def n_rows(self) -> int:
        return sum(part.count for part in self.parts)

    @property
    def metric(self) -> Metric:
        return self.quantizer.metric

    @property
    def precision(self) -> Precision:
        return self.quantizer.precision

    @property
    def most_probes(self) -> int:
        return len(self.quantizer.centres)

    @property
    def sizes(self) -> np.ndarray:
        return total_sizes(self.parts, self.quantizer.n_labels)

    def added(
        self, rows: Input, ids: Input | None, checkpoint: Path, saving: Saving | None
    ) -> "Lists":
        if saving is None:
            return self._filled(rows, ids, checkpoint, None)._compacted()
        target = Location.of(saving.path, saving.storage_options)
        with folder_beside(target, "entries") as folder:
            kept: Any = checkpoint or folder
            # The new entries wait beside the target, if earlier ones must go before them.
            first = saving._replace(path=(folder / uuid.uuid4().hex).url) if self.parts else saving
            whole = self._filled(rows, ids, kept, first)
            return whole._saved(saving) if self.parts else whole

    def _filled(
        self, rows: Input, ids: Input | None, folder: Path, saving: Saving | None
    ) -> "Lists":
        quantizer, job = self.quantizer, filling_job(self.quantizer, rows, ids)
        parameters = {"fills": self.metric.name, "subspaces": quantizer.subspaces}
        checkpoint = checkpoint_for(folder, job, parameters | quantizer.arrays)

        def sources(filled: Filled) -> list[Source]:
            return [Source.of(rows, filled.digests)]

        output = saving and Output(
            saving,
            ENTRY_NAMES[: len(job.work.results)],
            values=lambda filled: values_of(quantizer, sources(filled)),
            arrays=lambda filled: model_arrays(quantizer, [filled.sizes], sources(filled)),
            form=lambda dataset: dataset,
        )
        call = fill_lists, quantizer, self.n_rows, checkpoint
        filled, arrays = run_shelved(job, *call, checkpoint=checkpoint, output=output)
        parts = *self.parts, Entries.of(arrays, filled.sizes)
        # Only codes need their rows again, to refine.
        kept = recorded.without_rows if quantizer.words is None else recorded.within_memory
        return Lists(quantizer, parts, kept((*self.sources, *sources(filled))))

    def _saved(self, saving: Saving) -> "Lists":
        return replace(self, parts=read_lists(saving.write(*self.stored()))[1])

    def _compacted(self) -> "Lists":
        """Merge the last part with the one before it, once it is half as long as that."""
        parts = list(self.parts)
        while len(parts) > 1 and 2 * parts[-1].count >= parts[-2].count:
            last = parts[-2:]
            is_stored = any(part.home is Home.LAZY for part in last)
            if is_stored or sum(part.nbytes for part in last) > MERGED_BYTES:
                break
            parts[-2:] = [merged_runs(backend_holding(last[0].ids), last)]
        return Lists(self.quantizer, tuple(parts), self.sources)

    def searcher(self, options: SearchOptions) -> Callable[[Array], Found]:
        if self.quantizer.words is None or options.refine == 1:
            return partial(self._search, options)
        sources = recorded.opened(self.sources, options.source, self.width)
        wider = options._replace(k=min(options.k * options.refine, self.n_rows))
        return lambda queries: refined(
            self.quantizer, sources, queries, self._search(wider, queries), options.k
        )

    def _search(self, options: SearchOptions, queries: Array) -> Found:
        pieces = {part: self._piece(part) for part in self.parts}
        found = search(self.quantizer, pieces, queries, options)
        if not self.metric.unit_rows:
            return found
        backend = backend_holding(found.costs)
        is_blank = ~backend.asarray(queries.any(axis=1, keepdims=True)) & (found.rows >= 0)
        return found._replace(costs=backend.xp.where(is_blank, 1, found.costs))

    def _piece(self, part: Entries) -> Piece | None:
        """A part on this process's device, where it then stays. None if it is to be streamed."""
        if not (backend := backend_here(part.home)):
            return None
        if backend not in part.resident and part.count <= MOST_ENTRIES:
            size = sum(own.nbytes for own in self.parts) + part.nbytes * (len(part.sizes) > 1)
            if may_stay(backend, part.home, size):
                coder = self.quantizer.on(backend)
                part.resident[backend] = Piece.of(coder, merged_runs(backend, [part]))
        return part.resident.get(backend)

    def is_exact(self, options: SearchOptions) -> bool:
        return self.quantizer.words is None or options.refine > 1

    def efforts(self, k: int) -> list[int]:
        most = min(self.most_probes, MOST_MEASURED_PROBES)
        return [*(1 << power for power in range((most - 1).bit_length())), most]

    def originals(self, source: Sequence[Input] | None) -> list[Original]:
        if self.quantizer.words is None:
            return [Original(part.inputs[0], part.inputs[-1]) for part in self.parts]
        sources = recorded.opened(self.sources, source, self.width)
        firsts = accumulate((own.length for own in sources), initial=0)
        checked = (verified(self.quantizer, own) for own in sources)
        return list(map(Original, checked, firsts))

    def stored(self) -> tuple[dict[str, Any], dict[str, Any]]:
        arrays = model_arrays(self.quantizer, [part.sizes for part in self.parts], self.sources)
        return values_of(self.quantizer, self.sources), arrays | entry_arrays(self.parts)

    def portable(self) -> "Lists":
        parts = tuple(part.portable() for part in self.parts)
        return Lists(self.quantizer, parts, recorded.without_rows(self.sources))

    def as_faiss(self, workshop: Workshop, n_probes: int, on_disk: bool | None) -> Any:
        return as_faiss(workshop, self.quantizer, self.parts, n_probes, on_disk)
