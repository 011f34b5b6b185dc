"""Estimates, selections and particles beside the plain draws, over a grid of targets.

python benchmarks/estimates.py [TRIALS] [GROUP ...]. TARGETS is a pattern for the targets' names.
"""

import math
import multiprocessing
import os
import re
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import runs
import torch
from torch import Tensor, distributions

import stein_ext as se

POSTERIORS = Path(__file__).parents[1] / "tests" / "data" / "posteriors"
CHOSEN = 50


def student(z: Tensor) -> Tensor:
    return torch.from_numpy(runs.student(z.numpy())[0])


def _root(d: int, correlation: float = 0.9) -> Tensor:
    lags = torch.arange(d, dtype=torch.float64)
    return torch.linalg.cholesky(correlation ** (lags[:, None] - lags).abs())


def _exponential(z: Tensor) -> Tensor:
    return -torch.special.log_ndtr(-z)


def _mixed(gap: float, z: Tensor) -> Tensor:
    """The first column has modes of weights 0.8 and 0.2. As a function of z, a chain stays in each for a while."""
    u = torch.special.ndtr(z[..., :1])
    first = torch.special.ndtri(torch.where(u < 0.8, u / 0.8, (u - 0.8) / 0.2).clamp(1e-15, 1 - 1e-15)) + gap * (
        u >= 0.8
    )
    return torch.cat([first, z[..., 1:]], -1)


def _mixed_scores(gap: float, x: Tensor) -> Tensor:
    chance = (gap * x[..., :1] - gap**2 / 2 - math.log(4)).sigmoid()
    return torch.cat([gap * chance - x[..., :1], -x[..., 1:]], -1)


class Family(NamedTuple):
    draw: Callable[[Tensor], Tensor]  # from standard normal chains
    score: Callable[[Tensor], Tensor]
    model: Callable[[Tensor], Any] | None = None  # in the given units, if it is passed in place of the scores


FAMILIES = {
    "normal": Family(lambda z: z, torch.neg),
    "correlated": Family(
        lambda z: z @ _root(z.shape[-1]).T, lambda x: -x @ torch.cholesky_inverse(_root(x.shape[-1])).to(x)
    ),
    "t3": Family(student, lambda x: -4 * x / (3 + x * x)),
    "log-gamma": Family(lambda z: _exponential(z).log(), lambda x: 1 - x.exp()),
    "exponential": Family(
        _exponential, lambda x: -torch.ones_like(x), lambda units: distributions.Exponential(1 / units)
    ),
    "half-normal arrays": Family(torch.abs, torch.neg),
    "modes 8 apart": Family(partial(_mixed, 8), partial(_mixed_scores, 8)),
    "modes 4.5 apart": Family(partial(_mixed, 4.5), partial(_mixed_scores, 4.5)),
}


class Target(NamedTuple):
    family: str
    d: int
    rho: float = 0.0  # of its chain

    def __str__(self) -> str:
        return f"{self.family}, d = {self.d}" + f", AR({self.rho})" * bool(self.rho)

    @property
    def units(self) -> Tensor:
        return torch.logspace(-3, 3, self.d, dtype=torch.float64)

    def draws(self, n: int, rho: float | None = None) -> Tensor:
        """In unit scale."""
        z = runs.autoregression([self.rho if rho is None else rho], (1, 1, n, self.d))[0, 0]
        return FAMILIES[self.family].draw(torch.from_numpy(z.copy()))

    def given(self, x: Tensor) -> tuple[Tensor, Any]:
        family = FAMILIES[self.family]
        return x * self.units, family.model(self.units) if family.model else family.score(x) / self.units


def integrands(x: Tensor) -> Tensor:
    a = x[:, 0]
    return torch.stack([a, a * a, a.cos(), (a / 3).clamp(max=4).exp(), (a > 1).double()], 1)


def expectation(trials: int, target: Target) -> str:
    grid = torch.special.ndtri((torch.arange(4 * 10**6, dtype=torch.float64) + 0.5) / (4 * 10**6))[:, None]
    truth, n = integrands(FAMILIES[target.family].draw(grid)).mean(0), 200 if target.d <= 3 and not target.rho else 500
    # The grid misses the far tails, which an exact fit would show.
    exact = {"t3": [0, 3], "log-gamma": [-np.euler_gamma, np.euler_gamma**2 + math.pi**2 / 6], "exponential": [1, 2]}
    slack = 1e-5 * truth.abs().clamp(min=1)
    truth[:2] = torch.tensor(exact.get(target.family, truth[:2].tolist()), dtype=torch.float64)
    results = [se.expectation(integrands(x), *target.given(x)) for x in (target.draws(n) for _ in range(trials))]
    ours, error, plain, plain_error = (
        torch.stack([getattr(each, name) for each in results])
        for name in ("mean", "standard_error", "plain_mean", "plain_standard_error")
    )
    covered = [
        ((mean - truth).abs() <= 1.96 * size + slack).double().mean(0)
        for mean, size in ((ours, error), (plain, plain_error))
    ]
    ratios = (ours - truth).square().mean(0) / (plain - truth).square().mean(0)
    return "  ".join(f"{a:.2f} ({b:.2f}) {ratio:4.2f}" for a, b, ratio in zip(*covered, ratios, strict=True))


