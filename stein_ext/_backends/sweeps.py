"""Sums over the torch backend's tiles, in memory linear in the points, forwards and backwards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stein_ext._backends.problem import Problem, Sample
from stein_ext._backends.tiles import Crowded, Unit
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import slices
from stein_ext._util.spacing import robust_centre
from stein_ext._util.waits import settle
from stein_ext._util.windows import Window, pairs_in, tiles_in

_MOST_KEPT_VALUES = 2**19


class Place(NamedTuple):
    """Of a tile."""

    items: slice
    rows: slice
    columns: slice
    centre: Tensor  # of its items' whole samples
    known: dict[Any, Unit]  # of earlier tiles of those items

    def units(self, problem: Problem) -> tuple[Unit, Unit]:
        """Of the tile's own problem. Preparing the points costs about as much as pairing them, so some are kept."""
        known, found = {} if torch.is_grad_enabled() else self.known, []
        for is_column, (sample, part) in enumerate([(problem.rows, self.rows), (problem.columns, self.columns)]):
            key = (is_column, part.start, part.stop)
            found.append(unit := known.get(key) or Unit(problem, sample, self.centre, bool(is_column)))
            if not is_column or len(known) * unit.s.numel() < _MOST_KEPT_VALUES:
                known[key] = unit
        return found[0], found[1]


def places(problem: Problem, progress: Progress, window: Window | None = None) -> Iterator[Place]:
    """With a window, those that meet it."""
    batch, n, m = problem.batch, problem.rows.n, problem.columns.n
    side = (256 if problem.profile.name else 512) if problem.rows.x.is_cpu else 2048
    first_row, m = (window.first_row, min(m, window.columns)) if window else (0, m)
    centres = robust_centre(problem.rows.x.detach())[:, None].double()
    settle()
    progress.total += batch * pairs_in(range(first_row, n), range(m), window)
    # Once glibc has freed a block this large, it keeps smaller temporaries and saves their page faults.
    torch.empty(2**24, dtype=torch.uint8, device="cpu")
    for items in slices(batch, max(1, side * side // (min(n, side) * min(m, side)))):
        known: dict[Any, Unit] = {}
        for i, blocks in tiles_in(n, m, side, window):
            for j in blocks:
                yield Place(items, i, j, centres[items], known)
                progress.advance(len(range(batch)[items]) * pairs_in(range(n)[i], range(m)[j], window))
            known.pop((0, i.start, i.stop), None)


class Sweep(NamedTuple):
    """Adds up term(a tile's own problem, its place, its columns' rows of `operand`), over the tiles of each row."""

    term: Callable[[Problem, Place, Any], Tensor]
    problem: Problem
    operand: Tensor | None = None  # (batch, m, b)
    window: Window | None = None
    is_dense: bool = False  # or else the columns are summed over

    def run(self, shape: Sequence[int], progress: Progress) -> Tensor:
        """A built-in profile's gradients are ops of their own. Any other's come from autograd."""
        tensors = *self.inputs(), *self.problem.profile.parameters
        wants_gradients = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in tensors)
        if wants_gradients and not self.problem.profile.name:
            return _Recomputed.apply(self, shape, progress, *tensors)
        return self.add_up(shape, progress)

    def add_up(self, shape: Sequence[int], progress: Progress) -> Tensor:
        x, inputs = self.problem.rows.x, self.inputs()
        out = x.new_zeros(shape, dtype=x.dtype if self.is_dense else torch.float64)
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            for place in places(self.problem, progress, self.window):
                out[self.target(place)] += self.at(place, _parts(inputs, place))
        return out

    def inputs(self) -> tuple[Any, ...]:
        problem = self.problem
        return *problem.rows, *problem.columns, self.operand, problem.bandwidth, *(problem.metric or [None] * 2)[:2]

    def target(self, place: Place) -> tuple[Any, ...]:
        return (place.items, ..., place.rows, place.columns) if self.is_dense else (place.items, place.rows)

    def at(self, place: Place, parts: Sequence[Any]) -> Tensor:
        x, s, y, t, operand, bandwidth, precision, whitener = parts
        metric = self.problem.metric and self.problem.metric._replace(precision=precision, whitener=whitener)
        problem = replace(self.problem, rows=Sample(x, s), columns=Sample(y, t), bandwidth=bandwidth, metric=metric)
        return self.term(problem, place, operand)


def _parts(tensors: Sequence[Any], place: Place) -> list[Any]:
    """Of a sweep's inputs, or of arrays like them."""
    rows, columns = (place.items, place.rows), (place.items, place.columns)
    indices = rows, rows, columns, columns, columns, place.items, ..., ...
    return [None if tensor is None else tensor[index] for tensor, index in zip(tensors, indices, strict=False)]


class _Recomputed(torch.autograd.Function):
    """The backward pass makes each tile again, so that no graph outlives its tile."""

    @staticmethod
    def forward(sweep: Sweep, shape: Sequence[int], progress: Progress, *tensors: Any) -> Tensor:
        return sweep.add_up(shape, progress)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.sweep, _, ctx.progress, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "this kernel's tiles give first derivatives by backward() or torch.autograd.grad: "
                "they are not differentiable twice, nor under torch.func"
            )
        sweep, saved, wanted = ctx.sweep, ctx.saved_tensors, ctx.needs_input_grad[3:]
        totals = [
            torch.zeros_like(each, dtype=torch.float64) if on else None for each, on in zip(saved, wanted, strict=True)
        ]

        def pull_back(place: Place) -> None:
            parts = [
                part if part is None else part.detach().double().requires_grad_(on)
                for part, on in zip(_parts(saved, place), wanted, strict=False)
            ]
            try:
                value = sweep.at(place, parts)
            except Crowded:
                first, stop = place.rows.start, place.rows.stop
                for half in slices(stop, (stop - first + 1) // 2, first):
                    pull_back(place._replace(rows=half))
                return
            pairs = zip([*parts, *saved[len(parts) :]], [*_parts(totals, place), *totals[len(parts) :]], strict=True)
            leaves, sums = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
            if value.requires_grad:
                # The graph from a profile's parameter to a tensor that it holds serves every tile.
                pull = upstream[0][sweep.target(place)].to(value.dtype)
                gradients = torch.autograd.grad(value, leaves, pull, retain_graph=True, materialize_grads=True)
                for total, gradient in zip(sums, gradients, strict=True):
                    total += gradient

        device = upstream[0].device.type
        with torch.enable_grad(), torch.autocast(device, enabled=False), Progress("gradient", ctx.progress.show) as bar:
            for place in places(sweep.problem, bar, sweep.window):
                pull_back(place)
        return None, None, None, *totals
