"""Every test's level, power and time, at its defaults: python benchmarks/evidence.py [PLOT].

ONLY="check;ksd" runs just those.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import stein_ext as se
from stein_ext.gof import SCORE_TESTS
from stein_ext.study.trials import published_models

N, D = 1000, 5
TRIALS = {"Gaussian 0": 1000, "RBM 0": 300, "RBM 0.01": 300}  # and 100 of the others
POOL = 50  # samples' worth of RBM points, from which each trial draws its own, as in Schrab et al.
TESTS: dict[str, Callable[[Tensor, Tensor], Any]] = {name: entry.run for name, entry in SCORE_TESTS.items()}
TESTS |= {"fssd, random": partial(se.fssd_test, optimise=False), "lsd, affine": partial(se.lsd_test, critic="affine")}
TESTS |= {"ksd, linear": partial(se.ksd_test, kernel=se.Linear(1.0, centre=0.0)), "check": se.check}
TESTS = {name: TESTS[name] for name in os.environ.get("ONLY", ";".join(TESTS)).split(";")}
CASES = ["Gaussian 0", "RBM 0", "RBM 0.01", "RBM 0.02", "RBM 0.03", "RBM 0.04", "Gaussian 0.1", "Laplace 1"]
PLOTTED = {"Gaussian 0.1": "Gaussian, shifted by 0.1", "Laplace 1": "Laplace", "RBM 0.02": "RBM, σ = 0.02"}


def samples(family: str, size: float, trials: int) -> Iterator[tuple[Tensor, Tensor]]:
    """`size` is the shift of the first coordinate, or the RBM's perturbation. At 0 the model is right."""
    if family == "RBM":
        data, model = (rbm.requires_grad_(False) for rbm in published_models(size))
        pool = torch.cat([data.sample(N, progress=False) for _ in range(POOL)])
    for _ in range(trials):
        if family == "RBM":
            yield (x := pool[torch.randperm(len(pool))[:N]]), model.score(x)
        elif family == "Laplace":
            yield (x := torch.distributions.Laplace(0.0, 0.5**0.5).sample((N, D))), -x
        else:
            yield (x := torch.randn(N, D) + size * torch.eye(D)[0]), -x


def rejects(result: Any) -> bool:
    return result.verdict == "fail" if isinstance(result, se.Report) else result.reject


def run(case: str) -> dict[str, list[float]]:
    """Each test's rate of rejection at 5%, and its median seconds on one thread."""
    torch.set_num_threads(1)
    torch.manual_seed(CASES.index(case))
    family, size = case.split()
    outcomes: dict[str, list[tuple[bool, float]]] = {name: [] for name in TESTS}
    for x, scores in samples(family, float(size), TRIALS.get(case, 100)):
        for name, test in TESTS.items():
            start = time.perf_counter()
            outcomes[name].append((rejects(test(x, scores)), time.perf_counter() - start))
    tables = {name: torch.tensor(rows).T for name, rows in outcomes.items()}
    return {name: [rejected.mean().item(), seconds.median().item()] for name, (rejected, seconds) in tables.items()}


def draw(results: dict[str, dict[str, list[float]]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = figure.subplots(1, len(PLOTTED), sharex=True, sharey=True)
    for panel, (case, title) in zip(panels, PLOTTED.items(), strict=True):
        for (name, (power, seconds)), marker in zip(results[case].items(), "os^vDPX*hp<>8", strict=False):
            panel.semilogx(1000 * seconds, power, marker, markersize=8, label=name)
        panel.axhline(0.05, color="grey", linewidth=0.8)
        panel.set(title=title, xlabel="milliseconds on one thread", ylim=(0, 1.05))
    panels[0].set_ylabel("power at α = 0.05")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    results = {}
    print(f"{'rate, milliseconds':20}" + "".join(f"{name:>14}" for name in TESTS))
    with multiprocessing.get_context("spawn").Pool(min(len(CASES), torch.get_num_threads())) as workers:
        for case, result in zip(CASES, workers.imap(run, CASES), strict=True):
            results[case] = result
            cells = (f"{rate:8.3f}{1000 * seconds:6.1f}" for rate, seconds in result.values())
            print(f"{case:20}", *cells, sep="", flush=True)
    if sys.argv[1:]:
        draw(results, sys.argv[1])
