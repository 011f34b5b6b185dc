"""The gain and the honesty of `expectation`: python benchmarks/control_variates.py [GROUP ...]."""

import resource
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from dependence import autoregressive
from torch import Tensor

import stein_ext as se

POSTERIORS = Path(__file__).parents[1] / "tests" / "data" / "posteriors"


def south(x: Tensor) -> Tensor:
    """The integrand of South et al. (2022), whose mean under N(0, I) is 1."""
    a, b, c = x[..., 0], x[..., 1], x[..., 2]
    return 1 + b + 0.1 * a * b * c + a.sin() * (-(b * c).square()).exp()


def gain(trials: int = 400) -> Iterator[str]:
    samples = torch.randn(trials, 250, 4, dtype=torch.float64)
    plain = (south(samples).mean(1) - 1).square().mean()
    for options in {}, {"method": "polynomial"}, *({"method": "kernel", "order": order} for order in (0, 1, 2)):
        means = torch.stack([se.expectation(south, x, -x, **options).mean for x in samples])
        yield f"{options}: the plain mean's squared error is {plain / (means - 1).square().mean():.0f} times ours"


def metropolis(n: int, d: int, chains: int) -> Tensor:
    x = torch.randn(n, chains, d)
    for t in range(1, n):
        proposal = x[t - 1] + 2.4 / d**0.5 * x[t]
        accepts = torch.rand(chains).log() < (x[t - 1].square() - proposal.square()).sum(1) / 2
        x[t] = proposal.where(accepts[:, None], x[t - 1])
    return x.transpose(0, 1)


def coverage(trials: int = 1000) -> Iterator[str]:
    """The chains are normal, but for one that is mapped to be skewed. All are then given mixed units."""
    units, truth = torch.tensor([1e-3, 1.0, 1e3]).double(), torch.tensor([1.0, np.exp(0.125), 0.158655])
    chains: dict[str, Callable[[], Tensor]] = {
        "independent, n = 200": lambda: torch.randn(trials, 200, 3),
        "AR(0.9), n = 500": lambda: autoregressive(500, 3, 0.9, (trials,)),
        "AR(0.7), 4 chains of 100": lambda: autoregressive(100, 3, 0.7, (trials, 4)),
        "Metropolis, n = 1,000": lambda: metropolis(1000, 3, trials),
        "skewed AR(0.8), n = 2,500": lambda: autoregressive(2500, 3, 0.8, (trials,)),
    }
    for name, draw in chains.items():
        z = draw().double()
        x, scores = z, -z
        if "skewed" in name:
            x, scores = z + 0.3 * z.exp(), (-z - 0.3 * z.exp() / (1 + 0.3 * z.exp())) / (1 + 0.3 * z.exp())
        values = torch.stack([south(z), (z[..., 0] / 2).exp(), (z[..., 1] > 1).double()], -1)
        for method in "auto", "polynomial":
            results = [
                se.expectation(*each, method=method) for each in zip(values, x * units, scores / units, strict=True)
            ]
            errors, sizes, plain = (
                torch.stack([getattr(r, k) for r in results]) for k in ("mean", "standard_error", "plain_mean")
            )
            covered = ((errors - truth).abs() <= 1.96 * sizes).double().mean(0)
            gains = (plain - truth).square().mean(0) / (errors - truth).square().mean(0)
            yield f"{name:28}{method:12} covers {covered.numpy().round(3)}, gains {[round(g) for g in gains.tolist()]}"


def posteriors() -> Iterator[str]:
    """Short stretches of each run, against its whole mean: the squared error of each coordinate's first two moments."""
    for path in sorted(POSTERIORS.glob("*.npz")):
        x, scores = (torch.from_numpy(np.load(path)[name]).double() for name in ("x", "score"))
        z = (x - x.mean((0, 1))) / x.std((0, 1))
        values, d = torch.cat([z, z.square()], 2), x.shape[2]
        if "nuts" not in path.name:  # the others' own means are wrong
            continue
        for n in max(5, d + 2), 3 * d, 200:
            stretches = [
                each[:, : each.shape[1] // n * n].reshape(-1, n, each.shape[2])[:200] for each in (values, x, scores)
            ]
            results = [
                se.expectation(*each) for each in zip(*stretches, strict=True) if len(each[1].unique(dim=0)) >= 5
            ]
            ours, plain = (
                torch.stack([getattr(r, k) for r in results]) - values.mean((0, 1)) for k in ("mean", "plain_mean")
            )
            ratios = ours.square().mean(0) / plain.square().mean(0)
            yield f"{path.stem:26} n = {n:3}: median ratio {ratios.median():.2f}, worst {ratios.max():.2f}"
    for n, d in (100, 90), (100, 110), (300, 22):
        samples = torch.randn(100, n, d)
        means = torch.stack([se.expectation(x[:, :5].sin(), x, -x).mean for x in samples])
        yield f"normal, n = {n}, d = {d}: {means.square().mean() / samples[..., :5].sin().mean(1).square().mean():.2f}"


def scale() -> Iterator[str]:
    for n in 250_000, 10**6:
        x, start = torch.randn(n, 10), time.perf_counter()
        result = se.expectation(south, x, -x)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        yield f"n = {n:,}, d = 10: {time.perf_counter() - start:.0f} s, a peak of {peak:.0f} MB in all; {result}"


if __name__ == "__main__":
    groups = {group.__name__: group for group in (scale, gain, coverage, posteriors)}
    for group in sys.argv[1:] or groups:
        for line in groups[group]():
            print(line, flush=True)
