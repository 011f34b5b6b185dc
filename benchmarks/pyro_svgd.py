"""A step of the Pyro drop-in beside Pyro's own: python benchmarks/pyro_svgd.py.

Each figure is Pyro's time over ours.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import pyro
import torch
from timing import best_times

from stein_ext.compat.pyro import SVGD

KERNELS = {"rbf": pyro.infer.RBFSteinKernel, "imq": partial(pyro.infer.IMQSteinKernel, alpha=1)}
CASES = list(product(["univariate", "multivariate"], KERNELS))
SHAPES = [
    (20, 1),
    (20, 10),
    (20, 100),
    (20, 200),
    (20, 2000),
    (50, 2),
    (50, 30),
    (200, 2),
    (200, 10),
    (200, 200),
    (1000, 10),
]


def stepper(svgd: Any, n: int, d: int, mode: str, kernel: str) -> Callable[[], Any]:
    def model() -> None:
        pyro.sample("x", pyro.distributions.Normal(torch.zeros(d), 1).to_event(1))

    return svgd(model, KERNELS[kernel](), pyro.optim.Adam({"lr": 0.01}), n, 0, mode).step


if __name__ == "__main__":
    print(f"{'':14}", *(f"{' '.join(case):>17}" for case in CASES))
    for n, d in SHAPES:
        ratios = []
        for case in CASES:
            pyro.clear_param_store()
            steps = (stepper(svgd, n, d, *case) for svgd in (SVGD, pyro.infer.SVGD))
            ours, theirs = best_times(*steps, repeats=max(4, min(60, 10**7 // (n * n * d))))
            ratios.append(theirs / ours)
        print(f"{f'n={n} d={d}':14}", *(f"{ratio:17.2f}" for ratio in ratios), flush=True)
