"""Paths and URLs that mean the same on every worker, and that print without credentials."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self, TypeAlias

import fsspec
from zarr.storage import FsspecStore, LocalStore

_USER_AND_PASSWORD = re.compile(r"(://+)[^/:\s]*(:(?!:)\S*)?@")
_QUERY = re.compile(r"\?\S+")
_KEPT_ERRORS = (FileNotFoundError, PermissionError, ImportError, MemoryError, ValueError)


@dataclass(frozen=True, repr=False)
class Location:
    """An absolute local path, or an fsspec URL with its options."""

    url: str
    options: dict[str, Any] = field(default_factory=dict, hash=False)

    @classmethod
    def of(cls, path: "Place", options: dict[str, Any] | None = None) -> Self:
        if isinstance(path, Location):
            return cls.of(path.url, path.options)
        url = os.fspath(path).removeprefix("file://")
        if "://" in url:
            return cls(re.sub(r"(?<=[^/:])/+$", "", url), dict(options or {}))
        return cls(str(Path(url).expanduser().resolve()))

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def __repr__(self) -> str:
        return self.url if self.is_local else _redact_urls(self.url)

    @property
    def parts(self) -> tuple[str, str, str]:
        """In a chained URL, the path inside the store comes before the first "::"."""
        return (self.url, "", "") if self.is_local else self.url.partition("::")

    def __truediv__(self, name: str) -> Self:
        inner, joint, outer = self.parts
        return replace(self, url=f"{inner.removesuffix('/')}/{name}{joint}{outer}")

    @property
    def parent(self) -> Self:
        inner, joint, outer = self.parts
        return replace(self, url=f"{inner.rpartition('/')[0]}{joint}{outer}")

    def holds(self, other: "Location") -> bool:
        """Whether the other is this location, or is inside it."""
        (folder, _, store), (path, _, other_store) = (self / "").parts, (other / "").parts
        return store == other_store and path.startswith(folder)

    def filesystem(self) -> tuple[fsspec.AbstractFileSystem, str]:
        """The file system, and this location's path in it."""
        if self.is_local:
            return fsspec.filesystem("file"), self.url
        fs, path = fsspec.url_to_fs(self.url, **self.options)
        if fs.async_impl:
            # s3fs takes a file that is not in a cached listing for absent, even in cat_file.
            fs, path = fsspec.url_to_fs(self.url, **self.options | {"use_listings_cache": False})
        return fs, path.rstrip("/")

    def exists(self) -> bool:
        fs, path = self.filesystem()
        return fs.exists(path)

    def files(self) -> list[str]:
        """Everything under a folder now, by its path from there. On disk, folders count too."""
        fs, root = self.filesystem()
        if self.is_local:
            # Unlike fsspec's, this walk bears a folder that is renamed meanwhile.
            paths = [f"{top}/{name}" for top, *names in os.walk(root) for name in chain(*names)]
        else:
            fs.invalidate_cache()
            paths = fs.find(root)
        return [name for path in paths if (name := path[len(root) :].strip("/"))]

    def store(self, *, read_only: bool) -> LocalStore | FsspecStore:
        if self.is_local:
            return LocalStore(self.url, read_only=read_only)
        return FsspecStore.from_url(self.url, self.options, read_only=read_only)

    def redact(self, text: str) -> str:
        """Take credentials out of another library's message."""
        if self.is_local:
            return text
        # An option that is also part of the printed URL, such as a host, is no secret.
        for secret in (value for value in _strings(self.options) if value not in str(self)):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return _redact_urls(text)

    @contextmanager
    def hiding_credentials(self) -> Iterator[None]:
        """Restate a remote store's errors, which can carry whole URLs and request headers."""
        try:
            yield
        except Exception as error:
            if self.is_local:
                raise
            reason = self.redact(str(error))
            if str(self) not in reason:
                reason = f"Cannot access {self}: {type(error).__name__}: {reason}"
            kind = next((kind for kind in _KEPT_ERRORS if isinstance(error, kind)), OSError)
            raise kind(reason) from None


Place: TypeAlias = str | os.PathLike[str] | Location
"""A user's path or URL, whose options come beside it, or a Location, which has its own."""


def _redact_urls(text: str) -> str:
    return _QUERY.sub("", _USER_AND_PASSWORD.sub(r"\1", text))


def _strings(options: dict[str, Any]) -> Iterator[str]:
    for value in options.values():
        if isinstance(value, dict):
            yield from _strings(value)
        elif isinstance(value, str):
            yield value
