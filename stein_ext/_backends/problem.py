"""What the engines are asked: a call to plan, and a pairwise problem in the normalised form that they all take."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from stein_ext._backends.profiles import RBF, Profile
from stein_ext._util.metric import Metric

_FEWEST_FLOAT32_PAIRS = 256  # among fewer, one pair's cancelling terms can be a whole gradient
_LEAST_FLOAT32_MEAN_SQUARE = 2e-3  # of distances in bandwidths. Below it, a gradient's sums of scores cancel


class Call(NamedTuple):
    operation: str  # as `self_check.KERNELS` names them, if it has a GPU kernel
    x: Tensor  # (batch, n, d), or for a short cut (n, d)
    backend: str
    profile: Profile = RBF
    preconditioner_axes: int = 0  # 1 for a diagonal, and 2 for a matrix
    is_weighted: bool = False
    others: int | None = None  # the witness's other points, or a matrix's columns

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def is_short_cut(self) -> bool:
        """Whether it asks for the compact routine alone, which goes from unchecked inputs to a result."""
        return self.operation.startswith("small")


class Sample(NamedTuple):
    x: Tensor  # (batch, n, d), contiguous
    score: Tensor

    @property
    def n(self) -> int:
        return self.x.shape[1]

    def part(self, rows: slice, items: slice = slice(None)) -> "Sample":
        return Sample(self.x[items, rows].contiguous(), self.score[items, rows].contiguous())


@dataclass
class Problem:
    """The kernel is gain · profile(r), r = (x - y)ᵀ precision (x - y) / (stretch · bandwidth)².

    IMQ's c and the preconditioner's scale are folded into `stretch` and `gain`.
    """

    rows: Sample
    columns: Sample  # `rows` itself, for a square problem
    bandwidth: Tensor  # (batch,), float64
    profile: Profile
    gain: float
    stretch: float
    metric: Metric | None
    is_base: bool = False  # k in place of u, for the row sums and the product

    @property
    def batch(self) -> int:
        return self.bandwidth.shape[0]

    @property
    def length(self) -> Tensor:
        """(batch, 1, 1): the distance at which r = 1."""
        return (self.bandwidth * self.stretch)[:, None, None]

    @property
    def amplitude(self) -> Tensor:
        """(batch, 1, 1): u, over its value at unit bandwidth."""
        return torch.full_like(self.length, self.gain) if self.is_base else self.gain / self.length**2

    @property
    def trace(self) -> Tensor | int:
        """Of the precision. It is d, but a tensor carries the preconditioner's gradient."""
        if self.metric is None or not self.metric.precision.requires_grad:
            return self.rows.x.shape[2]
        return self.metric.precision.sum() if self.metric.precision.ndim == 1 else self.metric.precision.trace()

    def times_precision(self, rows: Tensor) -> Tensor:
        return self.metric.apply(self.metric.precision, rows) if self.metric else rows

    def call(self, operation: str, backend: str) -> Call:
        return Call(
            f"base {operation}" if self.is_base else operation,
            self.rows.x,
            backend,
            self.profile,
            self.metric.precision.ndim if self.metric else 0,
        )

    def part(self, items: slice, rows: slice = slice(None), columns: slice = slice(None)) -> "Problem":
        samples = self.rows.part(rows, items), self.columns.part(columns, items)
        return replace(self, rows=samples[0], columns=samples[1], bandwidth=self.bandwidth[items])

    def widened(self) -> "Problem":
        rows = Sample(self.rows.x.double(), self.rows.score.double())
        columns = rows if self.columns is self.rows else Sample(self.columns.x.double(), self.columns.score.double())
        return replace(self, rows=rows, columns=columns)

    def for_pullbacks(self) -> "Problem":
        """In the precision that their differences need, which is otherwise the points' own."""
        has_few_pairs = self.rows.n * self.columns.n < _FEWEST_FLOAT32_PAIRS
        return self.widened() if has_few_pairs or self.profile.is_steep(self.rows.x.dtype) else self

    def is_tight(self) -> Tensor:
        """For each problem, whether its columns all but coincide at this bandwidth. A few dozen of them show that."""
        probes = self.columns.x[:, :: max(1, self.columns.n // 32)].double()
        offsets = (probes - probes[:, :1]) / self.length
        return (offsets * self.times_precision(offsets)).sum(2).mean(1) < _LEAST_FLOAT32_MEAN_SQUARE


class Summand(NamedTuple):
    """A square problem whose uᵢⱼ is multiplied by factorᵢ factorⱼ."""

    problem: Problem
    factor: Tensor | None  # (batch, n), float64

    def part(self, items: slice) -> "Summand":
        return Summand(self.problem.part(items), None if self.factor is None else self.factor[items])


class Pull(NamedTuple):
    """Which u to differentiate. It is the inner product of its two points' functions s k(x, ·) + ∇ₓk(x, ·),
    and either may go without its gradient."""

    off_diagonal: bool = False
    row_gradient: bool = True
    column_gradient: bool = True
    in_bandwidth: bool = True  # or else h ∂u/∂h may be left out

    @property
    def operation(self) -> str:
        if not (self.row_gradient and self.column_gradient):
            return "witness's gradient"
        return "whole gradient" if self.in_bandwidth else "gradient"


class RowGradients(NamedTuple):
    """Weighted sums over each row, in float64: of ∂u/∂x, of ∂u/∂s, of u and of h ∂u/∂h."""

    x: Tensor
    score: Tensor
    value: Tensor
    bandwidth: Tensor

    @classmethod
    def zeros(cls, problem: Problem) -> "RowGradients":
        batch, n, d = problem.rows.x.shape
        return cls(*(problem.bandwidth.new_zeros(batch, n, *size) for size in ((d,), (d,), (), ())))
