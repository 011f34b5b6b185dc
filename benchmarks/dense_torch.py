"""The baseline for small problems: a few dense lines of PyTorch, with the fewest n × n products."""

import torch
from torch import Tensor


def squared_distances(products: Tensor) -> Tensor:
    return products.diagonal() + products.diagonal()[:, None] - 2 * products


def images(x: Tensor, precision: Tensor | None) -> Tensor:
    return x if precision is None else x * precision if precision.ndim == 1 else x @ precision


def stein_values(r: Tensor, scores: Tensor, cross: Tensor, metric: Tensor, kind: str) -> Tensor:
    if kind == "rbf":
        return torch.exp(-0.5 * r) * (scores + cross - metric)
    w = 1 / (1 + r)
    return w.sqrt() * (scores + w * (cross - 3 * metric * w))


def loss(x: Tensor, s: Tensor, h: float, kind: str, precision: Tensor | None) -> Tensor:
    """The V-statistic."""
    x, s = x / h, s * h
    p = images(x, precision)
    trace = x.shape[1] if precision is None else precision.sum() if precision.ndim == 1 else precision.trace()
    products, drift = x @ p.T, (p * s).sum(1) + trace / 2
    r = squared_distances(products)
    if kind == "rbf":
        image_products = products if precision is None else p @ p.T
        z, own = s - p, drift - image_products.diagonal()
        return (torch.exp(-0.5 * r) * (z @ z.T + image_products + own + own[:, None])).mean() / h**2
    mixed, metric = p @ s.T, r if precision is None else squared_distances(p @ p.T)
    return stein_values(r, s @ s.T, drift + drift[:, None] - mixed - mixed.T, metric, kind).mean() / h**2


def witness(x: Tensor, s: Tensor, h: float, kind: str, precision: Tensor | None) -> Tensor:
    p = images(x, precision)
    r = squared_distances(x @ p.T).div_(h * h)
    if kind == "rbf":
        k = r.mul_(-0.5).exp_()
        return torch.addcmul(k @ (s - p / h**2), k.sum(1, keepdim=True), p, value=h**-2).div_(len(x))
    k = r.add_(1).rsqrt_()
    slope = k.pow(3).div_(h * h)
    return torch.addmm(k @ s, slope, p, alpha=-1).addcmul_(slope.sum(1, keepdim=True), p).div_(len(x))


def gram_by_differences(x: Tensor, s: Tensor, y: Tensor, t: Tensor, h: float, kind: str) -> Tensor:
    m = x[:, None] - y
    r, cross = (m * m).sum(2) / h**2, (((s[:, None] - t) * m).sum(2) + x.shape[1]) / h**2
    return stein_values(r, s @ t.T, cross, r / h**2, kind)


def gram_by_products(x: Tensor, s: Tensor, y: Tensor, t: Tensor, h: float, kind: str) -> Tensor:
    r = torch.addmm((x * x).sum(1, keepdim=True) + (y * y).sum(1), x, y.T, alpha=-2) / h**2
    cross = (
        ((x * s).sum(1, keepdim=True) + x.shape[1] + (y * t).sum(1)).addmm_(x, t.T, alpha=-1).addmm_(s, y.T, alpha=-1)
    )
    return stein_values(r, s @ t.T, cross / h**2, r / h**2, kind)
