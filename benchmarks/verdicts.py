"""How often right samples of every kind are rejected, or inconclusive, at the defaults.

python benchmarks/verdicts.py [TRIALS]. ONLY="ksd;check" picks the tests, and MODELS the models.
CASES is a pattern for the cases.
"""

import multiprocessing
import os
import re
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import runs
import torch
from runs import Array, rng
from scipy import special
from torch import distributions

import stein_ext as se
from stein_ext.gof import SCORE_TESTS

N, D = 1000, 3
TESTS: dict[str, Callable[..., Any]] = {name: entry.run for name, entry in SCORE_TESTS.items()}
TESTS |= {"lsd, affine": partial(se.lsd_test, critic="affine"), "check": se.check}
TESTS |= {
    "identity": partial(se.stein_identity_test, critic=torch.tanh),
    "markov": partial(se.ksd_test, bootstrap="markov"),
}
TESTS = {name: TESTS[name] for name in os.environ.get("ONLY", "ksd;check").split(";")}
MODELS = {name: runs.MODELS[name] for name in os.environ.get("MODELS", "normal;log-gamma;t3;correlated").split(";")}
Model = Callable[[Array], tuple[Array, Array]]


def chains(rho: float, count: int = 1, n: int = N, d: int = D) -> Array:
    z = rng.standard_normal((count, n, d))
    for t in range(1, n):
        z[:, t] = rho * z[:, t - 1] + (1 - rho**2) ** 0.5 * z[:, t]
    return z[0] if count == 1 else z


def proposals(scale: float, shift: float = 0.3) -> tuple[Array, Array]:
    """And their importance weights."""
    z = (noise := chains(0)) * scale + shift
    return z, special.softmax((noise * noise - z * z).sum(1) / 2)


def resampled(scale: float, is_sorted: bool = False) -> Array:
    z, weights = proposals(scale)
    picks = rng.choice(N, N, p=weights)
    return z[np.sort(picks) if is_sorted else picks]


def from_one_seed(rho: float) -> Array:
    """With their own starts, so they meet after a while."""
    z = chains(rho, n=N)
    return z + (rng.standard_normal((4, 1, D)) - z[0]) * rho ** np.arange(N)[:, None]


def weighted(scale: float, model: Model) -> se.Draws:
    z, weights = proposals(scale)
    return se.Draws(*model(z), weights=weights)


def apart(model: Model) -> se.Draws:
    x, scores = model(chains(0.5, 4, 500))
    return se.Draws(x + 140 * x.std((0, 1)) * np.array([0, 0, 1, 1])[:, None, None], scores)


def rounded(model: Model) -> se.Draws:
    x, scores = model(chains(0.3, 4))
    spread = x[..., 0].std()
    x[..., 0], scores[..., 0] = (3138.7 + 0.01 * x[..., 0] / spread).round(2), 100 * spread * scores[..., 0]
    return se.Draws(x, scores, from_stan=True)


def cut_off(model: Model) -> se.Draws:
    z = chains(0)
    z[:, 0] = special.ndtri(rng.uniform(special.ndtr(-1), 1, N))
    return se.Draws(*model(z))


def angles() -> se.Draws:
    x = rng.vonmises(3.0, 2.0, (N, D))
    return se.Draws(x, -2 * np.sin(x - 3))


def own_sample(model: distributions.Distribution) -> se.Draws:
    return se.Draws(model.sample((N,)), model)


def of_rows(draw: Callable[[], Array]) -> Callable[[Model], se.Draws]:
    return lambda model: se.Draws(*model(draw()))


