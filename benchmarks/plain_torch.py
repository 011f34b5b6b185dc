"""The baseline: what an expert gets from PyTorch alone.

Tiled, one triangle only, the fewest matrix products, in-place arithmetic. It is not held to the
accuracy promise: it has no safe path.
"""

from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

Points = tuple[Tensor, ...]


def _rbf_tile(a: Points, b: Points) -> Tensor:
    (x, _, z, q, e), (y, _, w, p, f) = a, b
    xx, zz = x @ y.T, z @ w.T
    zz.add_(xx).add_((e - q)[:, None]).add_(f - p)
    return zz.mul_(xx.sub_(q[:, None] / 2).sub_(p / 2).exp_())


def _imq_tile(a: Points, b: Points) -> Tensor:
    (x, s, z, q, e), (y, t, w, p, f) = a, b
    xx, zz, ss = x @ y.T, z @ w.T, s @ t.T
    cross = zz.neg_().add_(xx).add_(ss).add_(e[:, None]).add_(f)
    r = xx.mul_(-2).add_(q[:, None]).add_(p).clamp_(min=0)
    inverse = (r + 1).reciprocal_()
    cross.addcmul_(r, inverse, value=-3)
    return ss.addcmul_(cross, inverse).mul_(inverse.sqrt_())


_TILES = {"rbf": _rbf_tile, "imq": _imq_tile}


def _blocks(x: Tensor, s: Tensor, h: float, kind: str, tile: int) -> Iterator[tuple[slice, slice, Points, Points]]:
    x, s = (x - x.mean(0)) / h, s * h
    points = x, s, s - x if kind == "rbf" else s + x, (x * x).sum(1), (x * s).sum(1) + x.shape[1] / 2
    parts = [(rows := slice(i, i + tile), tuple(v[rows] for v in points)) for i in range(0, len(x), tile)]
    for index, (i, a) in enumerate(parts):
        for j, b in parts[index:]:
            yield i, j, a, b


@cache
def _tile_sum(kind: str, compiled: bool) -> Callable[[Points, Points], Tensor]:
    def tile_sum(a: Points, b: Points) -> Tensor:
        return _TILES[kind](a, b).sum()

    return torch.compile(tile_sum, dynamic=False) if compiled else tile_sum


def ksd_squared(x: Tensor, s: Tensor, h: float, kind: str, tile: int = 512, compiled: bool = False) -> float:
    """The V-statistic, for kind 'rbf' or 'imq' (c = 1, beta = -1/2)."""
    sums: dict[bool, list[Tensor]] = {True: [], False: [x.new_zeros(())]}
    for i, j, a, b in _blocks(x, s, h, kind, tile):
        sums[i == j].append(_tile_sum(kind, compiled)(a, b))
    total = torch.stack(sums[True]).double().sum() + 2 * torch.stack(sums[False]).double().sum()
    return total.item() / (len(x) * h) ** 2


def bootstrap(x: Tensor, s: Tensor, h: float, kind: str, draws: int, tile: int = 512) -> Tensor:
    """Rademacher draws of the V-statistic."""
    w = torch.randint(2, (len(x), draws), dtype=x.dtype, device=x.device).mul_(2).sub_(1)
    uw = torch.zeros_like(w)
    for i, j, a, b in _blocks(x, s, h, kind, tile):
        uw[i].addmm_(_TILES[kind](a, b), w[j], alpha=1 if i == j else 2)
    return uw.mul_(w).sum(0) / (len(x) * h) ** 2


def rbm_score(x: Tensor, weight: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return torch.addmm(b - x, torch.addmm(c, x, weight).tanh_(), weight.T)
