"""The Stein kernel between the rows of a sample. Whitening, tilts and sums happen here, so every method has them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from stein_ext import _ops
from stein_ext._pairs.parts import Part, View, parts_of
from stein_ext._util import greedy, waits
from stein_ext._util.checks import check_finite, check_tensor, is_concrete, narrowed
from stein_ext._util.inputs import as_batch
from stein_ext._util.run import Run
from stein_ext._util.sums import finished, pair_mass, pair_total, prefix_roots, running_total
from stein_ext._util.windows import TRIANGLE, Window
from stein_ext.kernels import Kernel, as_kernel
from stein_ext.kernels.base import Reference
from stein_ext.kernels.radial import BuiltIn

Columns = tuple[Tensor, Tensor] | None  # other (m, d) points and their scores, or None for the sample's own
Samples = tuple[Any, Any, Any, Any]  # x, score, y and score_y


def _times(values: Any, *factors: Any) -> Any:
    """None stands for 1."""
    for factor in factors:
        if factor is not None and not (isinstance(factor, float) and factor == 1):
            values = factor if values is None else values * factor
    return values


def _each(factor: Tensor | None, axis: int, dimensions: int = 3) -> Tensor | None:
    """A (1, n) factor along one axis of so many."""
    return None if factor is None else factor.view([-1 if each == axis else 1 for each in range(dimensions)])


class Pairs:
    """Points `x`, their `scores` and a kernel, with whatever it leaves open taken from `x`.

    `x` is (n, d). For `discrepancy`, and a built-in kernel's `witness` at `x`, it may be (..., n, d).
    """

    def __init__(self, x: Tensor, scores: Tensor, kernel: Kernel | None, run: Run, *, wide: bool = False) -> None:
        """`wide` works in float64, though a user's functions still get the dtype of `x`."""
        reference = Reference(x.detach() if x.requires_grad else x, x.dtype, run, None, wide)
        x, scores = (x.double(), scores.double()) if wide else (x, scores)
        self.x, self.scores, self._run = x, scores, run
        kernel, rows = as_kernel(kernel), View(as_batch(x), as_batch(scores))
        self._is_plain = isinstance(kernel, BuiltIn)  # the ops then check everything
        self._refuse_non_finite(x=rows.x, score=rows.score)
        self._parts = parts_of(kernel, rows, reference)

    def discrepancy(self, weights: Tensor | None, statistic: str) -> Tensor:
        """The U-statistic ("u"), the V-statistic ("v") or its root ("root"), for weights of (..., n)."""
        weights, first = None if weights is None else as_batch(weights, 1), self._parts[0]
        if self._is_plain:
            value = _ops.discrepancy(first.rows.x, first.rows.score, weights, first.kernel, statistic, self._run)
        elif len(self._parts) == 1:  # which can take the root of a square that would overflow
            value = self._discrepancy_of(first, weights, statistic)
        else:
            of_each = "u" if statistic == "u" else "v"
            value = finished(
                self._sum([self._discrepancy_of(part, weights, of_each) for part in self._parts]), statistic
            )
        return self._narrowed(value).view(self.x.shape[:-2])

    def _discrepancy_of(self, part: Part, weights: Tensor | None, statistic: str) -> Tensor:
        factor, gain = part.rows.factor, part.gain
        tilted = _times(weights, factor)
        value = _ops.discrepancy(*part.points(part.rows), tilted, part.kernel, statistic, self._run).double()
        if factor is not None:  # the op has divided by the mass of the tilted weights
            given = torch.ones_like(factor) if weights is None else weights / weights.detach().amax(1, keepdim=True)
            gain = gain * pair_mass(given * factor, statistic) / pair_mass(given, statistic)
        return _times(value, gain**0.5 if statistic == "root" else gain)

    def cumulative(self, weights: Tensor | None = None) -> Tensor:
        """The KSD of each prefix. One that has no weight yet has a NaN."""
        if weights is not None:
            weights = weights / weights.detach().abs().max()
            lower, diagonal = self.row_sums(weights)
            roots = finished(running_total(weights * (2 * lower + weights * diagonal)), "root")
            return (roots / running_total(weights).abs()).to(self.x.dtype)
        if self._is_plain:
            return _ops.cumulative_ksd(*self._parts[0].rows.points(), self._parts[0].kernel, self._run)[0]
        return self._narrowed(prefix_roots(*self.row_sums()))

    def row_sums(self, weights: Tensor | None = None, window: Window = TRIANGLE) -> tuple[Tensor, Tensor]:
        """Σ_{j<i} wⱼuᵢⱼ within the window, and uᵢᵢ, in float64."""
        lowers, diagonals = [], []
        for part in self._parts:
            factor = part.rows.factor
            tilted = _times(None if weights is None else weights[None], factor)
            lower, diagonal = _ops.row_sums(*part.points(part.rows), tilted, part.kernel, self._run, window).unbind(1)
            lowers.append(_times(lower, factor, part.gain))
            diagonals.append(_times(diagonal, factor, factor, part.gain))
        return self._wide(lowers)[0], self._wide(diagonals)[0]

    def diagonal(self) -> Tensor:
        """uᵢᵢ in float64, in linear time."""
        return self.row_sums(None, Window(columns=1))[1]

    @torch.no_grad()
    def total(self, window: Window = TRIANGLE) -> Tensor:
        """Σ_{i≠j} uᵢⱼ within the window."""
        return pair_total(*self.row_sums(None, window), None, "u")

    @torch.no_grad()
    def forms(self, multipliers: Tensor, window: Window = TRIANGLE) -> Tensor:
        """Σ_{i≠j} wᵢwⱼuᵢⱼ within the window, for each draw w of the packed multipliers."""

        def of(part: Part) -> Tensor:
            points, factor = part.points(part.rows), part.rows.factor
            return _times(_ops.quadratic_forms(multipliers, *points, part.kernel, self._run, window, factor), part.gain)

        return self._wide(map(of, self._parts))[0]

    @torch.no_grad()
    def block_sums(self, ends: list[int], weights: Tensor | None = None, window: Window = TRIANGLE) -> Tensor:
        """Σ wᵢwⱼuᵢⱼ over j < i within the window, for each pair of the blocks of rows that stop at `ends`."""

        def of(part: Part) -> Tensor:
            tilted = _times(None if weights is None else weights[None], part.rows.factor)
            return _times(
                _ops.block_sums(*part.points(part.rows), tilted, ends, part.kernel, self._run, window), part.gain
            )

        return self._wide(map(of, self._parts))[0]

    def gram(self, columns: Columns = None) -> Tensor:
        def matrix(part: Part, others: View, samples: Samples) -> Tensor:
            values = _ops.stein_gram(*samples, part.kernel, self._run)
            return _times(values, _each(part.rows.factor, 1), _each(others.factor, 2), part.gain)

        return self._narrowed(self._sum(matrix(*each) for each in self._against(columns)))[0]

    def terms(self, columns: Columns = None) -> Tensor:
        """(5, n, m): the base kernel, and the summands of u."""

        def layers(part: Part, others: View, samples: Samples) -> Tensor:
            if part.rows.tilt is None:
                values = _ops.stein_terms(*samples, part.kernel, self._run)
            else:
                values = self._tilted_terms(part, others)
            return _times(values, _each(part.rows.factor, 2, 4), _each(others.factor, 3, 4), part.gain)

        return self._narrowed(self._sum(layers(*each) for each in self._against(columns)))[0]

    def _tilted_terms(self, part: Part, columns: View) -> Tensor:
        """The tilts g and h are derivatives of the base kernel, so their products belong to those summands."""
        views: Any = part.rows, columns
        (x, s, g), (y, t, h) = ([each.double() for each in (v.x, v.score, v.tilt)] for v in views)
        k, score_score, score_grad, grad_score, _ = _ops.stein_terms(x, s, y, t, part.kernel, self._run).unbind(1)
        trace = _ops.stein_terms(x, g, y, h, part.kernel, self._run)[:, 1:].sum(1)
        return torch.stack([k, score_score, score_grad + k * (s @ h.mT), grad_score + k * (g @ t.mT), trace], 1)

    def matvec(self, v: Tensor, columns: Columns = None) -> Tensor:
        """For `v` of (m, b)."""
        m = len(self.x if columns is None else columns[0])
        if len(v) != m:
            raise ValueError(f"v has {len(v)} rows, but the matrix has {m} columns")
        if not self._is_plain:
            check_tensor(v, "v", (m, "b"))
            self._refuse_non_finite(v=v[None])

        def product(part: Part, others: View, samples: Samples) -> Tensor:
            tilted = part.cast(_times(v[None], _each(others.factor, 1)))
            return _times(
                _ops.stein_matvec(tilted, *samples, part.kernel, self._run), _each(part.rows.factor, 1), part.gain
            )

        return self._narrowed(self._sum(product(*each) for each in self._against(columns)))[0]

    @torch.no_grad()
    def paired(self, columns: tuple[Tensor, Tensor]) -> Tensor:
        """u(xᵢ, yᵢ), in float64."""
        return self._wide(
            _times(_ops.paired_values(*samples, part.kernel, self._run), part.rows.factor, others.factor, part.gain)
            for part, others, samples in self._against(columns)
        )[0]

    def witness(self, at: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        """In the units of x. `weights` are (n,), and multiply each row's term."""

        def field(part: Part, places: View) -> Tensor:
            (x, scores), tilted = part.points(part.rows), _times(_each(weights, 1, 2), part.rows.factor)
            values = _ops.witness(x, scores, x if at is None else part.cast(places.x), part.kernel, self._run, tilted)
            values = _times(values, _each(places.factor, 1), part.gain)
            for frame in part.frames():
                values = frame.moves(values)
            return values

        values = self._narrowed(self._sum([field(*each) for each in self._at(at)]))
        return values.view(self.x.shape) if at is None else values[0]

    def witness_terms(self, at: Tensor) -> Tensor:
        """(n, m, d), in float64: what `witness` averages, but left in the whitened units of a kernel that has them."""

        def terms(part: Part, places: View) -> Tensor:
            values = _ops.witness_terms(*part.points(part.rows), part.cast(places.x), part.kernel, self._run)
            for frame in part.frames():
                values = frame.filled(values)
            return _times(values, _each(part.rows.factor, 1, 4), _each(places.factor, 2, 4), part.gain)

        return self._sum(terms(*each) for each in self._at(at))[0]

    def moves(self, steps: Tensor) -> Tensor:
        """(m, d) displacements of x, from steps in standard deviations: of the whitened points, if there are such."""
        if frames := self._parts[0].frames():
            return frames[-1].moves(frames[-1].within(steps)[None])[0]
        return steps * self.x.std(0)

    @torch.no_grad()
    def thin(self, m: int, factor: Tensor | None = None, features: Tensor | None = None) -> Tensor:
        """`factor` is (n,), in float64, and multiplies u by both its rows'. The products of `features` add to it."""
        if self._is_plain and factor is None and features is None:
            return _ops.thin(*self._parts[0].rows.points(), m, self._parts[0].kernel, self._run)[0]
        return _ops.thin_sum(self._terms(factor), m, self._run, features)[0]

    @torch.no_grad()
    def columns(self) -> greedy.Columns:
        columns = _ops.columns_of_sum(self._terms(), self._run)
        narrowed(columns.diagonal, torch.float64)  # which bounds the rest
        return columns

    def _terms(self, extra: Tensor | None = None) -> list[Any]:
        terms = []
        for kernel, rows, gain, *_ in self._parts:
            factor = _times(rows.factor, None if extra is None else extra[None])
            if len(self._parts) > 1 or not (isinstance(gain, float) and gain == 1):
                factor = _times(factor, torch.ones_like(rows.x[..., 0], dtype=torch.float64) * gain**0.5)
            # Thinning works in float64, so it takes whitened points before they are rounded.
            x, scores = rows.points()
            terms.append((x, scores.to(x.dtype), kernel, factor))
        return terms

    def _against(self, columns: Columns) -> list[tuple[Part, View, Samples]]:
        """Each part, its view of the columns, and both samples as the ops take them."""
        if columns is None:
            return [(part, part.rows, (*part.points(part.rows), None, None)) for part in self._parts]
        y, scores = columns[0][None].to(self.x.dtype), columns[1][None].to(self.x.dtype)
        self._refuse_non_finite(y=y, score_y=scores)
        views = [(part, part.view(y, scores)) for part in self._parts]
        return [(part, view, (*part.points(part.rows), *part.points(view))) for part, view in views]

    def _at(self, at: Tensor | None) -> list[tuple[Part, View]]:
        if at is None:
            return [(part, part.rows) for part in self._parts]
        self._refuse_non_finite(at=at[None])
        return [(part, part.view(at[None])) for part in self._parts]

    def _refuse_non_finite(self, **tensors: Any) -> None:
        for name, tensor in () if self._is_plain else tensors.items():
            if is_concrete(tensor):
                check_finite(tensor.detach(), name)

    @staticmethod
    def _sum(terms: Iterable[Tensor]) -> Tensor:
        return functools.reduce(torch.add, terms)

    def _wide(self, terms: Iterable[Tensor]) -> Tensor:
        return self._narrowed(self._sum(terms), torch.float64)

    def _narrowed(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if self._is_plain:
            return values
        dtype = dtype or self.x.dtype
        return narrowed(values, dtype) if is_concrete(values) else values.to(dtype)


def in_one_wait(use: Callable[..., Tensor], x: Tensor, scores: Tensor, kernel: Any, run: Run, *more: Any) -> Tensor:
    """use(their pairs, *more), where the median and the op share one wait for a GPU."""
    is_shared = not torch.compiler.is_compiling() and waits.needs_scope(x, run.check_finite)
    if is_shared and (not run.check_finite or isinstance(as_kernel(kernel), BuiltIn)):
        return waits.waiting_once(lambda: use(Pairs(x, scores, kernel, run), *more), x, run.check_finite)
    return use(Pairs(x, scores, kernel, run), *more)
