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


def _coefficients(a: Points, b: Points, kind: str) -> tuple[Tensor, Tensor]:
    """φ and -2φ′."""
    r = torch.addmm(b[3], a[0], b[0].T, alpha=-2).add_(a[3][:, None])
    if kind == "rbf":
        return (k := r.mul_(-0.5).exp_()), k
    return (k := r.add_(1).rsqrt_()), k.pow(3)


def witness(x: Tensor, s: Tensor, h: float, kind: str, tile: int = 512) -> Tensor:
    field = torch.zeros_like(x)
    for i, j, a, b in _blocks(x, s, h, kind, tile):
        value, slope = _coefficients(a, b, kind)
        for rows, own, other, k, m in [(i, a, b, value, slope), (j, b, a, value.T, slope.T)][: 1 + (i != j)]:
            if kind == "rbf":
                field[rows].addmm_(k, other[2])
            else:
                field[rows].addmm_(k, other[1]).addmm_(m, other[0], alpha=-1)
            field[rows].addcmul_(m.sum(1, keepdim=True), own[0])
    return field / (len(x) * h)


def gradients(x: Tensor, s: Tensor, h: float, kind: str, tile: int = 512) -> tuple[Tensor, Tensor]:
    """Of the V-statistic, in the points and the scores, from the coefficients of docs/architecture.md."""
    in_x, in_s = torch.zeros_like(x), torch.zeros_like(x)
    for i, j, a, b in _blocks(x, s, h, kind, tile):
        (p, t, z, q, e), (y, v, w, o, f) = a, b
        xx, zz = p @ y.T, z @ w.T
        if kind == "rbf":
            zz.add_(xx).add_((e - q)[:, None]).add_(f - o + 1)
            value = slope = xx.sub_(q[:, None] / 2).sub_(o / 2).exp_()
            radial = zz.mul_(value)  # u + k
        else:
            ss = t @ v.T
            cross = zz.neg_().add_(xx).add_(ss).add_(e[:, None]).add_(f + 2)
            r = xx.mul_(-2).add_(q[:, None]).add_(o)
            inverse = (r + 1).reciprocal_()
            slope = inverse * (value := inverse.sqrt())
            radial = ss.addcmul_(cross.addcmul_(r, inverse, value=-5), inverse, value=3).mul_(slope)  # -R
        sides = [(i, a, b, value, slope, radial), (j, b, a, value.T, slope.T, radial.T)]
        for rows, own, other, k, m, pull in sides[: 1 + (i != j)]:
            mass = m.sum(1, keepdim=True)
            in_x[rows].addmm_(pull, other[0]).addcmul_(pull.sum(1, keepdim=True), own[0], value=-1)
            if kind == "rbf":
                in_s[rows].add_(mixed := k @ other[2]).addcmul_(mass, own[0])
                in_x[rows].sub_(mixed).addcmul_(mass, own[2])
            else:
                in_s[rows].addmm_(k, other[1]).addmm_(m, other[0], alpha=-1).addcmul_(mass, own[0])
                in_x[rows].addmm_(m, other[1], alpha=-1).addcmul_(mass, own[1])
    scale = 2 / (len(x) * h) ** 2
    return in_x * (scale / h), in_s * (scale * h)


def matvec(x: Tensor, s: Tensor, v: Tensor, h: float, kind: str, tile: int = 512) -> Tensor:
    product = torch.zeros_like(v)
    for i, j, a, b in _blocks(x, s, h, kind, tile):
        product[i].addmm_(u := _TILES[kind](a, b), v[j])
        if i != j:
            product[j].addmm_(u.T, v[i])
    return product / h**2


def rbm_score(x: Tensor, weight: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return torch.addmm(b - x, torch.addmm(c, x, weight).tanh_(), weight.T)
