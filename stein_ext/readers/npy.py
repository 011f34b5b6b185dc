"""A .npy file that is read a piece at a time, so that it need not fit in memory."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from stein_ext._util.checks import is_finite
from stein_ext._util.inputs import as_real_tensor
from stein_ext.readers.arrays import DAMAGE, check_chain

_NEAR_ROWS, _NEAR_VALUES = 16, 2**20  # that are worth one read: of rows, or of columns


@dataclass(frozen=True)
class NpyFile:
    """Its rows are numbered through all its chains."""

    path: Path
    shape: tuple[int, int, int]  # (chains, n, d)
    dtype: np.dtype
    offset: int
    is_by_column: bool
    has_chains: bool

    @classmethod
    def of(cls, path: Path) -> "NpyFile | None":
        """None for what only `read_array` can read, or can say what is wrong with."""
        if path.suffix.lower() != ".npy" or not path.is_file():
            return None
        with open(path, "rb") as file:
            try:
                is_old = np.lib.format.read_magic(file) == (1, 0)
                header = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
                shape, is_by_column, dtype = header(file)
            except DAMAGE:
                return None
            offset = file.tell()
        if dtype.kind not in "biuf" or not 1 <= len(shape) <= 3 - is_by_column or min(shape) < 1:
            return None
        chains, n, d = (1, *shape, 1)[:3] if len(shape) < 3 else shape
        if (size := os.path.getsize(path)) < (needed := offset + chains * n * d * dtype.itemsize):
            raise ValueError(f"{path} is damaged or cut short: it has {size:,} bytes, and its header asks {needed:,}")
        return cls(path, (chains, n, d), dtype, offset, is_by_column, len(shape) == 3)

    def at(self, rows: np.ndarray) -> Tensor:
        """Some rows, in ascending order. They must be finite."""
        (_, n, d), parts = self.shape, []
        reach = max(_NEAR_ROWS, _NEAR_VALUES // d) if self.is_by_column else _NEAR_ROWS
        is_dense = rows[-1] - rows[0] < 2 * len(rows)
        with open(self.path, "rb") as file:

            def values(first: int, count: int) -> np.ndarray:
                file.seek(self.offset + first * self.dtype.itemsize)
                if file.readinto((part := np.empty(count, self.dtype)).view(np.uint8).data) < part.nbytes:
                    raise ValueError(f"{self.path} was cut short while it was read")
                return part

            for near in [rows] if is_dense else np.split(rows, np.flatnonzero(np.diff(rows // reach)) + 1):
                first, count = int(near[0]), int(near[-1] - near[0]) + 1
                if self.is_by_column:
                    block = np.stack([values(column * n + first, count) for column in range(d)], 1)
                else:
                    block = values(first * d, count * d).reshape(count, d)
                parts.append(block if count == len(near) else block[near - first])
        found = as_real_tensor(parts[0] if len(parts) == 1 else np.concatenate(parts), str(self.path))
        if not is_finite(found):
            place = int(found.isfinite().all(1).byte().argmin())
            chain, row = divmod(int(rows[place]), n)
            check_chain(found[place : place + 1], self.path, chain if self.has_chains else None, row)
        return found
