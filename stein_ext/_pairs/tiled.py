"""Sums over tiles of torch operations, in memory linear in the points, forwards and backwards."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stein_ext._util.progress import Progress

Index = tuple[slice, ...]
Side = tuple[Tensor, ...]  # values for each point, along the first dimension


class Tile(NamedTuple):
    rows: slice
    columns: slice
    method: Any = None  # how the engine computes it

    @property
    def size(self) -> int:
        return (self.rows.stop - self.rows.start) * (self.columns.stop - self.columns.start)


class Sweep(NamedTuple):
    """Adds compute(tile, its rows' values, its columns' values, the shared ones) into an array at place(tile)."""

    compute: Callable[[Tile, Side, Side, Side], Tensor]
    tiles: Callable[[], Iterable[Tile]]
    place: Callable[[Tile], Index]
    shape: tuple[int, ...]
    dtype: torch.dtype
    progress: Callable[[], Progress]

    def run(self, rows: Side, columns: Side, shared: Side, hidden: Sequence[Tensor]) -> Tensor:
        """`hidden` are the leaves of autograd that `compute` uses without being given them."""
        tensors = (*rows, *columns, *shared, *hidden)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return _Recomputed.apply(self, (len(rows), len(columns), len(shared)), *tensors)
        return self.add_up(rows, columns, shared)

    def add_up(self, rows: Side, columns: Side, shared: Side) -> Tensor:
        out = rows[0].new_zeros(self.shape, dtype=self.dtype)
        with torch.no_grad(), torch.autocast(out.device.type, enabled=False), self.progress() as bar:
            for tile in self.tiles():
                out[self.place(tile)] += self.compute(
                    tile, part_of(rows, tile.rows), part_of(columns, tile.columns), shared
                )
                bar.advance(tile.size)
        return out


def part_of(side: Side, points: slice) -> Side:
    return tuple(values[points] for values in side)


def _split(tensors: Sequence[Any], counts: tuple[int, int, int]) -> list[tuple[Any, ...]]:
    """Into the rows', the columns', the shared and the hidden."""
    return [tuple(tensors[start:stop]) for start, stop in itertools.pairwise([0, *itertools.accumulate(counts), None])]


class _Recomputed(torch.autograd.Function):
    """The backward pass makes each tile again, so that no graph outlives its tile."""

    @staticmethod
    def forward(sweep: Sweep, counts: tuple[int, int, int], *tensors: Tensor) -> Tensor:
        return sweep.add_up(*_split(tensors, counts)[:3])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.sweep, ctx.counts, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "this kernel's tiles give first derivatives by backward() or torch.autograd.grad: "
                "they are not differentiable twice, nor under torch.func"
            )
        sweep, saved, wanted = ctx.sweep, ctx.saved_tensors, ctx.needs_input_grad[2:]
        totals = [torch.zeros_like(tensor) if on else None for tensor, on in zip(saved, wanted, strict=True)]
        with torch.enable_grad(), torch.autocast(upstream[0].device.type, enabled=False), sweep.progress() as bar:
            for tile in sweep.tiles():
                places = [
                    place
                    for place, count in zip((tile.rows, tile.columns, ...), ctx.counts, strict=True)
                    for _ in range(count)
                ]
                leaves = [
                    tensor[place].detach().requires_grad_(on)
                    for tensor, place, on in zip(saved, places, wanted, strict=False)
                ]
                value = sweep.compute(tile, *_split(leaves, ctx.counts)[:3])
                inputs = [*zip(leaves, places, strict=True), *((tensor, ...) for tensor in saved[len(leaves) :])]
                needed = [(*each, total) for each, total in zip(inputs, totals, strict=True) if total is not None]
                # The graph from a hidden leaf to a tensor that `compute` holds serves every tile.
                gradients = torch.autograd.grad(
                    value,
                    [leaf for leaf, _, _ in needed],
                    upstream[0][sweep.place(tile)],
                    retain_graph=True,
                    allow_unused=True,
                )
                for (_, place, total), gradient in zip(needed, gradients, strict=True):
                    if gradient is not None:
                        total[place] += gradient
                bar.advance(tile.size)
        return None, None, *totals
