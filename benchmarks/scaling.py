"""Level and power on badly scaled samples, at α = 0.05: python benchmarks/scaling.py [GROUP ...]."""

import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import stein_ext as se

Sample = tuple[Tensor, Tensor]


def in_units(z: Tensor, score: Tensor, correlation: float = 0.0) -> Sample:
    """Neighbouring coordinates get this correlation, and then units from 1e-3 to 1e3."""
    lags = torch.arange(z.shape[-1], dtype=z.dtype)
    root = (
        torch.linalg.cholesky(correlation ** (lags[:, None] - lags).abs()) * torch.logspace(-3, 3, len(lags))[:, None]
    )
    return z @ root.T, torch.linalg.solve_triangular(root, score, upper=False, left=False)


def normal(n: int, d: int, correlation: float = 0.0, shift: float = 0.0) -> Sample:
    z = torch.randn(n, d)
    z[:, -1] += shift
    return in_units(z, -z, correlation)


def student(n: int, d: int, correlation: float = 0.0) -> Sample:
    z = torch.distributions.StudentT(3.0).sample((n, d))
    return in_units(z, -4 * z / (3 + z * z), correlation)


def log_gamma(n: int, d: int) -> Sample:
    z = torch.distributions.Gamma(0.7, 1.0).sample((n, d)).log()
    return in_units(z, 0.7 - z.exp(), 0.9)


def with_a_constant(n: int, d: int) -> Sample:
    x, score = normal(n, d, 0.9)
    return torch.nn.functional.pad(x, (1, 0), value=3.0), torch.nn.functional.pad(score, (1, 0))


def chains(n: int, d: int) -> Sample:
    z = torch.randn(4, n, d)
    for step in range(1, n):
        z[:, step] = 0.8 * z[:, step - 1] + 0.6 * z[:, step]
    return in_units(z, -z, 0.9)


def rate(draw: Callable[[], Sample], trials: int, kernel: se.Kernel | None = None) -> float:
    def rejects(x: Tensor, score: Tensor) -> bool:
        return se.ksd_test(x, score, kernel, bootstrap="markov" if x.ndim == 3 else "rademacher").reject

    return sum(rejects(*draw()) for _ in range(trials)) / trials


def level() -> Iterator[str]:
    cases = {
        "normal, n=500 d=5": partial(normal, 500, 5),
        "normal, n=500 d=5, correlation 0.999": partial(normal, 500, 5, 0.999),
        "normal, n=30 d=3, correlation 0.9": partial(normal, 30, 3, 0.9),
        "normal, n=500 d=50, correlation 0.9": partial(normal, 500, 50, 0.9),
        "normal, n=200 d=60, correlation 0.9": partial(normal, 200, 60, 0.9),
        "normal, n=100 d=90": partial(normal, 100, 90),
        "normal, n=100 d=90, correlation 0.9": partial(normal, 100, 90, 0.9),
        "normal, n=50 d=200": partial(normal, 50, 200),
        "a constant column, n=500 d=5": partial(with_a_constant, 500, 4),
        "t3, n=500 d=5, correlation 0.9": partial(student, 500, 5, 0.9),
        "t3, n=100 d=90": partial(student, 100, 90),
        "log-gamma, n=500 d=5": partial(log_gamma, 500, 5),
        "AR(0.8) chains, 4 x 250, d=5": partial(chains, 250, 5),
    }
    for name, draw in cases.items():
        yield f"level, {name:40} {rate(draw, 1000):.3f}"


def power() -> Iterator[str]:
    for n, d, correlation, shift in (500, 5, 0.0, 0.2), (500, 5, 0.999, 0.2), (500, 50, 0.9, 0.35), (100, 90, 0.0, 0.8):
        draw = partial(normal, n, d, correlation, shift)
        plain, default = rate(draw, 200, se.IMQ()), rate(draw, 200)
        yield f"shift {shift}, n={n} d={d}, correlation {correlation}: IMQ {plain:.2f}, default {default:.2f}"


def threshold(n: int = 500) -> Iterator[str]:
    """Half of the coordinates are `ratio` times as wide as the others. The fault is a shift in one of either kind."""

    def draw(d: int, ratio: float, column: int) -> Sample:
        z, widths = torch.randn(n, d), torch.tensor([1.0, ratio]).repeat_interleave(d // 2)
        z[:, column] += 0.13 * d**0.25
        return z * widths, -z / widths

    for d in 2, 10:
        for ratio in 1, 1.5, 2, 2.5, 3, 5, 10:
            wide, narrow = (
                [rate(partial(draw, d, ratio, column), 300, k) for k in (se.IMQ(), se.Whitened())] for column in (-1, 0)
            )
            share = (
                sum(isinstance(se.linear_ksd_test(*draw(d, ratio, 0)).kernel, se.Whitened) for _ in range(300)) / 300
            )
            yield (
                f"d={d:2} ratio {ratio:3}: IMQ and whitened, wide {wide[0]:.2f} {wide[1]:.2f}, "
                f"narrow {narrow[0]:.2f} {narrow[1]:.2f}; the default whitens {share:.2f}"
            )


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore", se.ScalingWarning)
    groups = {group.__name__: group for group in (level, power, threshold)}
    for name in sys.argv[1:] or groups:
        for line in groups[name]():
            print(line, flush=True)
