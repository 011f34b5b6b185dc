"""What the kernels that run on torch operations share: an `Engine`'s sums, from tiles of u."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stein_ext._pairs.engine import Points, mass, root
from stein_ext._pairs.tiled import Side, Sweep, Tile, part_of
from stein_ext._util.memory import check_fits
from stein_ext._util.packing import WORD_ROWS, unpack, unpack_block
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import slices
from stein_ext._util.windows import TRIANGLE, Window, tiles_in, within_lags
from stein_ext.kernels.base import Reference

_FORM_DRAWS = 1024  # held at once


class TorchEngine(ABC):
    """For one problem. A subclass says what each point brings to a tile, and how a tile is made."""

    _hidden: Sequence[Tensor] = ()
    _shared: Side = ()
    _gain = 1.0  # from a tile to u

    def __init__(self, rows: Points, reference: Reference, progress: bool | None) -> None:
        self._x, self._score = (values.double() for values in rows)
        self._dtype, self._backend, self._progress = reference.precision(), reference.backend, progress
        self._side = 512 if self._x.is_cpu else 2048
        # Once glibc has freed a block this large, it keeps smaller temporaries and saves their page faults.
        torch.empty(2**24, dtype=torch.uint8, device="cpu")

    @abstractmethod
    def _features(self, x: Tensor, score: Tensor, as_rows: bool) -> Side:
        """For (n, d) float64 points and scores."""

    @abstractmethod
    def _tile(self, tile: Tile, rows: Side, columns: Side, shared: Side) -> Tensor: ...

    @abstractmethod
    def _terms(self, x: Tensor, s: Tensor, y: Tensor, t: Tensor) -> Tensor:
        """The base kernel and u's four summands, stacked, for points that broadcast."""

    @abstractmethod
    def _diagonal(self) -> Tensor:
        """(batch, n)."""

    def _tiles(self, rows: Side, columns: Side, window: Window | None) -> Iterator[Tile]:
        for i, blocks in tiles_in(len(rows[0]), len(columns[0]), self._side, window):
            yield from (Tile(i, j) for j in blocks)

    def _times(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b.to(a.dtype)

    def row_sums(self, weights: Tensor | None, window: Window) -> tuple[Tensor, Tensor]:
        def compute(tile: Tile, rows: Side, columns: Side, shared: Side) -> Tensor:
            u = within_lags(self._tile(tile, rows, columns, shared), tile.rows, tile.columns, window)
            return u.sum(1) if weights is None else self._weighted(u, columns[-1])[:, 0]

        rows, columns = self._sides(None)
        columns = columns if weights is None else (*columns, weights[0, :, None])
        return self._sweep(compute, rows, columns, (len(rows[0]),), window)[None] * self._gain, self._diagonal()

    def forms(self, multipliers: Tensor, factor: Tensor | None, window: Window) -> Tensor:
        n, forms = self._x.shape[1], []
        for draws in slices(multipliers.shape[1], _FORM_DRAWS):

            def draws_of(points: slice, draws: slice = draws) -> Tensor:
                block = unpack_block(multipliers, points, draws)
                return block if factor is None else block.mul_(factor[0, points, None])

            sums = self._x.new_zeros(draws.stop - draws.start)
            for rows, products in self._lower_products(draws_of, window):
                sums += (products * draws_of(rows)).sum(0)
            forms.append(2 * self._gain * sums)
        # A matrix product may round equal draws differently, but one that equals the first must tie with it.
        differs = multipliers[:-1].ne(multipliers[:-1, :1]).transpose(0, 1).flatten(1).any(1)
        last = unpack(multipliers[-1:], (n - 1) % WORD_ROWS + 1, torch.int8)
        values = torch.cat(forms)
        return torch.where(differs | last.ne(last[:, :1]).any(0), values, values[0])[None]

    def gram(self, columns: Points | None) -> Tensor:
        rows, others = self._sides(columns)
        n, m = len(rows[0]), len(others[0])
        self._check_dense("stein_gram", n, m, 1)
        return self._sweep(lambda *tile: self._tile(*tile).double() * self._gain, rows, others, (n, m), dense=True)[
            None
        ]

    def terms(self, columns: Points | None) -> Tensor:
        x, s, (y, t) = self._x[0], self._score[0], self._others(columns)
        self._check_dense("stein_terms", len(x), len(y), 5)
        parts = slices(len(x), max(1, self._side**2 // y.numel()))
        return torch.cat([self._terms(x[i, None], s[i, None], y, t).to(self._dtype) for i in parts], 1)[None]

    def matvec(self, v: Tensor, columns: Points | None) -> Tensor:
        def compute(tile: Tile, rows: Side, others: Side, shared: Side) -> Tensor:
            return self._weighted(self._tile(tile, rows, others, shared), others[-1])

        rows, others = self._sides(columns)
        return self._sweep(compute, rows, (*others, v[0].double()), (len(rows[0]), v.shape[2]))[None] * self._gain

    def paired(self, columns: Points) -> Tensor:
        x, s = self._x[0], self._score[0]
        y, t = (values.expand_as(x) for values in self._others(columns))
        parts = slices(len(x), max(1, self._side**2 // x.shape[1]))
        return torch.cat([self._terms(x[i], s[i], y[i], t[i])[1:].sum(0) for i in parts])[None]

    def _discrepancy(self, weights: Tensor | None, statistic: str) -> Tensor:
        """From `row_sums`."""
        if weights is not None:
            weights = weights / weights.detach().amax(1, keepdim=True)
        lower, diagonal = self.row_sums(weights, TRIANGLE)
        w = torch.ones_like(lower) if weights is None else weights
        sums = w * (2 * lower if statistic == "u" else 2 * lower + w * diagonal)
        value = sums.cumsum(1)[:, -1] / mass(w, statistic)
        return value if statistic == "u" else root(value) if statistic == "root" else value.clamp(min=0)

    def _lower_products(self, values: Callable[[slice], Tensor], window: Window) -> Iterator[tuple[slice, Tensor]]:
        """Terms that add up to each block of rows' Σⱼ uᵢⱼ values[j] within the window, short of the gain."""
        rows, columns = self._sides(None)
        with torch.autocast(self._x.device.type, enabled=False), self._bar(rows, columns, window) as bar:
            for block, tiles in itertools.groupby(self._tiles(rows, columns, window), lambda tile: tile.rows):
                products: Any = 0
                for tile in tiles:
                    products = products + self._lower_product(tile, rows, columns, values(tile.columns), window)
                    bar.advance(tile.size)
                yield block, products

    def _lower_product(self, tile: Tile, rows: Side, columns: Side, values: Tensor, window: Window) -> Tensor:
        u = self._tile(tile, part_of(rows, tile.rows), part_of(columns, tile.columns), self._shared)
        return self._weighted(within_lags(u, tile.rows, tile.columns, window), values)

    def _weighted(self, u: Tensor, values: Tensor) -> Tensor:
        """u @ values, in float64. The scale keeps them within the range of a float32 tile."""
        if u.dtype == values.dtype:
            return self._times(u, values)
        scale = values.abs().amax(0).clamp(min=1e-300)
        return self._times(u, values / scale) * scale

    def _others(self, columns: Points | None) -> tuple[Tensor, Tensor]:
        y, t = (self._x, self._score) if columns is None else columns
        return y[0].double(), t[0].double()

    def _sides(self, columns: Points | None) -> tuple[Side, Side]:
        return self._features(self._x[0], self._score[0], True), self._features(*self._others(columns), False)

    def _bar(self, rows: Side, columns: Side, window: Window | None) -> Progress:
        total = sum(tile.size for tile in self._tiles(rows, columns, window)) if self._progress is not False else 0
        return Progress("Stein kernel", self._progress, total)

    def _sweep(
        self,
        compute: Any,
        rows: Side,
        columns: Side,
        shape: tuple[int, ...],
        window: Window | None = None,
        dense: bool = False,
    ) -> Tensor:
        sweep = Sweep(
            compute,
            partial(self._tiles, rows, columns, window),
            lambda tile: (tile.rows, tile.columns) if dense else (tile.rows,),
            shape,
            self._dtype if dense else torch.float64,
            partial(self._bar, rows, columns, window),
        )
        return sweep.run(rows, columns, self._shared, self._hidden)

    def _check_dense(self, name: str, n: int, m: int, layers: int) -> None:
        advice = "; stein_matvec and ksd never form the matrix"
        check_fits(layers * n * m * self._dtype.itemsize, self._x.device, f"{name} of {n} × {m}", advice)
