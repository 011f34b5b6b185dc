"""`compress` beside goodpoints, if that is installed: python benchmarks/selection.py [POINTS.csv SCORES.csv].

The files, such as those of the Goodwin oscillator's chain, add its first 8,192 rows under IMQ(0.1).
"""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from timing import best_times
from torch import Tensor

import stein_ext as se

M = 64


def peer(kind: str, x: Tensor, scores: Tensor, h: float) -> Callable[[], Any]:
    import jax

    jax.config.update("jax_enable_x64", True)
    from goodpoints.jax import dtc
    from goodpoints.jax.kernel.precond_stein import PrecondSteinKernel
    from goodpoints.jax.kernel.scalar import imq

    kernel = PrecondSteinKernel(imq, np.eye(x.shape[1]), h * h)
    points = kernel.prepare_input(x.numpy(), scores.numpy())
    method = {"equal": dtc.skt, "simplex": dtc.sr, "signed": dtc.sc}[kind]
    return lambda: np.asarray(method(kernel, points, M, seed=0)[0])


def compare(x: Tensor, scores: Tensor, h: float) -> None:
    def ksd(indices: Tensor, weights: Tensor) -> float:
        return (weights @ se.stein_gram(x[indices], scores[indices], se.IMQ(h)) @ weights).sqrt().item()

    for kind in "equal", "simplex", "signed":
        ours = partial(se.compress, x, scores, M, se.IMQ(h), weights=kind)
        line = f"{kind:8} KSD {ksd(*ours()):.4f} in {(seconds := best_times(ours, repeats=5)[0]):.3f} s"
        if importlib.util.find_spec("goodpoints"):
            weights = torch.tensor((theirs := peer(kind, x, scores, h))())  # which also compiles it
            rows, other = weights.nonzero()[:, 0], best_times(theirs, repeats=1)[0]
            line += f"; goodpoints {ksd(rows, weights[rows]):.4f} in {other:.2f} s, {other / seconds:.0f}x"
        print(line, flush=True)


if __name__ == "__main__":
    x = torch.from_numpy(0.3 + 1.2 * np.random.RandomState(3111).standard_normal((4096, 3)))
    compare(x, -x, 6**0.5)
    if sys.argv[1:]:
        compare(*(se.read_text(path)[:8192] for path in sys.argv[1:]), 0.1)
