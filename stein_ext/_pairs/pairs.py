"""The Stein kernel between the rows of a sample. Whitening, tilts and sums happen here, so every method has them."""

import functools
from collections.abc import Iterable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from stein_ext import _ops
from stein_ext._pairs.builtin import BuiltInEngine
from stein_ext._pairs.engine import Points, mass, root
from stein_ext._pairs.parts import Part, View, parts_of
from stein_ext._util import greedy
from stein_ext._util.checks import check_finite, check_tensor, is_concrete, narrowed
from stein_ext._util.greedy import rows_of
from stein_ext._util.inputs import BackendName, as_batch, check_run_options
from stein_ext._util.sums import running_total, total
from stein_ext._util.windows import TRIANGLE, Window
from stein_ext.kernels import Kernel, as_kernel
from stein_ext.kernels.base import Reference
from stein_ext.kernels.radial import BuiltIn
from stein_ext.models import take_sample

Columns = tuple[Tensor, Tensor] | None  # other (m, d) points and their scores, or None for the sample's own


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

    def __init__(
        self,
        x: Tensor,
        scores: Tensor,
        kernel: Kernel | None,
        backend: BackendName,
        progress: bool | None = False,
        *,
        wide: bool = False,
        check_finite: bool = True,
    ) -> None:
        """`wide` works in float64, though a user's functions still get the dtype of `x`."""
        reference = Reference(x.detach() if x.requires_grad else x, x.dtype, backend, None, wide, check_finite)
        x, scores = (x.double(), scores.double()) if wide else (x, scores)
        self.x, self.scores, self._backend, self._progress = x, scores, backend, progress
        kernel, rows = as_kernel(kernel), View(as_batch(x), as_batch(scores))
        self._is_plain = isinstance(kernel, BuiltIn)  # the ops then check everything
        if not self._is_plain:
            self._refuse_non_finite(x=rows.x, score=rows.score)
        self._parts = parts_of(kernel, rows, reference, progress)

    @classmethod
    def of(cls, x: Any, score: Any, kernel: Any, backend: BackendName, progress: bool | None) -> "Pairs":
        """From a user's arguments."""
        check_run_options(backend, progress)
        return cls(*take_sample(x, score, backend), kernel, backend, progress)

    def discrepancy(self, weights: Tensor | None, statistic: str) -> Tensor:
        """The U-statistic ("u"), the V-statistic ("v") or its root ("root"), for weights of (..., n)."""
        weights, first = None if weights is None else as_batch(weights, 1), self._parts[0]
        if self._is_plain:
            return first.engine.discrepancy(weights, statistic).view(self.x.shape[:-2])
        if weights is None or is_concrete(weights):
            _ops.Weighting.of(None if weights is None else weights.detach(), first.rows.x, statistic)
        if len(self._parts) == 1:  # which can take the root of a square that would overflow
            value = _discrepancy_of(first, weights, statistic)
        else:
            value = self._sum(
                [_discrepancy_of(part, weights, "u" if statistic == "u" else "v") for part in self._parts]
            )
            value = root(value) if statistic == "root" else value
        return self._narrowed(value).view(self.x.shape[:-2])

    def cumulative(self) -> Tensor:
        """The KSD of each prefix."""
        if self._is_plain:
            return cast(BuiltInEngine, self._parts[0].engine).cumulative()[0]
        lower, diagonal = self.row_sums()
        counts = torch.arange(1, len(lower) + 1, device=lower.device)
        return self._narrowed(root(running_total(2 * lower + diagonal)) / counts)

    def row_sums(self, weights: Tensor | None = None, window: Window = TRIANGLE) -> tuple[Tensor, Tensor]:
        """Σ_{j<i} wⱼuᵢⱼ within the window, and uᵢᵢ, in float64."""
        lowers, diagonals = [], []
        for engine, rows, gain, *_ in self._parts:
            lower, diagonal = engine.row_sums(_times(None if weights is None else weights[None], rows.factor), window)
            lowers.append(_times(lower, rows.factor, gain))
            diagonals.append(_times(diagonal, rows.factor, rows.factor, gain))
        return self._wide(lowers)[0], self._wide(diagonals)[0]

    def diagonal(self) -> Tensor:
        """uᵢᵢ in float64, in linear time."""
        return self.row_sums(None, Window(columns=1))[1]

    @torch.no_grad()
    def total(self, window: Window = TRIANGLE) -> Tensor:
        """Σ_{i≠j} uᵢⱼ within the window."""
        lower, _ = self.row_sums(None, window)
        return torch.as_tensor(2 * total(lower), device=lower.device)

    @torch.no_grad()
    def forms(self, multipliers: Tensor, window: Window = TRIANGLE) -> Tensor:
        """Σ_{i≠j} wᵢwⱼuᵢⱼ within the window, for each draw w of the packed multipliers."""
        return self._wide(
            _times(part.engine.forms(multipliers, part.rows.factor, window), part.gain) for part in self._parts
        )[0]

    def gram(self, columns: Columns = None) -> Tensor:
        def matrix(part: Part, others: View, points: "Points | None") -> Tensor:
            return _times(part.engine.gram(points), _each(part.rows.factor, 1), _each(others.factor, 2), part.gain)

        return self._narrowed(self._sum(matrix(*each) for each in self._against(columns)))[0]

    def terms(self, columns: Columns = None) -> Tensor:
        """(5, n, m): the base kernel, and the summands of u."""

        def layers(part: Part, others: View, points: "Points | None") -> Tensor:
            values = part.engine.terms(points) if part.rows.tilt is None else _tilted_terms(part, others)
            return _times(values, _each(part.rows.factor, 2, 4), _each(others.factor, 3, 4), part.gain)

        return self._narrowed(self._sum(layers(*each) for each in self._against(columns)))[0]

    def matvec(self, v: Tensor, columns: Columns = None) -> Tensor:
        """For `v` of (m, b)."""
        m = len(self.x if columns is None else columns[0])
        if len(v) != m:
            raise ValueError(f"v has {len(v)} rows, but the matrix has {m} columns")
        if not self._is_plain:
            check_tensor(v, "v", (m, "b"))
            self._refuse_non_finite(v=v[None])
        products = (
            _times(
                part.engine.matvec(_times(v[None], _each(others.factor, 1)), points),
                _each(part.rows.factor, 1),
                part.gain,
            )
            for part, others, points in self._against(columns)
        )
        return self._narrowed(self._sum(products))[0]

    @torch.no_grad()
    def paired(self, columns: tuple[Tensor, Tensor]) -> Tensor:
        """u(xᵢ, yᵢ), in float64."""
        return self._wide(
            _times(part.engine.paired(others.points()), part.rows.factor, others.factor, part.gain)
            for part, others, _ in self._against(columns)
        )[0]

    def witness(self, at: Tensor | None = None) -> Tensor:
        """In the units of x."""
        if self._is_plain:
            engine, rows, *_ = self._parts[0]
            return engine.witness(rows.x, None).view(self.x.shape) if at is None else engine.witness(at[None], None)[0]

        def field(part: Part, places: View) -> Tensor:
            values = _times(part.engine.witness(places.x, part.rows.factor), _each(places.factor, 1), part.gain)
            for frame in part.frames():
                values = frame.moves(values)
            return values

        return self._narrowed(self._sum(field(*each) for each in self._at(at)))[0]

    def witness_terms(self, at: Tensor) -> Tensor:
        """(n, m, d), in float64: what `witness` averages, but left in the whitened units of a kernel that has them."""

        def terms(part: Part, places: View) -> Tensor:
            values = part.engine.witness_terms(places.x)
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
    def thin(self, m: int, factor: Tensor | None = None) -> Tensor:
        """A built-in kernel also takes an (n,) `factor`, in float64, which multiplies u by both its rows'."""
        if self._is_plain and factor is None:
            return cast(BuiltInEngine, self._parts[0].engine).thin(m)[0]
        if terms := self._native_terms(factor):
            return _ops.thin_sum(terms, m, self._backend, self._progress)[0]
        given = torch.cat([self.x, self.scores], 1)[None]
        return _ops.thinned(partial(greedy.greedy, self._column, given), given, m, self._progress)[0]

    @torch.no_grad()
    def columns(self) -> greedy.Columns:
        if terms := self._native_terms():
            columns = _ops.columns_of_sum(terms, self._backend)
        else:
            columns = greedy.Columns.of(torch.no_grad()(self._column), torch.cat([self.x, self.scores], 1)[None])
        narrowed(columns.diagonal, torch.float64)  # which bounds the rest
        return columns

    def _native_terms(self, extra: Tensor | None = None) -> list[Any]:
        """Empty unless every part is built in."""
        terms = []
        for engine, rows, gain, *_ in self._parts:
            if not isinstance(engine, BuiltInEngine):
                return []
            factor = _times(rows.factor, None if extra is None else extra[None])
            if len(self._parts) > 1 or not (isinstance(gain, float) and gain == 1):
                factor = _times(factor, torch.ones_like(rows.x[..., 0], dtype=torch.float64) * gain**0.5)
            # Thinning works in float64, so it takes whitened points before they are rounded.
            x, scores = rows.points()
            terms.append((x, scores.to(x.dtype), engine.kernel, factor))
        return terms

    def _column(self, chosen: Tensor | None) -> Tensor:
        if chosen is None:
            return self.diagonal()[None]
        columns = []
        for engine, rows, gain, *_ in self._parts:
            x, scores = (rows_of(values, chosen) for values in rows.points())
            factor = None if rows.factor is None else rows_of(rows.factor, chosen)
            columns.append(_times(engine.paired((x, scores)), rows.factor, factor, gain))
        return self._sum(columns)

    def _against(self, columns: Columns) -> list[tuple[Part, View, Points | None]]:
        """Each part, its view of the columns, and what its engine takes for them."""
        if columns is None:
            return [(part, part.rows, None) for part in self._parts]
        y, scores = columns[0][None].to(self.x.dtype), columns[1][None].to(self.x.dtype)
        self._refuse_non_finite(y=y, score_y=scores)
        views = [part.view(y, scores) for part in self._parts]
        return [(part, view, view.points()) for part, view in zip(self._parts, views, strict=True)]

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


