"""Each worker encodes its own rows, and sends the entries to the owners of their places."""

import math
from functools import partial
from operator import add
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from distgpu.backend.protocol import Array
from distgpu.index.ivf.quantizer import Quantizer
from distgpu.index.ivf.sources import add_digests, no_digests
from distgpu.runtime.block import Block
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.shelves import SORTING_BYTES, RowResults
from distgpu.runtime.table import Table

if TYPE_CHECKING:
    from distgpu.runtime.checkpoint import Checkpoint

ENTRY_COPIES = 4
"""While an entry is sent and put in place."""


class Filled(NamedTuple):
    sizes: np.ndarray
    """As in `Entries`, with one run."""
    digests: np.ndarray


def moving_bytes(entry_bytes: int) -> int:
    return SORTING_BYTES + ENTRY_COPIES * entry_bytes


def fill_lists(
    table: Table, quantizer: Quantizer, first_row: int, checkpoint: "Checkpoint | None"
) -> tuple[Filled, RowResults]:
    """Its results are the codes, the ids if any were given, and the rows, all sorted by list."""
    shelves, xp, (code_type, *key_types) = table.shelves, table.backend.xp, table.work.results
    # Codes move as the widest integers that they are a whole number of.
    carrier = np.dtype(f"u{math.gcd(code_type.itemsize, 8)}")
    shape = (code_type.itemsize // carrier.itemsize,)
    labels, codes = shelves.new((), np.int32), shelves.new(shape, carrier)
    coder, digests = quantizer.on(table.backend), no_digests(table.n_rows, table.width)

    def encode(block: Block, _: Array) -> tuple[Array, Array]:
        found, entries = coder.encode(block.values, code_type)
        return found, entries.view(carrier)

    remembered = checkpoint and partial(checkpoint.remembering, encode, table.snapshot_share)

    def shelve(block: Block) -> None:
        own = range(block.start, block.start + len(block))
        found, entries = (remembered or encode)(block, xp.zeros(1))
        labels.write(own, found)
        codes.write(own, entries)
        add_digests(block, digests)
        report(Advanced("encoding", own.stop - shelves.own.start, len(shelves.own)))

    table.fold(shelve, lambda *_: None)
    table.end_pass()

    report(Advanced("gathering the lists"))
    listed = shelves.new(shape, carrier)
    keys = [shelves.new((), dtype) for dtype in key_types]
    batches = list(shelves.batches(moving_bytes(table.work.result_bytes)))
    edges, placed = shelves.sorting(batches, labels.read, quantizer.n_labels)
    for own, places in placed:
        values = *table.companions(own), xp.arange(first_row + own.start, first_row + own.stop)
        shelves.put(places, (listed, codes.read(own)), *zip(keys, values, strict=True))

    def results(own: range) -> list[Array]:
        return [listed.read(own).view(code_type.base), *(shelf.read(own) for shelf in keys)]

    return Filled(np.diff(edges)[None], table.peers.fold(lambda: digests, add)), results