# Each is run under every model.
DEPENDENT: dict[str, Callable[[Model], se.Draws]] = {
    "independent": of_rows(partial(chains, 0)),
    **{f"AR({rho})": of_rows(partial(chains, rho)) for rho in (0.1, 0.2, 0.5)},
    "AR(0.9), n = 2,000": of_rows(partial(chains, 0.9, n=2000)),
    "AR(0.9), n = 500": of_rows(partial(chains, 0.9, n=500)),
    "AR(0.99), n = 500": of_rows(partial(chains, 0.99, n=500)),
    "AR(0.9), 4 chains, d = 20": of_rows(partial(chains, 0.9, 4, 500, 20)),
    "AR(-0.9)": of_rows(partial(chains, -0.9)),
    "oscillating": of_rows(lambda: runs.CHAINS["oscillating"]((1, 1, 2000, D))[0]),
    "Metropolis": of_rows(lambda: runs.metropolis((1, 1, 2000, D))[0]),
    "resampled": of_rows(partial(resampled, 1.5)),
    "resampled, in order": of_rows(partial(resampled, 1.5, True)),
    "resampled, from few": of_rows(partial(resampled, 3)),
    "weighted": partial(weighted, 1.5),
    "weighted, unevenly": partial(weighted, 3),
    "weighted, from too narrow": partial(weighted, 0.9),
    "4 equal chains": of_rows(lambda: np.stack([chains(0.5)] * 4)),
    "4 chains from one seed": of_rows(partial(from_one_seed, 0.7)),
    "512 chains of 10": of_rows(partial(chains, 0.9, 512, 10)),
    "32 interleaved chains": of_rows(lambda: chains(0.8, 32, 60).swapaxes(0, 1).reshape(-1, D)),
    "2 chains in each of 2 modes": apart,
    "cut off at -1": cut_off,
    "rounded to 1 sd": rounded,
}
BOUNDED: dict[str, Callable[[], se.Draws]] = {
    "angles, as arrays": angles,
    **{
        type(model).__name__: partial(own_sample, model)
        for model in (
            distributions.Exponential(torch.tensor([1e-3, 1.0, 1e3])),
            distributions.HalfNormal(torch.ones(D)),
            distributions.Uniform(-torch.ones(D), 3),
            distributions.Beta(torch.tensor([0.5, 2.0]), torch.tensor([2.0, 0.5])),
            distributions.Dirichlet(torch.tensor([0.5, 1.0, 2.0, 4.0])),
            distributions.VonMises(torch.tensor([0.0, 3.0]), 1.0),
            distributions.Pareto(torch.ones(D), 1.0),
        )
    },
}


def outcome(result: Any) -> tuple[bool, bool]:
    if isinstance(result, se.Report):
        return result.verdict == "fail", result.verdict == "inconclusive"
    return result.reject, result.inconclusive


def run(trials: int, job: tuple[str, str | None]) -> np.ndarray:
    """(tests, 2): the shares that are rejected and inconclusive."""
    torch.set_num_threads(1)
    runs.reseed(job)
    torch.manual_seed(int(rng.integers(2**31)))
    case, model = job
    draw = BOUNDED[case] if model is None else partial(DEPENDENT[case], MODELS[model])
    warnings.simplefilter("ignore")
    return np.mean([[outcome(test(draws)) for test in TESTS.values()] for draws in (draw() for _ in range(trials))], 0)


if __name__ == "__main__":
    trials, pattern = int(sys.argv[1]) if sys.argv[1:] else 1000, os.environ.get("CASES", "")
    cases = {case: [*MODELS] for case in DEPENDENT} | {case: [None] for case in BOUNDED}
    cases = {case: models for case, models in cases.items() if re.search(pattern, case)}
    print(f"Rejected (inconclusive) in {trials} trials, for each of {', '.join(MODELS)}")
    with multiprocessing.get_context("spawn").Pool(torch.get_num_threads()) as workers:
        results = workers.imap(partial(run, trials), [(case, model) for case in cases for model in cases[case]])
        for case, models in cases.items():
            for name, rates in zip(TESTS, np.stack([next(results) for _ in models], 1), strict=True):
                print(f"{case:28} {name:12}", *(f"{a:6.3f} ({b:.3f})" for a, b in rates), flush=True)