def _tilted_terms(part: Part, columns: View) -> Tensor:
    """The tilts g and h are derivatives of the base kernel, so their products belong to those summands."""
    (s, g), (t, h) = (
        (cast(Tensor, view.score).double(), cast(Tensor, view.tilt).double()) for view in (part.rows, columns)
    )
    untilted, tilts = (part.engine_for((part.rows.x.double(), scores)) for scores in (s, g))
    k, score_score, score_grad, grad_score, _ = untilted.terms((columns.x, t)).double().unbind(1)
    trace = tilts.terms((columns.x, h))[:, 1:].double().sum(1)
    return torch.stack([k, score_score, score_grad + k * (s @ h.mT), grad_score + k * (g @ t.mT), trace], 1)


def _discrepancy_of(part: Part, weights: Tensor | None, statistic: str) -> Tensor:
    tilted, gain = _times(weights, part.rows.factor), part.gain
    value = part.engine.discrepancy(tilted, statistic).double()
    if part.rows.factor is not None:  # the engine has divided by the mass of the tilted weights
        given = torch.ones_like(tilted) if weights is None else weights / weights.detach().amax(1, keepdim=True)
        gain = gain * mass(given * part.rows.factor, statistic) / mass(given, statistic)
    return _times(value, gain**0.5 if statistic == "root" else gain)
