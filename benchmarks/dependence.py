"""How often the tests warn of dependent rows, and reject correct samples: python benchmarks/dependence.py [TRIALS]."""

import math
import sys
import warnings
from collections.abc import Callable
from functools import partial

import torch
from timing import best_times
from torch import Tensor

import stein_ext as se
from stein_ext.gof._dependence import warn_if_dependent, warn_if_misarranged

Sample = tuple[Tensor, Tensor]


def autoregressive(n: int, d: int, rho: complex | Tensor, chains: tuple[int, ...] = ()) -> Tensor:
    """Standard normal chains. A complex `rho` makes them oscillate, as underdamped Langevin does."""
    z = torch.randn(n, *chains, d, dtype=torch.complex64)
    for t in range(1, n):
        z[t] = rho * z[t - 1] + (1 - abs(rho) ** 2) ** 0.5 * z[t]
    return (z.real * 2**0.5).movedim(0, -2)


def normal(x: Tensor) -> Sample:
    return x, -x


def student(n: int, d: int, freedom: int) -> Sample:
    x = torch.randn(n, d) * torch.randn(n, freedom).square().mean(1, keepdim=True).rsqrt()
    return x, -(freedom + d) * x / (freedom + x.square().sum(1, keepdim=True))


def skewed(n: int, d: int) -> Sample:
    x = torch.empty(n, d).exponential_().log()
    return x, 1 - x.exp()


def badly_scaled(n: int, d: int) -> Sample:
    factor = torch.logspace(-3, 3, d).double() * (torch.eye(d) + 3).double()
    z = torch.randn(n, d).double()
    return z @ factor + 1e3, -z @ factor.inverse().T


def by_density(n: int, d: int) -> Sample:
    x = torch.randn(n, d)
    return normal(x[x.norm(dim=1).argsort()])


def oscillating(decay: float, d: int) -> Sample:
    return normal(autoregressive(500, d, decay * complex(math.cos(math.pi / 6), math.sin(math.pi / 6))))


INDEPENDENT: dict[str, Callable[[int, int], Sample]] = {
    "normal": lambda n, d: normal(torch.randn(n, d)),
    "Cauchy": partial(student, freedom=1),
    "Student 3": partial(student, freedom=3),
    "skewed": skewed,
    "badly scaled": badly_scaled,
    "rounded to 0.01": lambda n, d: normal(torch.randn(n, d).round(decimals=2)),
}
SHAPES = [(20, 1), (50, 3), (200, 1), (200, 10), (1000, 2), (1000, 50), (10_000, 5), (60, 784)]
markov = partial(se.ksd_test, bootstrap="markov", n_resamples=199)
plain = partial(se.ksd_test, n_resamples=199)
DEPENDENT: dict[str, tuple[Callable[..., se.SteinTestResult], Callable[[], Sample]]] = {
    "AR(0.9), affine LSD": (partial(se.lsd_test, critic="affine"), lambda: normal(autoregressive(500, 3, 0.9))),
    "AR(0.9), identity": (
        partial(se.stein_identity_test, critic=torch.cos),
        lambda: normal(autoregressive(200, 1, 0.9)),
    ),
    "AR(-0.9)": (plain, lambda: normal(autoregressive(500, 3, -0.9))),
    "AR(0.2), d = 50": (plain, lambda: normal(autoregressive(200, 50, 0.2))),
    "AR(0.3), d = 2": (plain, lambda: normal(autoregressive(500, 2, 0.3))),
    "AR(0.9) in one column of 50": (plain, lambda: normal(autoregressive(200, 50, torch.eye(50)[7] * 0.9))),
    "resampled, d = 1": (plain, lambda: normal(torch.randn(300, 1)[torch.randint(300, (300,))])),
    "resampled, d = 10": (plain, lambda: normal(torch.randn(300, 10)[torch.randint(300, (300,))])),
    "sorted, incomplete": (partial(se.incomplete_ksd_test, n_resamples=199), partial(by_density, 3000, 3)),
    "interleaved": (plain, lambda: normal(autoregressive(100, 2, 0.9, (8,)).transpose(0, 1).flatten(0, 1))),
    "interleaved, Markov": (markov, lambda: normal(autoregressive(100, 2, 0.9, (8,)).transpose(0, 1).flatten(0, 1))),
    "(steps, walkers, d), Markov": (markov, lambda: normal(autoregressive(60, 2, 0.8, (16,)).transpose(0, 1))),
    "right: AR(0.9), Markov": (markov, lambda: normal(autoregressive(500, 2, 0.9, (4,)))),
    "right: AR(-0.7), Markov": (markov, lambda: normal(autoregressive(250, 2, -0.7, (4,)))),
    **{
        f"right: period 12, decay {decay}, d = {d}": (markov, partial(oscillating, decay, d))
        for decay in (0.9, 0.95, 0.98)
        for d in (1, 5)
    },
}


def warns(check: Callable[[], None]) -> bool:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check()
    return bool(caught)


if __name__ == "__main__":
    trials = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    warnings.simplefilter("ignore")
    print(f"{'warnings on independent rows':30}", *(f"{f'{n}×{d}':>9}" for n, d in SHAPES))
    for name, draw in INDEPENDENT.items():
        rates = []
        for n, d in SHAPES:
            samples = (draw(n, min(d, 100) if draw is badly_scaled else d) for _ in range(trials))
            checks = ((partial(warn_if_dependent, *s), partial(warn_if_misarranged, *s, [n])) for s in samples)
            rates.append(sum(any(map(warns, both)) for both in checks) / trials)
        print(f"{name:30}", *(f"{rate:9.3f}" for rate in rates), flush=True)
    print(f"\n{'correct samples':36} rejected    warned  warned, if rejected")
    for name, (test, sample) in DEPENDENT.items():
        results = torch.tensor([(r.reject, bool(r.warnings)) for r in (test(*sample()) for _ in range(trials))]).float()
        print(f"{name:36}", *(f"{rate:8.3f}" for rate in (*results.mean(0), results[results[:, 0] > 0, 1].mean())))
    for d in 2, 10, 50, 500:
        x, s = normal(torch.randn(10_000, d))
        check, whole = best_times(partial(warn_if_dependent, x, s), partial(se.ksd_test, x, s), repeats=5)
        print(f"At n = 10,000 and d = {d}, the check adds {check / (whole - check):.1%} to ksd_test")
