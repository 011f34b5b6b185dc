"""Small and wide problems, against a few dense lines of PyTorch: python benchmarks/shapes.py [--device D] [GROUP ...].

Each figure is the baseline's time over ours. The group `grid` sweeps more shapes, and draws them if given --plot.
"""

import argparse
import itertools
import math
import time
from collections.abc import Callable, Iterable
from functools import partial
from statistics import geometric_mean

import dense_torch
import torch
from timing import KERNELS, best_times, sample
from torch import Tensor

import stein_ext as se

SHAPES = [(64, 2), (256, 32), (128, 784), (256, 3072), (1000, 10), (1000, 50), (1000, 784), (2000, 200), (24, 100_000)]
ROWS, COLUMNS = [16, 33, 100, 257, 600, 1537], [1, 5, 20, 100, 700, 5000, 100_000]
MOST_WORK = 2e10  # n²d, in the grid
MOST_DENSE_COLUMNS = 3072
KINDS, FORMS = ("rbf", "imq"), ("no", "a diagonal", "a dense")
WORKS = ["forward", "training step", "witness"]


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


def preconditioner_of(form: str, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """A preconditioner, and its inverse, which the baseline gets for nothing."""
    if form == "no":
        return None, None
    diagonal = torch.linspace(0.5, 2, x.shape[1], device=x.device)
    if form == "a diagonal":
        return diagonal, 1 / diagonal
    return (matrix := diagonal.diag() + 1 / len(diagonal)), matrix.inverse()


def ratios(
    n: int, d: int, kind: str, device: str, seconds: float, form: str = "no", wild_rows: int = 0, share: float = 1
) -> list[float]:
    x, s, h = sample(n, d, device=device)
    x[:wild_rows] *= 10
    h *= share
    preconditioner, precision = preconditioner_of(form, x)
    kernel, given = KERNELS[kind](h, preconditioner=preconditioner), {"h": h, "kind": kind, "precision": precision}
    ours, plain = partial(se.ksd_squared, kernel=kernel, statistic="v"), partial(dense_torch.loss, **given)
    return [
        ratio(partial(ours, x, s), partial(plain, x, s), seconds),
        ratio(partial(step, ours, x, s), partial(step, plain, x, s), seconds),
        ratio(partial(se.witness, x, s, kernel), partial(dense_torch.witness, x, s, **given), seconds),
    ]


def show(name: str, values: Iterable[float]) -> None:
    print(f"{name:36}", *(f"{value:14.2f}" for value in values), flush=True)


def everyday(device: str, forms: tuple[str, ...] = FORMS[:1]) -> None:
    seconds = 0.4 if device == "cpu" else 0.1
    for form in forms:
        print(f"{f'With {form} preconditioner':36}", *(f"{work:>14}" for work in WORKS))
        table = []
        for (n, d), kind in itertools.product(SHAPES, KINDS):
            if form != "a dense" or d <= MOST_DENSE_COLUMNS:
                table.append(ratios(n, d, kind, device, seconds, form))
                show(f"{kind} n={n} d={d}", table[-1])
        show("geometric mean", map(geometric_mean, zip(*table, strict=True)))
    if "no" in forms:
        show("imq n=128 d=784, one wild row", ratios(128, 784, "imq", device, seconds, wild_rows=1))


def narrow(device: str) -> None:
    """RBF at SVGD's usual bandwidth, where most pairs are out of each other's reach."""
    print(f"{'At the median over √(2 log n)':36}", *(f"{work:>14}" for work in WORKS))
    for d, n in itertools.product((1, 2, 10, 100), (100, 400, 1500)):
        show(f"rbf n={n} d={d}", ratios(n, d, "rbf", device, 0.2, share=(2 * math.log(n)) ** -0.5))


def median(device: str) -> None:
    for d in 200, 1000, 4000, 20_000:
        x, s, h = sample(1000, d, device=device)
        bandwidth, ksd = best_times(partial(se.median_bandwidth, x), partial(se.ksd, x, s, se.IMQ(h)), repeats=10)
        print(f"The median at n=1000 d={d} takes {bandwidth / ksd:.2f} of the KSD's time")


def few_rows(device: str) -> None:
    """Against the faster of two baselines, with the slower of the two kernels."""
    print(f"{'':36}", *(f"{name:>14}" for name in ("gram, rows", "gram, columns", "matvec, rows", "matvec, columns")))
    for (n, d), few in itertools.product([(1000, 10), (100_000, 2), (100_000, 50), (5000, 784)], (1, 4, 16)):
        (x, s, h), table = sample(n, d, device=device), []
        some = (x[:few] + 0.1, s[:few])
        for kind, way in itertools.product(KINDS, (dense_torch.gram_by_differences, dense_torch.gram_by_products)):
            if way is dense_torch.gram_by_differences and few * n * d > 2e7:
                continue
            grams, products = [], []
            for rows, (y, t) in (some, (x, s)), ((x, s), some):
                v, plain = torch.rand_like(y[:, 0]), partial(way, *rows, y, t, h, kind)
                given = {"kernel": KERNELS[kind](h), "y": y, "score_y": t}
                grams.append(ratio(partial(se.stein_gram, *rows, **given), plain, 0.05))
                products.append(ratio(partial(se.stein_matvec, *rows, v, **given), lambda f=plain, v=v: f() @ v, 0.05))
            table.append(grams + products)
        show(f"{few} against n={n} d={d}", map(min, zip(*table, strict=True)))


def grid(device: str, path: str | None = None) -> None:
    """With the slower of the two kernels."""
    figures = torch.full((2, len(WORKS), len(ROWS), len(COLUMNS)), torch.nan)
    for (f, form), (i, n), (j, d) in itertools.product(*map(enumerate, (FORMS[:2], ROWS, COLUMNS))):
        if n * n * d <= MOST_WORK:
            figures[f, :, i, j] = torch.tensor([ratios(n, d, kind, device, 0.05, form) for kind in KINDS]).amin(0)
    for form, tables in zip(FORMS, figures, strict=False):
        print(f"With {form} preconditioner: {', '.join(WORKS)}, at d = {COLUMNS}")
        for n, lines in zip(ROWS, tables.unbind(1), strict=True):
            print(f"{n:5}", " |".join("".join(f"{value:6.2f}" for value in line) for line in lines))
    if path:
        draw(figures, path)


def draw(figures: Tensor, path: str) -> None:
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 6.4), layout="constrained")
    panels, titles = figure.subplots(2, 3, sharey=True), itertools.product(FORMS, WORKS)
    for panel, (form, work), values in zip(panels.flat, titles, figures.flatten(0, 1), strict=False):
        panel.imshow(values, "RdBu", norm=LogNorm(1 / 10, 10), origin="lower", aspect="auto")
        for i, j in values.isfinite().nonzero().tolist():
            colour = "white" if values[i, j] > 4 else "black"
            panel.text(j, i, f"{values[i, j]:.1f}", ha="center", va="center", color=colour)
        panel.set(title=f"{work}, {form} preconditioner", xlabel="d", xticks=range(len(COLUMNS)), xticklabels=COLUMNS)
        panel.set(yticks=range(len(ROWS)), yticklabels=ROWS)
    for panel in panels[:, 0]:
        panel.set_ylabel("n")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("groups", nargs="*", default=["everyday", "preconditioned", "narrow", "median", "rows"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--plot")
    arguments = parser.parse_args()
    groups = {
        "everyday": everyday,
        "preconditioned": partial(everyday, forms=FORMS[1:]),
        "narrow": narrow,
        "median": median,
        "rows": few_rows,
        "grid": partial(grid, path=arguments.plot),
    }
    for group in arguments.groups:
        groups[group](arguments.device)
