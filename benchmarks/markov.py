"""The automatic and the Markov bootstraps on chains: python benchmarks/markov.py [TRIALS]."""

import math
import sys
import warnings
from collections.abc import Callable
from functools import partial

import torch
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
        **{f"AR(1) rho={rho} d={d}": case(partial(autoregressive, rho), d) for rho in (0.5, 0.9) for d in (1, 10)},
        "AR(1) rho=0.9 d=3, 4 chains of 500": lambda: run(slow, 4 * trials, 3)[:, :500].unflatten(0, (trials, 4)),
        **{f"Metropolis d={d}": case(metropolis, d) for d in (1, 10)},
        **{f"wrong: Langevin step={size} d=3": case(partial(langevin, size), 3, 100) for size in (0.3, 0.4, 0.5)},
        "wrong: AR(1) rho=0.9 d=3, shift 0.2": case(slow, 3, shift=0.2),
        "wrong: AR(1) rho=0.9 d=10, shift 0.1": case(slow, 10, shift=0.1),
        "wrong: AR(1) rho=0.5 d=3, shift 0.07": case(partial(autoregressive, 0.5), 3, shift=0.07),
        "wrong: Metropolis d=3, shift 0.15": case(metropolis, 3, shift=0.15),
    }


def rejected(samples: Tensor, bootstrap: str) -> float:
    return sum(se.ksd_test(x, -x, bootstrap=bootstrap).reject for x in samples) / len(samples)


if __name__ == "__main__":
    torch.manual_seed(0)
    warnings.simplefilter("ignore", se.AutocorrelationWarning)
    trials = int(sys.argv[1]) if sys.argv[1:] else 400
    print(f"Rejected at alpha = 0.05 and n = {N}, in {trials} trials: auto, markov")
    for name, draw in cases(trials).items():
        samples = draw()
        print(f"{name:40}", *(f"{rejected(samples, bootstrap):6.3f}" for bootstrap in ("auto", "markov")), flush=True)
