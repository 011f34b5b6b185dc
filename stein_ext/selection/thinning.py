"""Choosing the rows that best represent the model."""

from typing import Any

from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util.inputs import BackendName, as_count
from stein_ext.kernels import Kernel


def thin(
    x: Any,
    score: Any,
    m: int,
    kernel: Kernel | None = None,
    *,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """Greedy Stein thinning: `m` row indices, each lowering the KSD of those chosen as far as one can.

    It takes O(nm) time. A row may be chosen again, and a tie goes to the first index.

    >>> thin([-3.0, -1.0, 0.0, 1.0], lambda x: -x, 3, IMQ(1.0))
    tensor([2, 1, 3])
    """
    m = as_count(m, "m")
    return Pairs.of(x, score, kernel, backend, progress).thin(m)
