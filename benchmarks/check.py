"""The level, power and time of `check`, at α = 0.05: python benchmarks/check.py [--trials N] [GROUP ...]."""

import argparse
import itertools
import multiprocessing
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import runs
import torch
from timing import best_times

import stein_ext as se


def each(function: Callable[..., str], cases: Iterable[tuple[Any, ...]]) -> Iterator[str]:
    with multiprocessing.get_context("spawn").Pool(torch.get_num_threads()) as workers:
        yield from workers.imap(partial(seeded, function), cases)


def seeded(function: Callable[..., str], case: tuple[Any, ...]) -> str:
    torch.set_num_threads(1)
    runs.reseed(*case)
    torch.manual_seed(int(runs.rng.integers(2**31)))
    return function(*case)


def false_alarms(model: str, chain: str, d: int, trials: int) -> str:
    shape, counts = (1, 1000) if chain == "independent" else (4, 1000), Counter[str]()
    at_once = max(1, 200 // d)
    for done in range(0, trials, at_once):
        for x, score in zip(
            *runs.MODELS[model](runs.CHAINS[chain]((min(at_once, trials - done), *shape, d))), strict=True
        ):
            report = se.check(x, score)
            counts.update({report.verdict: 1, "with findings": bool(report.findings), "warned": bool(report.warnings)})
    rates = ", ".join(
        f"{name} {counts[name] / trials:.3f}" for name in ("fail", "inconclusive", "with findings", "warned")
    )
    return f"{model:10} {chain:11} d={d:<3} {rates}"


def level(trials: int) -> Iterator[str]:
    """Every model with every chain at d = 5, and each at the extremes of d."""
    cases = [(model, chain, 5) for model, chain in itertools.product(runs.MODELS, runs.CHAINS)]
    cases += [
        (model, chain, 1)
        for model, chain in zip(["normal", "t3", "log-gamma", "t3", "log-gamma"], runs.CHAINS, strict=True)
    ]
    cases += [(model, "independent", d) for d in (50, 200) for model in runs.MODELS]
    return each(false_alarms, [(*case, trials) for case in cases])


def wide_chains(trials: int) -> Iterator[str]:
    cases = zip(["normal", "log-gamma", "funnel", "t3"], list(runs.CHAINS)[1:], strict=True)
    return each(false_alarms, [(*case, 200, trials) for case in cases])


def caught(posterior: str, sampler: str, trials: int) -> str:
    counts = Counter[str]()
    for _ in range(trials):
        model = getattr(runs, posterior)()
        x = runs.SAMPLERS[sampler](model, (4, 1000))
        counts[se.check(x, model.score(x)).verdict] += 1
    return f"{posterior:13} {sampler:13} " + ", ".join(
        f"{name} {counts[name]}" for name in ("fail", "inconclusive", "pass")
    )


def posteriors(trials: int) -> Iterator[str]:
    return each(caught, itertools.product(["regression", "eight_schools"], runs.SAMPLERS, [trials // 10]))


FAULTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "shifted by 0.22": lambda z: z + 0.22,
    "sd 0.8": lambda z: 0.8 * z,
    "Laplace": lambda z: runs.rng.laplace(0, 0.5**0.5, z.shape),
}


def one_of_many(fault: str, trials: int) -> str:
    failed = named = 0
    for _ in range(trials):
        x, which = runs.rng.standard_normal((600, 100)), runs.rng.integers(100)
        x[:, which] = FAULTS[fault](x[:, which])
        report = se.check(x, -x)
        failed += report.verdict == "fail"
        named += [finding.name for finding in report.findings[:1]] == [f"x[{which}]"]
    return f"one of 100, {fault:16} caught {failed / trials:.3f}, named first in {named / max(failed, 1):.3f} of those"


def coordinates(trials: int) -> Iterator[str]:
    return each(one_of_many, [(fault, trials) for fault in FAULTS])


def times(_: int) -> Iterator[str]:
    for n, d, repeats in (1000, 10, 20), (1000, 5000, 2), (25_000, 10, 2), (250_000, 10, 1):
        x = torch.from_numpy(runs.autoregression([0.5], (1, 4, n, d))[0]).float()
        calls = [partial(se.check, x, -x), partial(se.ksd_test, x, -x, bootstrap="markov", progress=False)]
        seconds, *markov = best_times(*calls[: 1 + (n <= 1000)], repeats=repeats)
        yield f"4 x {n:,} x {d:,}: {seconds:.3f} s" + "".join(
            f", {seconds / other:.2f} times the Markov test" for other in markov
        )


if __name__ == "__main__":
    groups = {group.__name__: group for group in (level, wide_chains, posteriors, coordinates, times)}
    parser = argparse.ArgumentParser()
    parser.add_argument("groups", nargs="*", default=groups)
    parser.add_argument("--trials", type=int, default=1000)
    options = parser.parse_args()
    for name in options.groups:
        for line in groups[name](options.trials):
            print(line, flush=True)
