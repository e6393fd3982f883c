"""Turn what a step names into inputs: files from a folder, and the steps before it."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from distgpu.formats.listing import place_of
from distgpu.formats.location import Location
from distgpu.formats.saved import read_result
from distgpu.formats.source import TEXT
from distgpu.formats.stamps import stamp
from distgpu.loading import load
from distgpu.neighbors.graph import Graph
from distgpu.neighbors.results import RowArrays
from distgpu.runtime.dataset import Dataset, open
from distgpu.runtime.inputs import as_input
from distgpu.workflow.checks import quote, require_keys, require_known, within
from distgpu.workflow.inputs import (
    Earlier,
    EarlierArray,
    EarlierModel,
    GivenGraph,
    Input,
    Selection,
    Stored,
    stand_ins,
)
from distgpu.workflow.places import read_path, read_place, read_storage_options
from distgpu.workflow.promised import PromisedRows

ARRAY_KEYS = (*inspect.signature(open).parameters, "rows")


@dataclass(frozen=True)
class Scope:
    folder: Path
    earlier: dict[str, Earlier] = field(default_factory=dict)
    _stamps: dict[tuple[str, str], str | None] = field(default_factory=dict)

    def array(self, value: Any, ndim: int | None, may_be_text: bool = False) -> Input:
        """The array that a key's value names. With no `ndim`, it may have one dimension or two."""
        is_plain = not isinstance(value, Mapping)
        options = {"path": value} if is_plain else dict(require_keys(value, ARRAY_KEYS, ["path"]))
        path, rows = options.pop("path"), options.pop("rows", None)
        if reference := self._reference(path):
            if options:
                raise ValueError(f"{next(iter(options))} is for files, and {path} is not one.")
            whole = self._earlier_array(*reference, ndim)
        else:
            whole = self._stored(path, options, ndim, may_be_text)
        if rows is None:
            return whole
        with within("rows", "rows"):
            return _selection(whole, self.array(rows, 1))

    def model(self, value: Any) -> Input:
        if reference := self._reference(value):
            step, name = reference
            model = self.earlier[step].promise.model
            if name or model is None:
                raise ValueError(f"{quote(value)} is not a model. Name a step that fits one.")
            return EarlierModel(model, value, step, self.earlier[step].arguments)
        location = read_place(value, self.folder)
        before = self._stamp(location)
        model = load(location.url, storage_options=location.options)
        if isinstance(model, RowArrays):
            raise ValueError(f"{location} is not a model, but the result of {model.saved_kind}.")
        return Stored(model, str(location), [location], [before])

    def graph(self, value: Any) -> Input | None:
        """The graph that a key's value names, or None if it names anything else."""
        if reference := self._reference(value):
            return self._earlier_graph(*reference)
        with suppress(ValueError, OSError):  # Opening it as rows says what is wrong.
            before = self._stamp(location := read_place(value, self.folder))
            saved = read_result(location)
            if saved.kind == Graph.saved_kind:
                graph = Stored(Graph.from_saved(saved), str(location), [location], [before])
                rows = replace(graph, stand_in=Dataset(saved.source("indices")))
                return GivenGraph(graph.stand_in, graph.described, graph, rows)
        return None

    def _earlier_graph(self, step: str, array: str) -> Input | None:
        if array or (earlier := self.earlier[step]).kind != Graph.saved_kind:
            return None
        arrays = [self._earlier_array(step, name, 2) for name in Graph.array_names]
        stand_in = Graph(stand_ins(earlier.arguments), {}, [own.stand_in for own in arrays])
        graph = EarlierModel(stand_in, f"${step}", step, earlier.arguments)
        return GivenGraph(stand_in, graph.described, graph, arrays[0].origin)

    def _stored(
        self, path: Any, options: dict[str, Any], ndim: int | None, may_be_text: bool
    ) -> Input:
        storage = read_storage_options(options.pop("storage_options", None))
        paths = path if (is_list := isinstance(path, list | tuple) and bool(path)) else [path]
        with within(None, "path"):
            if any(map(self._reference, paths)):
                raise ValueError("a list takes files, and no step's result.")
            places = [place_of(read_path(one, self.folder), storage) for one in paths]
        before = list(map(self._stamp, places))
        dataset = open([place.url for place in places], storage_options=storage, **options)
        if not (may_be_text and dataset.dtype == TEXT):
            as_input(dataset, str(places[0]), ndim or dataset.ndim)
        text = list(map(str, places)) if is_list else str(places[0])
        options |= {"dtype": dataset.dtype.name} if options.get("dtype") else {}
        return Stored(dataset, {"path": text, **options} if options else text, places, before)

    def _earlier_array(self, step: str, name: str, ndim: int | None) -> Input:
        target, arrays, _ = self.earlier[step].promise
        if not arrays:
            raise ValueError(f"step {step} has no array for other steps to read.")
        if not name:
            choices = ", ".join(f"${step}.{array}" for array in arrays)
            raise ValueError(f"name one of that step's arrays: {choices}.")
        require_known("array", name, arrays)
        text, rows = f"${step}.{name}", self.earlier[step].rows.get(name)
        if ndim and arrays[name].ndim != ndim:
            raise ValueError(f"{text} has {arrays[name].ndim} dimension(s), not {ndim}.")
        source = PromisedRows(target, name, arrays[name])
        stand_in = rows.stand_in.beside(source) if rows else Dataset(source)
        return EarlierArray(stand_in, text, step, name, rows)

    def _stamp(self, place: Location) -> str | None:
        """A place's stamp, taken once for all the steps, since that lists every file."""
        if (key := (place.url, repr(place.options))) not in self._stamps:
            self._stamps[key] = stamp(place)
        return self._stamps[key]

    def _reference(self, value: object) -> tuple[str, str] | None:
        if not (isinstance(value, str) and value.startswith("$")):
            return None
        if "/" in value:
            raise ValueError("$ starts a step's name. Environment variables are not expanded.")
        step, _, array = value[1:].partition(".")
        require_known("earlier step", step, self.earlier)
        return step, array


def _selection(whole: Input, rows: Input) -> Selection:
    kind, count = rows.stand_in.dtype.kind, len(rows.stand_in)
    if kind not in "biu":
        raise ValueError(f"expected a mask or row numbers, not {rows.stand_in.dtype} values.")
    if kind != "b":
        stand_in = whole.stand_in[:count]
        stand_in = stand_in if len(stand_in) == count else stand_in[np.zeros(count, int)]
        return Selection.of(stand_in, whole, rows)
    # A step that was given a selection makes a mask for those rows alone.
    for earlier in _picks_between(whole.origin, rows.origin):
        whole = _selection(whole, earlier)
    if count != len(whole.stand_in):
        raise ValueError(
            f"the mask has {count:,} values, and is for {len(whole.stand_in):,} rows. "
            "Give one for each row."
        )
    return Selection.of(whole.stand_in, whole, rows)


def _picks_between(whole: Input, part: Input) -> list[Input]:
    """The selections that lead from some rows to a part of them, if it is one."""
    picks: list[Input] = []
    while not part.is_same_rows(whole):
        if not isinstance(part, Selection):
            return []
        picks.insert(0, part.rows)
        part = part.whole
    return picks
