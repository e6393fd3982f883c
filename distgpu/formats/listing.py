"""Find the files and Zarr stores that a path, a folder or a pattern stands for."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from distgpu.formats.file import File
from distgpu.formats.location import Location
from distgpu.formats.ownership import SAVE_ID, STAGE_PREFIX
from distgpu.formats.patterns import split_local
from distgpu.formats.small_files import read_start

SUFFIXES = {
    "parquet": (".parquet", ".parq", ".pq"),
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    "npy": (".npy",),
    "bin": (".fbin", ".u8bin", ".i8bin"),
    "vecs": (".fvecs", ".bvecs", ".ivecs"),
    "hdf5": (".h5", ".hdf5", ".h5ad"),
    "csv": (".csv", ".tsv"),
}
INCOMPLETE = "incomplete.distgpu.parquet"
"""It names the hidden subfolder from which an object store's parts are being copied.

It is no Parquet, so other readers of the folder fail.
"""
PART = re.compile(r"part-\d+\.distgpu\.parquet")
_NOTE_BYTES = 256

_FORMATS = {suffix: name for name, suffixes in SUFFIXES.items() for suffix in suffixes}
_SIGNATURES = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"\x93NUMPY": "npy",
    b"\x89HDF": "hdf5",
}
_ARCHIVES = (".gz", ".bz2", ".xz", ".zst", ".zip", ".npz")
_ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
_CODECS = (".gzip", ".snappy", ".zstd", ".lz4", ".brotli")
"""As in pandas's "df.parquet.gzip", which is plain Parquet."""
_TABLE_LOG = re.compile(
    r"(?:^|/)(?:(?P<Delta>_delta_log)|(?P<Hudi>\.hoodie)|(?P<Iceberg>metadata/.*\.metadata\.json))"
    r"(?:/|$)"
)
_KNOWN = f"Zarr and {', '.join(_FORMATS)}"

Found = list[tuple[Location, int | None]]
"""Places with their sizes. A folder has none."""


class Entry(NamedTuple):
    """A file, or with no size a Zarr store."""

    location: Location
    size: int | None = None

    def format(self) -> str:
        """Its format, told by its name or else by its first bytes."""
        if self.size is None:
            return "zarr"
        if name := _FORMATS.get(suffix_of(self.location)):
            return name
        with File(self.location, self.size).opened() as handle:
            head = handle.bytes_at(0, 8)
        for signature, name in _SIGNATURES.items():
            if head.startswith(signature):
                return name
        if suffix_of(self.location) in _ARCHIVES:
            raise ValueError(f"{self.location} cannot be read in parts. Unpack it first.")
        raise ValueError(f"{self.location} is in no format that distgpu reads: {_KNOWN}.")


def place_of(path: str | os.PathLike[str], options: dict[str, Any] | None) -> Location:
    """As `Location.of`, but a link to a file keeps its own name, which tells its format."""
    location = Location.of(path, options)
    if location.is_local and Path(location.url).is_file():
        given = Path(os.fspath(path).removeprefix("file://")).expanduser()
        return Location.of(given.parent) / given.name
    return location


def suffix_of(location: Location) -> str:
    return _name(location).suffix.lower()


def is_named_as_file(location: Location) -> bool:
    return suffix_of(location) in _FORMATS


def entries_at(location: Location) -> list[Entry]:
    """The files and stores at a location, in the order of the numbers in their names."""
    with location.hiding_credentials():
        is_named = is_named_as_file(location)
        if not is_named and is_zarr(location):
            return [Entry(location)]
        if (size := _size(location)) is not None:
            return [Entry(location, size)]
        if is_named and is_zarr(location):
            return [Entry(location)]
        if location.exists():
            found = _inside(location)
        elif re.search(
            r"[*?[]", str(location) if location.url.startswith("http") else location.url
        ):
            found = _matching(location)
        else:
            raise FileNotFoundError(f"{location} does not exist. Check the path.")
        found = _with_staged_parts(found)
    entries = sorted(_data_among(found, location), key=lambda entry: by_numbers(entry.location.url))
    if location.is_local:
        _require_no_aliases([entry.location.url for entry in entries])
    return entries


def is_zarr(location: Location) -> bool:
    return any((location / name).exists() for name in _ZARR_METADATA)


def folders_of(places: list[Location], entries: list[Entry]) -> frozenset[str]:
    """The places that were listed, and the folders of the entries that `to_parquet` wrote."""
    listed = {place.url for place in places} - {entry.location.url for entry in entries}
    parts = (own.location for own in entries if PART.fullmatch(_name(own.location).name))
    return frozenset(str(Location.of(url)) for url in listed | {part.parent.url for part in parts})


def stage_named_in(note: Location) -> str | None:
    text = (read_start(note, _NOTE_BYTES) or b"").decode(errors="replace")
    return match[0] if (match := re.search(re.escape(STAGE_PREFIX) + SAVE_ID, text)) else None


def _with_staged_parts(found: Found) -> Found:
    """A folder that is half copied is read from where it is whole."""
    for note in [place for place, _ in found if _name(place).name == INCOMPLETE]:
        folder, stage = note.parent, stage_named_in(note)
        if not stage or not (staged := _inside(folder / stage, PART)):
            raise ValueError(f"{folder} is being written, or its writer died. Write it again.")
        found = [own for own in found if own[0].parent != folder] + staged
    return found


