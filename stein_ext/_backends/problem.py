"""A pairwise problem, in the normalised form that both backends take."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

WORD_ROWS = 32  # rows per word of bootstrap multipliers
ROW_ALIGNMENT = 768  # a window's first row is a multiple of this, and so of every engine's tile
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


def robust_centre(x: Tensor) -> Tensor:
    """(batch, d): the median of a few evenly spaced rows, which a burn-in does not move."""
    return x[:, :: max(1, x.shape[1] // _CENTRE_POINTS)].median(1).values


class Sample(NamedTuple):
    x: Tensor  # (batch, n, d), contiguous
    score: Tensor

    @property
    def n(self) -> int:
        return self.x.shape[1]

    def part(self, rows: slice) -> "Sample":
        return Sample(self.x[:, rows].contiguous(), self.score[:, rows].contiguous())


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

    @property
    def length(self) -> Tensor:
        """(batch, 1, 1): the distance at which r = 1."""
        return (self.bandwidth * self.stretch)[:, None, None]

    def block(self, rows: slice, columns: slice) -> "Problem":
        return replace(self, rows=self.rows.part(rows), columns=self.columns.part(columns))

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


class Window(NamedTuple):
    """A part of the strictly lower triangle: rows from `first_row`, columns before `columns`, and
    row - column from `least_lag` to `most_lag`."""

    first_row: int = 0
    columns: int = 2**40
    least_lag: int = 1
    most_lag: int = 2**40


TRIANGLE = Window()


class Pull(NamedTuple):
    """Which u to differentiate. It is the inner product of its two points' functions s k(x, ·) + ∇ₓk(x, ·),
    and either may go without its gradient."""

    off_diagonal: bool = False
    row_gradient: bool = True
    column_gradient: bool = True


class RowGradients(NamedTuple):
    """Weighted sums over each row, in float64: of ∂u/∂x, of ∂u/∂s, of u and of h ∂u/∂h."""

    x: Tensor
    score: Tensor
    value: Tensor
    bandwidth: Tensor


def pairs_in(rows: range, columns: range, window: Window | None) -> int:
    """How many pairs a block holds within the window's lags."""
    if window is None:
        return len(rows) * len(columns)
    if window is TRIANGLE and rows == columns:
        return _pairs_among(len(rows))

    def beyond(lag: int) -> int:
        first, stop = rows.start - lag, rows.stop - lag
        from_first = _pairs_among(stop - columns.start) - _pairs_among(first - columns.start)
        return from_first - _pairs_among(stop - columns.stop) + _pairs_among(first - columns.stop)

    return beyond(window.least_lag - 1) - (beyond(window.most_lag) if window.most_lag < rows.stop else 0)


def _pairs_among(n: int) -> int:
    return n * (n - 1) // 2 if n > 0 else 0


def cut(stop: int, step: int, start: int = 0) -> list[range]:
    if start < stop <= start + step:
        return [range(start, stop)]
    return [range(first, min(first + step, stop)) for first in range(start, stop, step)]
