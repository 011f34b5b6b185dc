"""A preconditioner, checked and factorised."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Metric(NamedTuple):
    """P⁻¹ = precision / stretch², with tr(precision) = d and whitenerᵀ whitener = precision."""

    precision: Tensor
    whitener: Tensor
    stretch: float

    def apply(self, matrix: Tensor, rows: Tensor) -> Tensor:
        return rows * matrix if matrix.ndim == 1 else rows @ matrix.T

    def apply_in_order(self, rows: Tensor) -> Tensor:
        """The precision times each row. By einsum on a CPU, since BLAS's bits change with the thread count."""
        if self.precision.ndim == 1 or not rows.is_cpu:
            return self.apply(self.precision, rows)
        return torch.from_numpy(np.einsum("...k,ak->...a", rows.numpy(), self.precision.numpy()))


def factorise(preconditioner: Tensor, device: torch.device | str = "cpu") -> Metric:
    matrix = preconditioner.detach().to("cpu", torch.float64).numpy()
    if matrix.size == 0 or matrix.shape not in (matrix.shape[:1], matrix.shape[:1] * 2) or matrix.ndim == 0:
        raise ValueError(f"preconditioner must have shape (d, d) or (d,), not {matrix.shape}")
    diagonal = matrix if matrix.ndim == 1 else np.diagonal(matrix)
    if not np.isfinite(matrix).all():
        raise ValueError("preconditioner must be finite, but has a NaN or an infinite entry")
    if diagonal.min() <= 0:
        raise ValueError(f"preconditioner must be positive definite, but has {diagonal.min()} on its diagonal")
    if diagonal.min() < 1e-60 or diagonal.max() > 1e60:
        raise ValueError("preconditioner must have its diagonal between 1e-60 and 1e+60")
    if matrix.ndim == 1:
        precision, whitener = 1 / matrix, matrix**-0.5
    else:
        if (np.abs(matrix - matrix.T) > 1e-5 * np.sqrt(np.outer(diagonal, diagonal))).any():
            raise ValueError("preconditioner must be symmetric positive definite, but is not symmetric")
        whitener = _inverse_cholesky((matrix + matrix.T) / 2)
        precision = np.einsum("ka,kb->ab", whitener, whitener)
    stretch = math.sqrt(len(matrix) / np.square(whitener).sum())
    factors = (torch.from_numpy(factor).to(device) for factor in (precision * stretch**2, whitener * stretch))
    return Metric(next(factors), next(factors), stretch)


def _inverse_cholesky(matrix: np.ndarray) -> np.ndarray:
    """L⁻¹, where matrix = LLᵀ. By einsum, since LAPACK's bits change with the thread count."""
    lower, inverse = np.zeros(matrix.shape), np.zeros(matrix.shape)
    for j in range(len(matrix)):
        column = matrix[j:, j] - np.einsum("ik,k->i", lower[j:, :j], lower[j, :j])
        if not column[0] > 1e-14 * matrix[j, j]:
            raise ValueError(
                f"preconditioner must be positive definite, but its leading {j + 1} × {j + 1} block is not"
            )
        lower[j:, j] = column / math.sqrt(column[0])
        inverse[j, :j] = -np.einsum("k,ki->i", lower[j, :j], inverse[:j, :j]) / lower[j, j]
        inverse[j, j] = 1 / lower[j, j]
    return inverse
