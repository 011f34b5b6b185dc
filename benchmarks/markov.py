"""The Markov bootstrap's level, power and time: python benchmarks/markov.py [TRIALS]."""

import math
import sys
import warnings
from collections.abc import Callable
from functools import partial

import torch
from timing import best_times
from torch import Tensor

import stein_ext as se

N = 2000


def run(step: Callable[[Tensor], Tensor], trials: int, d: int, burn_in: int = 0) -> Tensor:
    """(trials, N, d): chains that start at the model, which is standard normal."""
    states = [torch.randn(trials, d)]
    for _ in range(burn_in + N - 1):
        states.append(step(states[-1]))
    return torch.stack(states[burn_in:], 1)


def autoregressive(rho: float, x: Tensor) -> Tensor:
    return rho * x + math.sqrt(1 - rho**2) * torch.randn_like(x)


def metropolis(x: Tensor) -> Tensor:
    proposal = x + 2.38 / math.sqrt(x.shape[1]) * torch.randn_like(x)
    accepted = torch.rand(len(x)).log() < (x.square().sum(1) - proposal.square().sum(1)) / 2
    return torch.where(accepted[:, None], proposal, x)


def langevin(size: float, x: Tensor) -> Tensor:
    return x - size * x + math.sqrt(2 * size) * torch.randn_like(x)


def cases(trials: int) -> dict[str, Callable[[], Tensor]]:
    """Each gives (trials, chains, rows, d)."""

    def case(step: Callable[[Tensor], Tensor], d: int, burn_in: int = 0, shift: float = 0) -> Callable[[], Tensor]:
        return lambda: run(step, trials, d, burn_in)[:, None] + shift

    slow = partial(autoregressive, 0.9)
    return {
        **{
            f"AR(1) rho={rho} d={d}": case(partial(autoregressive, rho), d) for rho in (0, 0.5, 0.9) for d in (1, 3, 10)
        },
        "AR(1) rho=0.9 d=3, 4 chains of 500": lambda: run(slow, 4 * trials, 3)[:, :500].unflatten(0, (trials, 4)),
        **{f"Metropolis d={d}": case(metropolis, d) for d in (1, 3, 10)},
        **{f"wrong: Langevin step={size} d=3": case(partial(langevin, size), 3, 100) for size in (0.3, 0.5, 1.0)},
        "wrong: AR(1) rho=0.9 d=3, shift 0.2": case(slow, 3, shift=0.2),
    }


def rejected(samples: Tensor, bootstrap: str, test: Callable[..., se.SteinTestResult] = se.ksd_test) -> float:
    samples = samples if bootstrap == "markov" else samples.flatten(1, 2)
    return sum(test(x, -x, bootstrap=bootstrap).reject for x in samples) / len(samples)


if __name__ == "__main__":
    torch.manual_seed(0)
    warnings.simplefilter("ignore", se.AutocorrelationWarning)
    trials = int(sys.argv[1]) if sys.argv[1:] else 1000
    print(f"Rejected at alpha = 0.05, n = {N}: markov in {trials} trials, rademacher in the first 100,")
    print("and likewise the aggregated and Nyström tests with the Markov bootstrap, and check")
    for name, draw in cases(trials).items():
        samples = draw()
        rates = [rejected(samples, "markov"), rejected(samples[:100], "rademacher")]
        rates += [rejected(samples[:100], "markov", test) for test in (se.aggregated_ksd_test, se.nystrom_ksd_test)]
        rates += [sum(se.check(x, -x).verdict == "fail" for x in samples[:100]) / len(samples[:100])]
        print(f"{name:40}", *(f"{rate:6.3f}" for rate in rates), flush=True)
    chains = run(partial(autoregressive, 0.9), 25, 10)
    for x in chains[0], chains[:5].flatten(0, 1), chains.flatten(0, 1):
        calls = (partial(se.ksd_test, x, -x, bootstrap=name, progress=False) for name in ("markov", "rademacher"))
        markov, rademacher = best_times(*calls, repeats=max(2, 40_000 // len(x)))
        print(f"n = {len(x)}, d = 10: markov {markov:.4f} s, rademacher {rademacher:.4f} s")
