"""A pairwise problem, in the normalised form that both backends take."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from stein_ext._backends.profiles import Derivatives, is_steep, profile_named
from stein_ext._util.metric import Metric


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

    def derivatives(self, r: Tensor) -> Derivatives:
        return profile_named(self.profile).derivatives(r, self.beta)

    def twist(self, r: Tensor) -> Tensor | float:
        return profile_named(self.profile).twist(r, self.beta)

    def block(self, rows: slice, columns: slice) -> "Problem":
        return replace(self, rows=self.rows.part(rows), columns=self.columns.part(columns))

    def widened(self) -> "Problem":
        rows = Sample(self.rows.x.double(), self.rows.score.double())
        columns = rows if self.columns is self.rows else Sample(self.columns.x.double(), self.columns.score.double())
        return replace(self, rows=rows, columns=columns)

    def for_pullbacks(self) -> "Problem":
        """In the precision that their differences need, which is otherwise the points' own."""
        return self.widened() if is_steep(self.beta, self.rows.x.dtype) else self

    def items(self, first: int, count: int) -> "Problem":
        if count >= self.batch:
            return self
        part = slice(first, first + count)
        rows = Sample(self.rows.x[part], self.rows.score[part])
        columns = rows if self.columns is self.rows else Sample(self.columns.x[part], self.columns.score[part])
        return replace(self, rows=rows, columns=columns, bandwidth=self.bandwidth[part])


class Summand(NamedTuple):
    """A square problem whose uᵢⱼ is multiplied by factorᵢ factorⱼ."""

    problem: Problem
    factor: Tensor | None  # (batch, n), float64


class Pull(NamedTuple):
    """Which u to differentiate. It is the inner product of its two points' functions s k(x, ·) + ∇ₓk(x, ·),
    and either may go without its gradient."""

    off_diagonal: bool = False
    row_gradient: bool = True
    column_gradient: bool = True
    in_bandwidth: bool = True  # or else h ∂u/∂h may be left out


class RowGradients(NamedTuple):
    """Weighted sums over each row, in float64: of ∂u/∂x, of ∂u/∂s, of u and of h ∂u/∂h."""

    x: Tensor
    score: Tensor
    value: Tensor
    bandwidth: Tensor
