"""The sketch beside the exact KSD, at rtol=0.01.

python benchmarks/sketch.py coverage [RUNS [POINTS.csv SCORES.csv]]   the files, such as the Goodwin chain's, add cells
python benchmarks/sketch.py speed
python benchmarks/sketch.py stream
"""

import resource
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from timing import best_times
from torch import Tensor

import stein_ext as se

N = 50_000
Cell = tuple[str, Tensor, Tensor, se.Kernel, Tensor | None]


def sample(kind: str, n: int, d: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(n, d)
    if kind == "heavy tails":  # Student's t with 3 degrees of freedom
        x /= torch.randn(n, 3).square().mean(1, keepdim=True).sqrt()
        return x, -(3 + d) * x / (3 + x.square().sum(1, keepdim=True))
    if kind == "far modes":
        return x + 50 * (torch.rand(n, 1) < 0.3), -x
    if kind == "skewed":  # the logarithm of an exponential, in units from 0.1 to 10
        x, units = torch.empty(n, d).exponential_().log(), torch.logspace(-1, 1, d)
        return x * units, (1 - x.exp()) / units
    if kind == "repeats":
        x = x[torch.rand(n).lt(0.1).cumsum(0)]
    if kind == "burn-in":
        x += 100 * 0.97 ** torch.arange(n)[:, None]
    return x, 0.1 * (kind == "wrong") - x


def tilt(x: Tensor) -> Tensor:
    return (1 + x.square().sum(-1)).rsqrt()


def cells(files: list[str]) -> Iterator[Cell]:
    plain = {"IMQ": se.IMQ(), "RBF": se.RBF(), "Matern52": se.Matern52()}
    if files:
        x, scores = (torch.from_numpy(np.loadtxt(name, delimiter=",")) for name in files)
        for name, kernel in (plain | {"whitened": se.Whitened()}).items():
            yield f"the files, {name}", x, scores, kernel, None
    for kind in "right", "wrong", "heavy tails", "far modes", "skewed", "repeats", "burn-in":
        for d, name in (1, "IMQ"), (2, "RBF"), (3, "Matern52"), (10, "IMQ"), (50, "IMQ"):
            yield f"{kind}, d = {d}, {name}", *sample(kind, N, d), plain[name], None
    others = {
        "whitened": se.Whitened(),
        "tilted": se.Tilted(se.IMQ(), tilt),
        "sum": se.RBF() + se.IMQ(2.0) + se.Linear(),
    }
    for kind in "right", "wrong":
        for name in "RBF", "Matern52", *others:
            yield f"{kind}, d = 10, {name}", *sample(kind, N, 10), (plain | others)[name], None
        yield f"{kind}, d = 10, weights", *sample(kind, N, 10), se.IMQ(), torch.randn(N).exp()
        yield f"{kind}, d = 784, IMQ", *sample(kind, 16_000, 784), se.IMQ(), None


def coverage(runs: str = "200", *files: str) -> None:
    """Each cell is one sample, and each run draws other features."""
    for name, x, scores, kernel, weights in cells(list(files)):
        exact, start = se.ksd(x.double(), scores.double(), kernel, weights=weights), time.perf_counter()
        found = [se.approximate_ksd(x, scores, kernel, weights=weights) for _ in range(int(runs))]
        misses, errors = (
            torch.stack(each) / exact for each in zip(*((e.value - exact, e.error) for e in found), strict=True)
        )
        is_covered, seconds = (misses.abs() <= errors) | (errors == 0), (time.perf_counter() - start) / len(found)
        print(
            f"{name:32} covered {is_covered.double().mean():.3f}  went exact {(errors == 0).double().mean():.2f}  "
            f"rms error {misses.square().mean().sqrt():.5f}  stated {errors.mean():.5f}  {seconds:.3f} s",
            flush=True,
        )


def speed() -> None:
    """Beyond 100,000 rows, the exact time is scaled from there."""
    for d in 2, 10, 50:
        x, scores = sample("right", 10**7 if d < 50 else 10**6, d)

        def on(function: Any, n: int, x: Tensor = x, scores: Tensor = scores) -> Any:
            return partial(function, x[:n], scores[:n], progress=False)

        sizes = 100, 1000, 5000, 10_000, 20_000, 40_000
        times = [best_times(on(se.approximate_ksd, n), on(se.ksd, n), repeats=2 + 40_000 // n) for n in sizes]
        ratios = ", ".join(f"{ours / exact:.2f} at {n:,}" for n, (ours, exact) in zip(sizes, times, strict=True))
        print(f"d = {d}: time over ksd's {ratios}")
        exact, *ours = best_times(
            on(se.ksd, 10**5), *(on(se.approximate_ksd, n) for n in sorted({10**6, len(x)})), repeats=2
        )
        print(f"  10⁶ rows: {ours[0]:.3f} s, {100 * exact / ours[0]:.0f} times as fast as ksd", flush=True)
        if len(ours) > 1:
            narrow, wide = (
                se.approximate_ksd(x.to(dtype), scores.to(dtype), generator=torch.Generator().manual_seed(0))
                for dtype in (torch.float32, torch.float64)
            )
            print(f"  10⁷ rows: {ours[1] / ours[0]:.1f} times as long; float32 {narrow}, float64 {wide}", flush=True)


def stream() -> None:
    """10⁸ rows in batches of 10⁵, in a process of its own for the peak's sake."""
    x, scores = sample("right", 10**5, 10)
    se.ksd(x[:100], scores[:100])
    before, start, drawing = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter(), 0.0
    sketch = se.Sketch(x)
    for _ in range(1000):
        drawing += best_times(lambda: torch.neg(x.normal_(), out=scores), repeats=1)[0]
        sketch.update(x, scores)
    seconds, peak = time.perf_counter() - start - drawing, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{sketch.n:,} rows: {sketch.compute()} in {seconds:.1f} s and {(peak - before) / 1024:.0f} MB")


if __name__ == "__main__":
    torch.manual_seed(0)
    {"coverage": coverage, "speed": speed, "stream": stream}[sys.argv[1]](*sys.argv[2:])  # type: ignore[operator]
