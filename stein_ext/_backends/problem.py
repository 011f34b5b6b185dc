"""A pairwise problem, in the normalised form that both backends take."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

WORD_ROWS = 32  # rows per word of bootstrap multipliers
PROFILES = ("rbf", "imq", "matern52")

# Within these, the squares of all lengths that matter are ordinary float64 numbers.
_SHORTEST, _LONGEST = 1e-100, 1e100
_CENTRE_POINTS = 32


def check_bandwidth(value: float) -> None:
    if not _SHORTEST <= value <= _LONGEST:
        raise ValueError(f"bandwidth must be positive, between {_SHORTEST:g} and {_LONGEST:g}, not {value}")


def check_imq(c: float, beta: float) -> None:
    if not -math.inf < beta < 0:
        raise ValueError(f"beta must be negative, not {beta}")
    if not 1e-20 <= c <= 1e20:
        raise ValueError(f"c must be positive, between 1e-20 and 1e+20, not {c}")
    if abs(2 * beta * math.log10(c)) > 60:
        raise ValueError(f"c={c} and beta={beta} put k(x, x) = c^(2 beta) outside 1e-60 to 1e+60")


class Metric(NamedTuple):
    """P⁻¹ = precision / stretch², with tr(precision) = d and whitenerᵀ whitener = precision."""

    precision: Tensor
    whitener: Tensor
    stretch: float

    def apply(self, matrix: Tensor, rows: Tensor) -> Tensor:
        return rows * matrix if matrix.ndim == 1 else rows @ matrix.T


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


def robust_centre(x: Tensor) -> Tensor:
    """(batch, d): the median of a few evenly spaced rows, which a burn-in does not move."""
    return x[:, :: max(1, x.shape[1] // _CENTRE_POINTS)].median(1).values


class Sample(NamedTuple):
    x: Tensor  # (batch, n, d), contiguous
    score: Tensor

    @property
    def n(self) -> int:
        return self.x.shape[1]


@dataclass
class Problem:
    """The kernel is gain · profile(r), r = (x - y)ᵀ precision (x - y) / (stretch · bandwidth)².

    IMQ's c and the preconditioner's scale are folded into `stretch` and `gain`.
    """

    rows: Sample
    columns: Sample  # `rows` itself, for a square problem
    bandwidth: Tensor  # (batch,), float64
    profile: str
    beta: float
    gain: float
    stretch: float
    metric: Metric | None

    @property
    def batch(self) -> int:
        return self.bandwidth.shape[0]

    def widened(self) -> "Problem":
        rows = Sample(self.rows.x.double(), self.rows.score.double())
        columns = rows if self.columns is self.rows else Sample(self.columns.x.double(), self.columns.score.double())
        return replace(self, rows=rows, columns=columns)

    def items(self, first: int, count: int) -> "Problem":
        if count >= self.batch:
            return self
        part = slice(first, first + count)
        rows = Sample(self.rows.x[part], self.rows.score[part])
        columns = rows if self.columns is self.rows else Sample(self.columns.x[part], self.columns.score[part])
        return replace(self, rows=rows, columns=columns, bandwidth=self.bandwidth[part])


def pairs_in(rows: range, columns: range, triangle: bool) -> int:
    """How many pairs a block holds; in a triangle, those with column < row."""
    if not triangle:
        return len(rows) * len(columns)

    from_first = _pairs_among(rows.stop - columns.start) - _pairs_among(rows.start - columns.start)
    return from_first - _pairs_among(rows.stop - columns.stop) + _pairs_among(rows.start - columns.stop)


def _pairs_among(n: int) -> int:
    return n * (n - 1) // 2 if n > 0 else 0


def cut(stop: int, step: int, start: int = 0) -> list[range]:
    if start < stop <= start + step:
        return [range(start, stop)]
    return [range(first, min(first + step, stop)) for first in range(start, stop, step)]
