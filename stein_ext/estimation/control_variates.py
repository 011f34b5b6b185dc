"""`expectation`: which control variates to try, and which to keep."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util.inputs import as_count, as_rows_of, check_choice
from stein_ext._util.memory import check_fits
from stein_ext._util.progress import Progress
from stein_ext._util.run import BackendName, Run
from stein_ext._util.spacing import evenly_spaced, robust_centre
from stein_ext.draws import Draws
from stein_ext.estimation import _polynomials
from stein_ext.estimation._fits import FOLDS, Fit, Rows
from stein_ext.estimation._interpolation import interpolations
from stein_ext.estimation._regression import Model, regressions
from stein_ext.gof._preamble import check_importance_weights
from stein_ext.intake import as_draws
from stein_ext.kernels import Kernel, Whitened
from stein_ext.kernels.base import Reference, widened
from stein_ext.kernels.default import kernel_for
from stein_ext.regions import Modes, Unbounded
from stein_ext.regions.modes import may_have_a_valley
from stein_ext.types import Sample, Score

_MOST_TRIED_ROWS, _MOST_DENSE_ROWS = 2000, 6000  # to interpolate: by "auto", and by "kernel"
_MOST_LANDMARKS, _MOST_TRIED_COLUMNS, _MOST_TRIED_WORK, _MOST_COLUMNS = 500, 1500, 5e11, 20_000
_MOST_CURVED_COLUMNS = 300  # for "auto", of the polynomials beyond the first order
_REACH_FACTOR, _FREE_SWAY = 3.0, 0.05  # the second as a share of the plain mean's variance
_MOST_DEPARTURE = 1.5  # in the plain mean's standard errors
_EDGE_DRAWS = 1.5  # whose mass lies between an estimated bound and the true one
_RIDGES, _BANDWIDTH_FACTORS = (1e-6, 1e-2, 0.3), (1, 2)
_DOUBT = 4  # a fit must beat the plain mean's held-out error by exp(this / √n), or it may have won by luck


@dataclass(frozen=True, eq=False, kw_only=True)
class Expectation:
    """Each tensor has the shape of one row of the values. `methods` names the fit behind each column."""

    mean: Tensor
    standard_error: Tensor
    plain_mean: Tensor
    plain_standard_error: Tensor
    methods: tuple[str, ...]

    def __str__(self) -> str:
        tensors = self.mean, self.standard_error, self.plain_mean, self.plain_standard_error
        return "\n".join(
            f"{mean:.6g} ± {error:.2g} by {method} (the plain mean is {plain:.6g} ± {plain_error:.2g})"
            for method, mean, error, plain, plain_error in zip(
                self.methods, *(each.flatten().tolist() for each in tensors), strict=True
            )
        )


def expectation(
    values: Any,
    x: Sample,
    score: Score | None = None,
    *,
    weights: Any = None,
    method: Literal["auto", "polynomial", "kernel"] = "auto",
    order: int = 2,
    kernel: Kernel | None = None,
    landmarks: Any = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Expectation:
    """The model's expectation of `values`, usually with far less variance than their plain mean has.

    `values` is an array with the rows of `x`, or a function of `(n, d)` points. `x` may be one chain or several, and
    have importance `weights`. A bounded `Distribution` is unconstrained, though `values` sees your own points.
    `method="polynomial"` is the zero-variance estimate of degree `order`. `"kernel"` adds the Stein kernel: through
    every distinct row, or, with `landmarks` or above 6,000 rows, through some. `landmarks` lists rows, or counts them.
    `"auto"` tries these, lower orders, ridges and the plain mean, and keeps for each column the one with the least
    error on held-out rows. The standard error comes from those rows too, and allows for autocorrelation.
    It takes a sharp edge for a bound, and keeps the sample's shares of separate modes.

    >>> x = 1 + torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    >>> expectation(x.square(), x, lambda x: 1 - x).mean
    tensor([2., 2.])
    """
    check_choice(method, "method", ("auto", "polynomial", "kernel"))
    order, run, own = as_count(order, "order", 0), Run.of(backend, progress), as_draws(x, score, weights=weights)
    draws, edge_rows = Unbounded.of(own, run, finds_edges=method == "auto")
    check_importance_weights(draws)
    if method == "polynomial" and not (kernel is None and landmarks is None):
        raise ValueError('method="polynomial" takes neither a kernel nor landmarks')
    own._check_finite(given := own._per_row(values, x, "values").detach(), "values")
    with torch.no_grad(), torch.autocast(given.device.type, enabled=False), Progress("expectation", progress) as bar:
        flat, is_auto = given.reshape(len(given), -1), method == "auto"
        at_edges = flat[edge_rows]
        if draws.weights is not None:
            flat, draws = flat[draws.weights > 0], draws._where(draws.weights > 0)
            draws.lengths = tuple(filter(None, draws.lengths))
        rows = Rows.of(draws, modes := Modes.of(draws) if is_auto else None)
        unit = (flat - (centre := (flat * rows.weights).mean(0))).abs().amax(0).clamp_(min=1e-300)
        sample = _Sample(draws, rows, modes, (flat - centre) / unit, backend, bar, is_auto)
        plain = _plain(sample.values, rows)
        plain_error = plain.errors(sample.rows)[1]
        if is_auto:
            names, fit = _best(plain, sample.tried(order, kernel, landmarks), rows, may_have_a_valley(draws))
        else:
            fit = sample.named(method, order, kernel, landmarks)
            names = [fit.name] * len(centre)
        mean, tails = fit.mean, (_REACH_FACTOR * fit.reach.abs()).minimum(plain_error.maximum(fit.reach.abs()))
        error = fit.errors(rows)[1].hypot(tails)
    mean, dtype = centre + unit * mean, draws.rows.dtype
    # An exact fit still has the rounding of its inputs.
    error = (unit * error).hypot(torch.finfo(dtype).eps * (mean.abs() + unit * sample.values.std(0)))
    is_fitted = error.new_tensor([name != plain.name for name in names])
    error = error.hypot((at_edges - mean).norm(dim=0) * is_fitted * (_EDGE_DRAWS * rows.time / len(flat)))
    results = {"mean": mean, "standard_error": error, "plain_mean": centre, "plain_standard_error": unit * plain_error}
    return Expectation(methods=tuple(names), **{k: v.view(given.shape[1:]).to(dtype) for k, v in results.items()})


def _plain(values: Tensor, rows: Rows) -> Fit:
    """Of centred values."""
    weighted, zeros = (rows.modes * rows.weights).T, torch.zeros_like(values[0])
    levels = torch.linalg.solve(weighted @ rows.modes, weighted @ values)
    return Fit("the plain mean", zeros, values - rows.modes @ levels, levels, zeros, zeros)


def _best(plain: Fit, fits: Iterator[Fit], rows: Rows, is_wary: bool) -> tuple[list[str], Fit]:
    names, best, plain_error = [plain.name] * len(plain.mean), plain, plain.errors(rows)[0]
    anchor = plain.mean
    least = math.exp(-_DOUBT / math.sqrt(len(rows.distinct))) * (plain_loss := plain.loss(rows))
    for fit in fits:
        # A fit can match every row, and yet have a mean that hangs on the few in a valley or a tail.
        swayed = (fit.sway / plain_error).square().nan_to_num_(0)
        loss = fit.loss(rows).maximum(plain_loss * (swayed - (_FREE_SWAY if is_wary else 1)))
        better = loss < least
        if is_wary and not fit.name.startswith(("polynomials", "squares")):
            # Across a valley, a kernel can shift the modes' weights unseen. The polynomials, which come first, cannot.
            is_biased = anchor.abs() > 2 * _MOST_DEPARTURE * plain_error
            better &= is_biased | ((fit.mean - anchor).abs() < _MOST_DEPARTURE * plain_error)
        else:
            anchor = fit.mean.where(better, anchor)
        names = [fit.name if wins else name for name, wins in zip(names, better.tolist(), strict=True)]
        best, least = fit.where(better, best), loss.minimum(least)
    # In a chain, a smaller variance can come with a longer memory.
    helps = best.errors(rows)[0] < plain_error
    return [name if wins else plain.name for name, wins in zip(names, helps.tolist(), strict=True)], best.where(
        helps, plain
    )


class _Sample:
    def __init__(
        self,
        draws: Draws,
        rows: Rows,
        modes: Modes | None,
        values: Tensor,
        backend: BackendName,
        bar: Progress,
        whitens: bool = False,
    ) -> None:
        self.x, self.scores, self.values, self._backend, self._bar = draws.rows, draws.scores, values, backend, bar
        self.rows, self._centred = rows, self.x if modes is None else modes.centred(self.x)
        if (count := len(self.rows.distinct)) < FOLDS:
            raise ValueError(f"the standard error needs at least {FOLDS} distinct rows, but x has {count}")
        if whitens:  # which changes the span from order 2, so that no coordinate drowns the others
            frame = Whitened()._frame(Reference(self._centred, self.x.dtype, Run(backend)))
            self._axes = frame.root[0] if frame.root.ndim == 2 else frame.within(frame.root[0])
            self._standard = frame.points(self.x[None])[0], frame.scores(self.scores[None])[0]
        else:
            centred = self.x.double() - robust_centre(self.x[None])
            self._standard = centred / (unit := centred.abs().mean()), self.scores.double() * unit
        self._d = self._standard[0].shape[1]
        self._squares: _polynomials.Squares | None = None

    def _size(self, order: int) -> int:
        if order > 1 and self._squares:
            return self._size(1) + self._squares.count
        return _polynomials.count(self._d, order) + self.rows.modes.shape[1]

    def _polynomial_columns(self, order: int) -> Callable[[Tensor], Tensor]:
        """For some rows: a constant, the modes' indicators, and the control variates."""
        squares = self._squares if order > 1 else None
        polynomials = _polynomials.Polynomials(self._d, 1 if squares else order, self.x.device)

        def design(rows: Tensor) -> Tensor:
            x, scores = (each[rows] for each in self._standard)
            constant, rest = polynomials(x, scores).tensor_split([1], 1)
            more = [squares(rows)] if squares else []
            return torch.cat([constant, self.rows.modes[rows], rest, *more], 1)

        return design

    def named(self, method: str, order: int, kernel: Any, landmarks: Any) -> Fit:
        size, distinct = _polynomials.count(self._d, order), len(self.rows.distinct)
        if size >= distinct:
            raise ValueError(
                f"order={order} has {size:,} features in {self._d} dimensions, but x has only {distinct:,} distinct "
                'rows: lower the order, or use method="auto"'
            )
        if size > _MOST_COLUMNS:
            raise ValueError(
                f"order={order} has {size:,} features, and the limit is {_MOST_COLUMNS:,}: lower the order"
            )
        if method == "polynomial":
            return next(self._regressions(order, [Model(f"polynomials of order {order}", size)]))
        resolved = kernel_for(kernel, self.x, self.scores, self._backend)
        if landmarks is None and distinct <= _MOST_DENSE_ROWS:
            return next(self._interpolations(resolved, [order]))
        chosen = self._landmarks(landmarks)
        # South et al. ask the landmarks' coefficients to leave the polynomials alone, in ZVCV's scale.
        x, scores = self._standard if kernel is None else (self.x, self.scores)
        there = _polynomials.Polynomials(x.shape[1], order, x.device)(x[chosen].double(), scores[chosen].double())
        there[:, 1:] *= -0.5
        model = Model(f"{len(chosen):,} landmarks, with order {order}", size + len(chosen))
        return next(self._regressions(order, [model], resolved, chosen, torch.nn.functional.pad(there.T, (size, 0))))

    def tried(self, order: int, kernel: Any, landmarks: Any) -> Iterator[Fit]:
        distinct = len(self.rows.distinct)
        most = min(_MOST_TRIED_COLUMNS, math.sqrt(_MOST_TRIED_WORK / len(self.x)))
        # Every pair of many columns would cost far more than it gains, so they get their squares alone.
        if _polynomials.count(self._d, 2) > _MOST_CURVED_COLUMNS and order > 1 and self._size(1) <= most:
            self._squares, order = _polynomials.Squares(*self._standard, self._axes), 2
        sizes = [self._size(0)]
        for degree in range(1, 1 + order):
            if (size := self._size(degree)) > min(most, 4 * distinct) or size - self._size(1) > _MOST_CURVED_COLUMNS:
                break
            sizes.append(size)
        models = [
            Model(
                ("squares" if self._squares and degree > 1 else f"polynomials of order {degree}")
                + f", with a ridge of {ridge:g}" * (ridge > 0),
                size,
                ridge,
            )
            for degree, size in enumerate(sizes)
            for ridge in [0.0] * (size < 0.7 * distinct) + list(_RIDGES[1:]) * (50 * size > distinct)
            if degree
        ]
        resolved, order = kernel_for(kernel, self._centred, self.scores, self._backend), len(sizes) - 1
        if landmarks is None and distinct <= _MOST_TRIED_ROWS:
            yield from self._regressions(order, models) if models else ()
            orders = [degree for degree, size in enumerate(sizes) if not degree or size < 0.5 * distinct]
            orders = (
                orders[:2] if self.rows.modes.shape[1] else orders
            )  # a curve fitted to each mode misses between them
            for factor in _BANDWIDTH_FACTORS if kernel is None else [1]:
                yield from self._interpolations(widened(resolved, factor, self.x), orders[-2:])
        else:
            chosen = self._landmarks(landmarks)
            name = f"{len(chosen):,} landmarks, with order {order}"
            models += [Model(name, sizes[-1] + len(chosen), ridge) for ridge in _RIDGES[:2]]
            yield from self._regressions(order, models, resolved, chosen)

    def _landmarks(self, landmarks: Any) -> Tensor:
        distinct = self.rows.distinct
        if isinstance(landmarks, list | tuple | range) or getattr(landmarks, "ndim", 0) > 0:
            return as_rows_of(landmarks, "landmarks", self.x)
        usual = min(_MOST_LANDMARKS, math.ceil(4 * math.sqrt(len(distinct))))
        return distinct[evenly_spaced(len(distinct), usual if landmarks is None else as_count(landmarks, "landmarks"))]

    def _regressions(
        self, order: int, models: list[Model], kernel: Kernel | None = None, chosen: Any = None, penalty: Any = None
    ) -> Iterator[Fit]:
        (n, k), width = self.values.shape, max(model.columns for model in models)
        size = 8 * (4 * FOLDS * (width + k) ** 2 + n * k * len(models))
        check_fits(size, self.x.device, f"a fit of {width:,} features to {k:,} columns of values")
        polynomials = self._polynomial_columns(order)

        def design(rows: Tensor) -> Tensor:
            columns = polynomials(rows)
            if kernel is None:
                return columns
            pairs = Pairs(self.x[rows], self.scores[rows], kernel, Run(self._backend), wide=True)
            return torch.cat([columns, pairs.gram((self.x[chosen], self.scores[chosen]))], 1)

        return regressions(design, self.values, models, self.rows, self._bar, penalty)

    def _interpolations(self, kernel: Kernel, orders: list[int]) -> Iterator[Fit]:
        rows = self.rows.distinct
        check_fits(4 * 8 * len(rows) ** 2, self.x.device, f"interpolating {len(rows):,} rows", "; pass landmarks")
        gram = Pairs(self.x[rows], self.scores[rows], kernel, Run(self._backend), wide=True).gram()
        polynomials = self._polynomial_columns(max(orders))(rows)
        sizes = {f"the kernel, with order {order}": self._size(order) for order in orders}
        return interpolations(gram, polynomials, sizes, self.values, self.rows)