def _name(location: Location) -> PurePosixPath:
    return PurePosixPath(str(location) if location.is_local else str(location).split("::")[0])


def _size(location: Location) -> int | None:
    fs, path = location.filesystem()
    try:
        details = fs.info(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if details["type"] != "file":
        return None
    if details["size"] is None:
        raise ValueError(f"The server of {location} does not tell its size. Download it.")
    return details["size"]


def by_numbers(name: str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _is_hidden(name: str) -> bool:
    """Such as _SUCCESS, .part-0.crc, a spreadsheet's lock, and all inside such folders."""
    return any(part.startswith(("_", ".", "~$")) for part in name.split("/"))


def _inside(folder: Location, only: re.Pattern[str] | None = None) -> Found:
    if folder.is_local:
        names = dict(_walk(Path(folder.url), ""))
    else:
        fs, root = folder.filesystem()
        fs.invalidate_cache()
        listed = fs.find(root, detail=True).items()
        names = {path[len(root) :].strip("/"): d["size"] for path, d in listed if path[-1] != "/"}
    names = {name: size for name, size in names.items() if not only or only.fullmatch(name)}
    _require_no_table(folder, names)
    stores = {str(p.parent) for p in map(PurePosixPath, names) if p.name in _ZARR_METADATA}

    def outermost(name: str) -> str:
        return next((str(p) for p in PurePosixPath(name).parents[::-1] if str(p) in stores), name)

    shown = {outermost(name) if stores else name for name in names}
    return [(folder / name, names.get(name)) for name in shown if name and not _is_hidden(name)]


def _require_no_aliases(paths: list[str]) -> None:
    """Refuse a link to another of these files. Links to one file elsewhere are fine."""
    listed = set(paths)
    for path in paths:
        if (real := os.path.realpath(path)) != path and real in listed:
            raise ValueError(
                f"{path} is {real} again, through a link, so its rows would be read twice. Choose "
                "the files with a pattern or a list."
            )


def _require_no_table(folder: Location, names: Iterable[str]) -> None:
    for name in names:
        if log := _TABLE_LOG.search(name):
            raise ValueError(
                f"{folder} holds {log.lastgroup} table data, whose files may include deleted "
                "rows. Give a list of its current files."
            )


def _walk(folder: Path, prefix: str) -> Iterator[tuple[str, int | None]]:
    """Each file's name and size. It follows links, and enters no Zarr store or hidden folder."""
    entries = list(folder.iterdir())
    for path in [path for path in entries if path.name in _ZARR_METADATA] or entries:
        if _is_hidden(path.name):
            yield prefix + path.name, 0
        elif path.is_dir():
            yield from _walk(path, f"{prefix}{path.name}/")
        else:
            yield prefix + path.name, path.stat().st_size


def _matching(pattern: Location) -> Found:
    matches: Found
    if pattern.is_local:
        root, rest = split_local(pattern.url)
        base = Location(str(root))
        names = glob.glob(rest, root_dir=root, recursive=True)  # noqa: PTH207
        paths = [root / name for name in names if not _is_hidden(name)]
        matches = [(Location(str(p)), None if p.is_dir() else p.stat().st_size) for p in paths]
    else:
        fs, path = pattern.filesystem()
        fs.invalidate_cache()
        fixed = len(re.split(r"[^/]*[*?[]", path)[0])
        base = replace(pattern, url=re.split(r"[^/]*[*?[]", pattern.parts[0])[0])
        base = replace(base, url=base.url + "".join(pattern.parts[1:]))
        matches = [
            (base / name[fixed:], details["size"] if details["type"] == "file" else None)
            for name, details in fs.glob(path, detail=True).items()
            if not _is_hidden(name[fixed:])
        ]
    if not matches:
        raise FileNotFoundError(f"No file matches {pattern}. Check the path.")
    _require_no_table(base, (log for log in ("_delta_log", ".hoodie") if (base / log).exists()))
    found: dict[str, tuple[Location, int | None]] = {}
    for place, size in matches:
        own = [(place, size)] if size is not None or is_zarr(place) else _inside(place)
        found |= {location.url: (location, size) for location, size in own}
    return list(found.values())


def _data_among(found: Found, given: Location) -> list[Entry]:
    """Keep the files of one data format, and pass over others such as a README."""
    kinds: dict[str, list[Entry]] = {}
    for location, size in found:
        name = _name(location)
        is_packed = name.suffix in _ARCHIVES and PurePosixPath(name.stem).suffix in _FORMATS
        if name.suffix in _CODECS:
            name = name.with_suffix("")
        kind = "zarr" if size is None else _FORMATS.get(name.suffix.lower())
        kinds.setdefault(kind or (name.suffix if is_packed else ""), []).append(
            Entry(location, size)
        )
    others = kinds.pop("", [])
    if len(kinds) > 1:
        examples = (min(_name(entry.location).name for entry in own) for own in kinds.values())
        raise ValueError(
            f"{given} has files of several formats, such as {' and '.join(sorted(examples))}. "
            "Choose some with a pattern, as in folder/*.parquet."
        )
    # Hive and Athena give their files no suffix.
    bare = [entry for entry in others if not suffix_of(entry.location) and entry.size]
    if entries := next(iter(kinds.values()), bare):
        return entries
    raise ValueError(f"{given} is not a Zarr array, and has no files that distgpu reads: {_KNOWN}.")