def errors(x: Tensor, weights: Tensor, whole: Tensor) -> Tensor:
    """Squared, of the means, the second moments and the share of the first column's upper mode; and the variance."""
    centre, spread = whole.mean(0), whole.std(0)
    z, cut = (x - centre) / spread, whole[:, 0].quantile(0.8)
    mean, square = weights @ z, weights @ z.square()
    share = weights @ (x[:, 0] > cut).double() - 0.2
    return torch.stack(
        [mean.square().mean(), (square - 1).square().mean(), share.square(), (square - mean.square()).mean()]
    )


def compared(trials: int, whole: Tensor, sample: Callable[[], tuple[Tensor, Any, Any]], has_modes: bool) -> str:
    rows: dict[str, list[Tensor]] = {name: [] for name in ("thin", "compress", "weights", "random", "all")}
    for _ in range(trials):
        x, *given = sample()
        equal, (chosen, weights) = x.new_full((CHOSEN,), 1 / CHOSEN), se.compress(*given, CHOSEN)
        rows["thin"].append(errors(x[se.thin(*given, CHOSEN)], equal, whole))
        rows["compress"].append(errors(x[chosen], weights.double(), whole))
        rows["weights"].append(errors(x, se.stein_weights(*given).double(), whole))
        rows["random"] += [errors(x[torch.randint(len(x), (CHOSEN,))], equal, whole) for _ in range(20)]
        rows["all"].append(errors(x, x.new_full((len(x),), 1 / len(x)), whole))
    means = {name: torch.stack(each).mean(0) for name, each in rows.items()}
    cells = []
    for name, baseline in ("thin", "random"), ("compress", "random"), ("weights", "all"):
        ratios = (means[name] / means[baseline]).sqrt()
        cells.append(
            f"{ratios[0]:.2f} {ratios[1]:.2f} {ratios[2] if has_modes else math.nan:4.2f} ({means[name][3]:.2f})"
        )
    return "   ".join(cells)


def selection(trials: int, target: Target) -> str:
    def sample() -> tuple[Tensor, Any, Any]:
        return (x := target.draws(1200)), *target.given(x)

    return compared(
        max(2, trials // 100), target.draws(4 * 10**6 // (target.d + 20), 0), sample, "modes" in target.family
    )


def posterior(trials: int, name: str) -> str:
    """One chain of each run, against all of them."""
    x, scores = (torch.from_numpy(np.load(POSTERIORS / f"{name}.npz")[each]).double() for each in ("x", "score"))
    chains = iter(zip(x, x, scores, strict=True))
    return compared(len(x), x.flatten(0, 1), partial(next, chains), False)


def particles(_: int, target: Target) -> str:
    """From N(0, I), with the normal models up to 1,000 sds away and from 10⁻⁶ to 10⁴ wide."""
    family, whole, is_normal = (
        FAMILIES[target.family],
        target.draws(20_000, 0),
        target.family in ("normal", "correlated"),
    )
    units = torch.logspace(-6 if is_normal else -1, 4, target.d, dtype=torch.float64)
    centre = 0 * units if family.model else units * torch.linspace(1000 if is_normal else 20, -3, target.d)
    score = family.model(units) if family.model else lambda x: family.score((x - centre) / units) / units
    cells = []
    for n in [50] if target.d > 100 else [200, 50]:
        try:
            x = (se.svgd(torch.randn(n, target.d, dtype=torch.float64), score, steps=1000) - centre) / units
        except (se.NotArrivedError, ValueError) as error:
            cells.append(f"{n}: {str(error)[:90]}")
            continue
        shifts, ratios = (x.mean(0) - whole.mean(0)).abs() / whole.std(0), x.std(0, correction=0) / whole.std(0)
        cells.append(f"{n} particles: mean {shifts.max():.2f}, sds {ratios.min():.2f} to {ratios.max():.2f}")
    return "; ".join(cells)


def _grid(sizes: list[tuple[int, float]], leaving_out: tuple[str, ...] = ()) -> list[Target]:
    families = [name for name in FAMILIES if not name.startswith(leaving_out)]
    return [Target(name, d, rho) for name in families for d, rho in sizes if (name, d) != ("correlated", 1)]


GROUPS: dict[str, tuple[str, list[Any]]] = {
    "expectation": (
        "For x, x², cos x, exp(x / 3) and x > 1: our coverage, (the plain one), and the ratio of the squared errors",
        _grid([(1, 0), (3, 0.7), (100, 0)]),
    ),
    "selection": (
        "For thin, compress and stein_weights: the errors of the means, second moments and shares over those of random "
        "or unweighted rows, and (the variance)",
        _grid([(1, 0), (3, 0.7), (30, 0), (100, 0)]),
    ),
    "posterior": ("Likewise", [path.stem for path in sorted(POSTERIORS.glob("*nuts.npz"))]),
    "particles": (
        "For svgd: the largest error of a mean, in sds, and the range of the sds over the target's",
        [
            *_grid([(1, 0), (3, 0), (10, 0), (100, 0)], ("half", "modes")),
            Target("normal", 500),
            Target("correlated", 500),
        ],
    ),
}


def run(group: str, trials: int, target: Any) -> str:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    runs.reseed(group, target)
    torch.manual_seed(int(runs.rng.integers(2**31)))
    return f"{target!s:38}{globals()[group](trials, target)}"


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(torch.get_num_threads()) as workers:
        for group in sys.argv[2:] or GROUPS:
            title, targets = GROUPS[group]
            print(title)
            targets = [each for each in targets if re.search(os.environ.get("TARGETS", ""), str(each))]
            for line in workers.imap(partial(run, group, int(sys.argv[1]) if sys.argv[1:] else 1000), targets):
                print(line, flush=True)
