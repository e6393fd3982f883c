"""What an IVF index's entries stand for, worked out in plain NumPy."""

import numpy as np
from numpy.testing import assert_array_equal

from distgpu.backend.arrays import to_host


def stand_for(quantizer, codes, labels):
    """In the index's own space and precision."""
    if (words := quantizer.words) is None:
        return codes.astype(quantizer.centres.dtype)
    bits, width, count = len(words).bit_length() - 1, words.shape[1], quantizer.subspaces
    digits = np.unpackbits(codes, axis=1, bitorder="little")[:, : count * bits]
    chosen = digits.reshape(len(codes), count, bits) @ (1 << np.arange(bits))
    owners = np.repeat(np.arange(count), np.diff(np.arange(count + 1) * width // count))
    return quantizer.centres[labels] + words[chosen[:, owners], np.arange(width)]


def contents_of(index):
    """All that a save would write, on the host."""
    return {name: np.asarray(to_host(a)) for name, a in index._contents.stored()[1].items()}


def assert_same_index(found, expected):
    found, expected = contents_of(found), contents_of(expected)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert_array_equal(found[name], array, name, strict=True)


def recall(ids, truth):
    return np.mean([np.isin(*pair).mean() for pair in zip(truth, ids, strict=True)])
