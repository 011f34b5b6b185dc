"""KSD descent."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.inputs import as_count
from stein_ext._util.progress import Progress
from stein_ext._util.run import BackendName, Run
from stein_ext.discrepancies import ksd_squared
from stein_ext.kernels import Kernel, as_kernel
from stein_ext.particles._swarm import Swarm
from stein_ext.types import Model, Sample


def loss_and_gradient(
    x: Tensor, score: Callable[[Tensor], Tensor], kernel: Kernel, backend: BackendName
) -> tuple[float, Tensor]:
    """The V-statistic, and its gradient in the points, through their scores too."""
    with torch.inference_mode(False), torch.enable_grad():
        x = x.detach().clone().requires_grad_()
        scores = score(x)
        if not scores.requires_grad and (scores != scores[0]).any():
            raise ValueError("score must be computed from x by differentiable torch operations")
        loss = ksd_squared(x, scores, kernel, statistic="v", backend=backend, progress=False)
        return loss.item(), torch.autograd.grad(loss, x)[0]


def minimise(objective: Callable[[Tensor], tuple[float, Tensor]], x: Tensor, **options: Any) -> tuple[Tensor, Any]:
    """SciPy's L-BFGS on a tensor: the minimiser, and SciPy's report."""
    from scipy.optimize import fmin_l_bfgs_b  # slow to import

    def as_tensor(flat: np.ndarray) -> Tensor:
        return torch.tensor(flat, dtype=x.dtype, device=x.device).view(x.shape)

    def flat_objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = objective(as_tensor(flat))
        return loss, gradient.cpu().double().numpy().ravel()

    flat, loss, report = fmin_l_bfgs_b(flat_objective, x.cpu().double().numpy().ravel(), **options)
    return as_tensor(flat), report | {"loss": loss}


def ksd_descent(
    x0: Sample,
    score: Model | None = None,
    kernel: Kernel | None = None,
    *,
    steps: int,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """The `(n, d)` particles after at most `steps` iterations of L-BFGS on their squared KSD.

    `x0` is any sample, and `score` must be differentiable. A bounded `Distribution` is unconstrained. A `"median"`
    bandwidth is that of `x0`. The descent stops early where rounding allows no further gain.

    >>> ksd_descent(torch.tensor([[-1.0], [1.0]]), lambda x: 1 - x, IMQ(2.0), steps=50).mean().round()
    tensor(1.)
    """
    Run.of(backend, progress)
    steps, swarm = as_count(steps, "steps", 0), Swarm(x0, score, backend)
    x, scorer = swarm.start.clone(), partial(swarm.scores, keeps_graph=True)
    kernel = as_kernel(kernel).resolved(x, backend=backend)
    if steps == 0:
        return swarm.rows(x)
    swarm.scores(x)  # which checks the model
    # L-BFGS's first step has length 1, so the particles are measured in a power of two near their spread.
    spread = float((x - x.mean(0)).abs().mean())
    unit = 2.0 ** round(math.log2(spread)) if 0 < spread < math.inf else 1.0

    def objective(scaled: Tensor) -> tuple[float, Tensor]:
        loss, gradient = loss_and_gradient(scaled * unit, scorer, kernel, backend)
        return loss * unit**2, gradient.double() * unit**3

    with Progress("KSD descent", progress, steps) as bar:
        options = {"maxiter": steps, "maxfun": 20 * steps, "factr": 0, "pgtol": 0}
        return swarm.rows(minimise(objective, x / unit, callback=lambda _: bar.advance(1), **options)[0] * unit)
