"""The gain and the time of `expectation`: python benchmarks/control_variates.py [GROUP ...]."""

import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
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
    for d in 10, 20, 30, 50, 100, 200:
        x, start = torch.randn(4000, d), time.perf_counter()
        se.expectation(south, x, -x)
        yield f"n = 4,000, d = {d}: {time.perf_counter() - start:.1f} s"
    for n in (10**6,):
        x, start = torch.randn(n, 10), time.perf_counter()
        result = se.expectation(south, x, -x)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        yield f"n = {n:,}, d = 10: {time.perf_counter() - start:.0f} s, a peak of {peak:.0f} MB in all; {result}"


if __name__ == "__main__":
    groups = {group.__name__: group for group in (scale, gain, posteriors)}
    for group in sys.argv[1:] or groups:
        for line in groups[group]():
            print(line, flush=True)
