"""The Stein kernel between the rows of a sample."""

from typing import Any

import torch
from torch import Tensor

from stein_ext import _ops
from stein_ext._util.inputs import BackendName, as_batch, as_points, check_run_options
from stein_ext._util.sums import total
from stein_ext._util.windows import TRIANGLE, Window
from stein_ext.kernels import Kernel, kernel_arguments
from stein_ext.models import scores_at

Columns = tuple[Tensor, Tensor] | None  # other points and their scores, or None for the sample's own


class Pairs:
    """Points `x`, their `scores` and a kernel, with whatever it leaves open taken from `x`.

    `x` is (n, d). For `discrepancy` alone, it may be (..., n, d).
    """

    def __init__(
        self, x: Tensor, scores: Tensor, kernel: Kernel | None, backend: BackendName, progress: bool | None = False
    ) -> None:
        self.x, self.scores, self._options = x, scores, (backend, progress)
        self._rows, self._kernel = (as_batch(x), as_batch(scores)), kernel_arguments(kernel, x, backend)

    @classmethod
    def of(
        cls, x: Any, score: Any, kernel: Any, backend: BackendName, progress: bool | None, *, batched: bool = False
    ) -> "Pairs":
        """From a user's arguments."""
        check_run_options(backend, progress)
        x = as_points(x, batched=batched)
        return cls(x, scores_at(x, score, backend), kernel, backend, progress)

    def discrepancy(self, weights: Tensor | None, statistic: str) -> Tensor:
        """The U-statistic ("u"), the V-statistic ("v") or its root ("root"), for weights of (..., n)."""
        weights = None if weights is None else as_batch(weights, 1)
        return _ops.discrepancy(*self._rows, weights, *self._kernel, statistic, *self._options).view(self.x.shape[:-2])

    def cumulative(self) -> Tensor:
        return _ops.cumulative_ksd(*self._rows, *self._kernel, *self._options)[0]

    def row_sums(self, weights: Tensor | None = None, window: Window = TRIANGLE) -> tuple[Tensor, Tensor]:
        """Σ_{j<i} wⱼuᵢⱼ within the window, and uᵢᵢ, in float64."""
        sums = _ops.row_sums(
            *self._rows, None if weights is None else weights[None], *self._kernel, *self._options, window
        )
        return sums[0, 0], sums[0, 1]

    def diagonal(self) -> Tensor:
        """uᵢᵢ in float64, in linear time."""
        return self.row_sums(None, Window(columns=1))[1]

    @torch.no_grad()
    def total(self, window: Window = TRIANGLE) -> Tensor:
        """Σ_{i≠j} uᵢⱼ within the window."""
        lower, _ = self.row_sums(None, window)
        return lower.new_tensor(2 * total(lower))

    @torch.no_grad()
    def forms(self, multipliers: Tensor, window: Window = TRIANGLE) -> Tensor:
        """Σ_{i≠j} wᵢwⱼuᵢⱼ within the window, for each draw w of the packed multipliers."""
        return _ops.quadratic_forms(multipliers, *self._rows, *self._kernel, *self._options, window)[0]

    def gram(self, columns: Columns = None) -> Tensor:
        return _ops.stein_gram(*self._samples(columns), *self._kernel, *self._options)[0]

    def terms(self, columns: Columns = None) -> Tensor:
        """(5, n, m): the base kernel, and the summands of u."""
        return _ops.stein_terms(*self._samples(columns), *self._kernel, *self._options)[0]

    def matvec(self, v: Tensor, columns: Columns = None) -> Tensor:
        """For `v` of (m, b)."""
        return _ops.stein_matvec(v[None], *self._samples(columns), *self._kernel, *self._options)[0]

    @torch.no_grad()
    def paired(self, columns: tuple[Tensor, Tensor]) -> Tensor:
        """u(xᵢ, yᵢ), in float64."""
        return _ops.paired_values(*self._rows, columns[0][None], columns[1][None], self._kernel, self._options[0])[0]

    def witness(self, at: Tensor | None = None) -> Tensor:
        return _ops.witness(*self._rows, (self.x if at is None else at)[None], *self._kernel, *self._options)[0]

    def witness_terms(self, at: Tensor) -> Tensor:
        """(n, m, d), in float64: what `witness` averages."""
        return _ops.witness_terms(*self._rows, at[None], self._kernel, self._options[0])[0]

    @torch.no_grad()
    def thin(self, m: int) -> Tensor:
        return _ops.thin(*self._rows, m, *self._kernel, *self._options)[0]

    def _samples(self, columns: Columns) -> tuple[Tensor | None, ...]:
        return *self._rows, *((None, None) if columns is None else (columns[0][None], columns[1][None]))
