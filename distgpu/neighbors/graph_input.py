"""A graph as a job's input: its distances are the rows, and its indices the first companion."""

from distgpu.backend.protocol import Array
from distgpu.backend.selection import Neighbours
from distgpu.runtime.block import Block
from distgpu.runtime.inputs import Input, as_input
from distgpu.runtime.shelves import Shelf
from distgpu.runtime.table import Table


def as_inputs(lists: Neighbours) -> tuple[Input, Input]:
    """The distances and the indices, under two names, since a job tells inputs apart by name."""
    return as_input(lists.costs, "X's graph"), as_input(lists.ids, "X's neighbours")


def read_distances(table: Table) -> Shelf:
    return table.shelves.of_rows(Block.finite_values)


def require_rows(ids: Array) -> None:
    """Refuse a whole graph's indices if one of them is no row."""
    if (is_bad := (ids < 0) | (ids >= len(ids))).any():
        row = int(is_bad.any(axis=1).argmax())
        raise ValueError(f"X's graph has a neighbour that is no row, in row {row:,}. Mend it.")
