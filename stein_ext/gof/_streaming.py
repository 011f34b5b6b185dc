"""How many rows the tests for large samples hold at once."""

from torch import Tensor

from stein_ext._util.windows import whole_tiles

_SCRATCH_BYTES = 2**25  # roughly, for the rows in hand and for their signs


def rows_at_once(x: Tensor, bytes_per_row: float) -> int:
    rows = _SCRATCH_BYTES * (1 if x.is_cpu else 16) / (bytes_per_row + 32 * x.shape[1])
    return whole_tiles(rows)
