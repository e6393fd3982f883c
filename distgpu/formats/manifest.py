"""The record that makes a Zarr node a saved result: the `distgpu` attribute in its zarr.json."""

import json
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from distgpu.formats.location import Location

FORMAT_VERSION = 1
METADATA = "zarr.json"
REMOVED = "removed"  # The kind of a result that is being deleted from an object store.
ROOT = "_root"  # The name of a result's only array, if the result's own path is that array.


@dataclass(frozen=True)
class Manifest:
    """What a result is and what it holds."""

    id: str  # New at each save, so that readers notice a replacement.
    kind: str
    parameters: dict[str, Any]
    values: dict[str, Any]
    arrays: list[str]
    # On an object store: the subfolder that has the arrays, and earlier results' arrays that are
    # still to be removed.
    staged_in: str | None = None
    replaces: list[str] | None = None

    @classmethod
    def read(cls, location: Location) -> Self | None:
        """The manifest at a location, or None if no result is there."""
        fs, root = location.filesystem()
        try:
            text = fs.cat_file(f"{root}/{METADATA}")
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            record = json.loads(text, object_hook=_untag).get("attributes", {}).get("distgpu")
            if record is None:
                return None
            version = record.pop("format_version")
            if version <= FORMAT_VERSION:
                return cls(**record)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(
                f"{location}/{METADATA} is damaged: {error}. "
                "Restore it, or delete the folder and save the result again."
            ) from None
        raise ValueError(
            f"{location} was saved in format version {version}, and this distgpu reads up to "
            f"version {FORMAT_VERSION}. Upgrade distgpu."
        )

    def write(self, location: Location, array: Location | None = None) -> None:
        """Write the metadata of a group with this manifest, or that of `array` with it."""
        record = {"format_version": FORMAT_VERSION, **vars(self)}
        # JSON has no infinity or NaN, and other Zarr readers refuse Python's words for them.
        record = json.loads(json.dumps(record, default=_plain), parse_constant=_tag)
        fs, root = location.filesystem()
        node = {"zarr_format": 3, "node_type": "group"}
        if array:
            node = json.loads(fs.cat_file(f"{array.filesystem()[1]}/{METADATA}"))
        text = json.dumps(node | {"attributes": {"distgpu": record}}, indent=2)
        fs.pipe_file(f"{root}/{METADATA}", text.encode())


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise ValueError(f"Cannot save {value!r}: use numbers, strings, lists, dicts or None.")


def _tag(constant: str) -> dict[str, str]:
    return {"$float": constant}


def _untag(value: dict[str, Any]) -> Any:
    return float(value["$float"]) if value.keys() == {"$float"} else value
