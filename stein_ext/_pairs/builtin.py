"""The built-in profiles, on the ops."""

import math

from torch import Tensor

from stein_ext import _ops
from stein_ext._pairs.engine import Points
from stein_ext._util.checks import is_concrete
from stein_ext._util.windows import Window
from stein_ext.kernels.base import Reference
from stein_ext.kernels.radial import BuiltIn

# Whitened points are computed in float64. Rounding them to float32 costs 2e-6 of u at this many bandwidths out.
_FLOAT32_REACH = 64


class BuiltInEngine:
    def __init__(self, kernel: BuiltIn, rows: Points, reference: Reference, progress: bool | None) -> None:
        self.kernel, self._options = kernel._arguments(reference), (reference.backend, progress)
        self._dtype, self._check_finite = rows[0].dtype, reference.check_finite
        if self._dtype != reference.precision() and self._rounding_is_harmless(rows[0]):
            self._dtype = reference.precision()
        self.rows = self._cast(rows[0]), self._cast(rows[1])

    def discrepancy(self, weights: Tensor | None, statistic: str) -> Tensor:
        return _ops.discrepancy(*self.rows, weights, *self.kernel, statistic, *self._options, self._check_finite)

    def cumulative(self) -> Tensor:
        return _ops.cumulative_ksd(*self.rows, *self.kernel, *self._options)

    def row_sums(self, weights: Tensor | None, window: Window) -> tuple[Tensor, Tensor]:
        sums = _ops.row_sums(*self.rows, weights, *self.kernel, *self._options, window)
        return sums[:, 0], sums[:, 1]

    def forms(self, multipliers: Tensor, factor: Tensor | None, window: Window) -> Tensor:
        return _ops.quadratic_forms(multipliers, *self.rows, *self.kernel, *self._options, window, factor)

    def gram(self, columns: Points | None) -> Tensor:
        return _ops.stein_gram(*self.rows, *self._columns(columns), *self.kernel, *self._options)

    def terms(self, columns: Points | None) -> Tensor:
        return _ops.stein_terms(*self.rows, *self._columns(columns), *self.kernel, *self._options)

    def matvec(self, v: Tensor, columns: Points | None) -> Tensor:
        return _ops.stein_matvec(self._cast(v), *self.rows, *self._columns(columns), *self.kernel, *self._options)

    def paired(self, columns: Points) -> Tensor:
        y, score_y = map(self._cast, columns)
        return _ops.paired_values(*self.rows, y, score_y, self.kernel, self._options[0])

    def witness(self, at: Tensor, weights: Tensor | None) -> Tensor:
        return _ops.witness(*self.rows, self._cast(at), *self.kernel, *self._options, weights, self._check_finite)

    def witness_terms(self, at: Tensor) -> Tensor:
        return _ops.witness_terms(*self.rows, self._cast(at), self.kernel, self._options[0])

    def thin(self, m: int) -> Tensor:
        return _ops.thin(*self.rows, m, *self.kernel, *self._options)

    def _rounding_is_harmless(self, x: Tensor) -> bool:
        bandwidth, preconditioner, _, c, beta = self.kernel
        if preconditioner is not None or not (is_concrete(x) and is_concrete(bandwidth)):
            return False
        low, high = (end.item() for end in x.detach().aminmax())
        reach = _FLOAT32_REACH * c * bandwidth.min().item() / math.sqrt(1 - beta)
        return max(-low, high) <= reach and 1e-12 < reach < 1e12

    def _cast(self, values: Tensor) -> Tensor:
        return values if values.dtype == self._dtype else values.to(self._dtype)

    def _columns(self, columns: Points | None) -> tuple[Tensor | None, Tensor | None]:
        return (None, None) if columns is None else (self._cast(columns[0]), self._cast(columns[1]))
