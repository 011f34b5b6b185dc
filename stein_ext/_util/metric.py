"""A preconditioner, as the kernels take it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.sums import total


class Metric(NamedTuple):
    """P⁻¹ = precision / stretch², with tr(precision) = d and whitenerᵀ whitener = precision."""

    precision: Tensor
    whitener: Tensor
    stretch: float

    @classmethod
    def of(cls, precision: Tensor, whitener: Tensor, device: torch.device) -> "Metric":
        """From P⁻¹ and its root, or their diagonals, on the host."""
        stretch = math.sqrt(len(whitener) / total(whitener.detach().flatten().square()).item())
        precision, whitener = (precision * stretch**2).contiguous(), (whitener * stretch).contiguous()
        return cls(precision.to(device), whitener.to(device), stretch)

    def apply(self, matrix: Tensor, rows: Tensor) -> Tensor:
        return rows * matrix if matrix.ndim == 1 else rows @ matrix.T

    def apply_in_order(self, matrix: Tensor, rows: Tensor) -> Tensor:
        """By einsum on a CPU, since BLAS's bits change with the thread count and with a row's place."""
        if matrix.ndim == 1 or not rows.is_cpu:
            return self.apply(matrix, rows)
        return torch.from_numpy(np.einsum("...k,ak->...a", rows.numpy(), matrix.numpy()))
