"""Rows that are exact copies of others."""

import numpy as np


def row_keys(rows: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row's bits. In pieces of 16, so that a difference in sign alone keeps 48 of them."""
    bits = np.ascontiguousarray(rows).view(np.uint16)
    return np.einsum("nk,k->n", bits, np.random.default_rng(0).integers(2**64, size=bits.shape[1], dtype=np.uint64))
