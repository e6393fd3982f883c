"""The common Zarr codecs, undone straight into the caller's memory."""

from collections.abc import Sequence

import numcodecs
import numpy as np

# Each needs no settings to decode, and has the same name in Zarr and in numcodecs.
CODECS = {"blosc", "crc32c", "gzip", "lz4", "zlib", "zstd"}
# Copies of a chunk that decoding makes. Python's zlib grows its output in blocks, then joins them.
_COPIES = {"gzip": 5, "zlib": 5}
_WORKSPACE_BYTES = 2 << 20  # zstd's context, or Blosc's blocks.


def decoding_bytes(codecs: Sequence[str], size: int) -> int:
    """The most that a chunk of `size` bytes takes while encoded and inside `decode_into`."""
    encoded = size + size // 64  # Noise grows a little when compressed.
    copies = len(codecs) + sum(_COPIES.get(name, 0) for name in codecs)
    return copies * encoded + _WORKSPACE_BYTES


def decode_into(codecs: Sequence[str], encoded: np.ndarray, out: np.ndarray) -> None:
    """Undo `codecs`, listed in the order of writing. The bytes must fill `out` exactly."""
    for step, name in reversed(list(enumerate(codecs))):
        codec = numcodecs.get_codec({"id": name})
        # Blosc trusts its header, and would read past the end of a truncated chunk.
        if name == "blosc" and not 16 <= encoded.size == _integer(encoded[12:16]):
            raise ValueError("its length differs from that in its Blosc header")
        # numcodecs silently leaves the end of too long an `out` unwritten.
        if step == 0 and _declared_size(name, encoded) == out.size:
            codec.decode(encoded, out=out)
            return
        encoded = np.frombuffer(codec.decode(encoded), np.uint8)
    if encoded.size != out.size:
        raise ValueError(f"it holds {encoded.size} bytes instead of {out.size}")
    out[:] = encoded


def _declared_size(codec: str, encoded: np.ndarray) -> int:
    """The decoded size that a header states, or 0 if it states none."""
    if codec == "blosc":
        return _integer(encoded[4:8])
    if codec == "lz4":
        return _integer(encoded[:4])
    if codec == "zstd":
        flags = _integer(encoded[4:5])
        single_segment = flags >> 5 & 1
        offset = 6 - single_segment + (0, 1, 2, 4)[flags & 3]
        width = (single_segment, 2, 4, 8)[flags >> 6]
        return _integer(encoded[offset : offset + width]) + (256 if width == 2 else 0)
    return 0


def _integer(little_endian: np.ndarray) -> int:
    return int.from_bytes(little_endian.tobytes(), "little")
