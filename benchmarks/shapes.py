"""Small and wide problems, against a few dense lines of PyTorch: python benchmarks/shapes.py [--device D] [PLOT].

Each figure is the baseline's time over ours. With PLOT, it also sweeps a grid of shapes and draws it.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean

import torch
from timing import KERNELS, best_times, sample
from torch import Tensor

import stein_ext as se

SHAPES = [(64, 2), (256, 32), (128, 784), (256, 3072), (1000, 10), (1000, 50), (1000, 784), (2000, 200), (24, 100_000)]
ROWS, COLUMNS = [16, 33, 100, 257, 600, 1537], [1, 5, 20, 100, 700, 5000, 100_000]
MOST_WORK = 2e10  # n²d, in the grid
WORKS = ["forward", "training step", "witness"]


def squared_distances(products: Tensor) -> Tensor:
    return products.diagonal() + products.diagonal()[:, None] - 2 * products


def dense_loss(x: Tensor, s: Tensor, h: float, kind: str) -> Tensor:
    """The V-statistic, from the fewest n × n products."""
    x, s = x / h, s * h
    products, drift = x @ x.T, (x * s).sum(1) + x.shape[1] / 2
    r = squared_distances(products)
    if kind == "rbf":
        z, own = s - x, drift - products.diagonal()
        return (torch.exp(-0.5 * r) * (z @ z.T + products + own + own[:, None])).mean() / h**2
    mixed, w = x @ s.T, 1 / (1 + r)
    return (w.sqrt() * (s @ s.T + w * (drift + drift[:, None] - mixed - mixed.T - 3 * r * w))).mean() / h**2


def dense_witness(x: Tensor, s: Tensor, h: float, kind: str) -> Tensor:
    r = squared_distances(x @ x.T).div_(h * h)
    if kind == "rbf":
        k = r.mul_(-0.5).exp_()
        return torch.addcmul(k @ (s - x / h**2), k.sum(1, keepdim=True), x, value=h**-2).div_(len(x))
    k = r.add_(1).rsqrt_()
    slope = k.pow(3).div_(h * h)
    return torch.addmm(k @ s, slope, x, alpha=-1).addcmul_(slope.sum(1, keepdim=True), x).div_(len(x))


def step(loss: Callable[[Tensor, Tensor], Tensor], x: Tensor, s: Tensor) -> Tensor:
    leaves = x.detach().requires_grad_(), s.detach().requires_grad_()
    return torch.autograd.grad(loss(*leaves), leaves)[0]


def ratio(ours: Callable[[], Tensor], plain: Callable[[], Tensor], seconds: float) -> float:
    got, expected = ours(), plain()
    assert (got - expected).abs().mean() <= 1e-2 * expected.abs().mean(), "the results differ"
    start = time.perf_counter()
    best_times(ours, plain, repeats=1)
    fast, slow = best_times(ours, plain, repeats=max(3, int(seconds / (time.perf_counter() - start))))
    return slow / fast


def ratios(n: int, d: int, kind: str, device: str, seconds: float, wild_rows: int = 0) -> list[float]:
    x, s, h = sample(n, d, device=device)
    x[:wild_rows] *= 10
    kernel = KERNELS[kind](h)
    ours, plain = partial(se.ksd_squared, kernel=kernel, statistic="v"), partial(dense_loss, h=h, kind=kind)
    return [
        ratio(partial(ours, x, s), partial(plain, x, s), seconds),
        ratio(partial(step, ours, x, s), partial(step, plain, x, s), seconds),
        ratio(partial(se.witness, x, s, kernel), partial(dense_witness, x, s, h, kind), seconds),
    ]


def draw_grid(path: str, device: str) -> None:
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    grid = torch.full((len(ROWS), len(COLUMNS), len(WORKS)), torch.nan)
    for i, n in enumerate(ROWS):
        for j, d in enumerate(COLUMNS):
            if n * n * d <= MOST_WORK:
                grid[i, j] = torch.tensor([ratios(n, d, kind, device, 0.1) for kind in ("rbf", "imq")]).amin(0)
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    for panel, work, values in zip(figure.subplots(1, 3, sharey=True), WORKS, grid.unbind(2), strict=True):
        panel.imshow(values, "RdBu", norm=LogNorm(1 / 10, 10), origin="lower", aspect="auto")
        for i, j in values.isfinite().nonzero().tolist():
            panel.text(
                j, i, f"{values[i, j]:.1f}", ha="center", va="center", color="white" if values[i, j] > 4 else "black"
            )
        panel.set(title=work, xlabel="d", xticks=range(len(COLUMNS)), xticklabels=COLUMNS)
        panel.set(yticks=range(len(ROWS)), yticklabels=ROWS)
    figure.axes[0].set_ylabel("n")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("plot", nargs="?")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    device, seconds = arguments.device, 0.5 if arguments.device == "cpu" else 0.1
    print(f"{'':30}", *(f"{work:>14}" for work in WORKS))
    table = []
    for n, d in SHAPES:
        for kind in "rbf", "imq":
            table.append(ratios(n, d, kind, device, seconds))
            print(f"{f'{kind} n={n} d={d}':30}", *(f"{value:14.2f}" for value in table[-1]), flush=True)
    print(f"{'geometric mean':30}", *(f"{geometric_mean(column):14.2f}" for column in zip(*table, strict=True)))
    print(
        f"{'imq n=128 d=784, one wild row':30}",
        *(f"{value:14.2f}" for value in ratios(128, 784, "imq", device, seconds, 1)),
    )
    for d in 200, 1000, 4000, 20_000:
        x, s, h = sample(1000, d, device=device)
        median, ksd = best_times(partial(se.median_bandwidth, x), partial(se.ksd, x, s, se.IMQ(h)), repeats=10)
        print(f"The median at n=1000 d={d} takes {median / ksd:.2f} of the KSD's time")
    if arguments.plot:
        draw_grid(arguments.plot, device)
