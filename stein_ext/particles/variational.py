"""Stein variational gradient descent."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stein_ext._util.inputs import as_count, as_positive
from stein_ext._util.progress import Progress
from stein_ext._util.run import BackendName, Run
from stein_ext._util.warn import warn
from stein_ext.discrepancies import witness
from stein_ext.kernels import Kernel
from stein_ext.particles._arrival import Arrival
from stein_ext.particles._swarm import Swarm
from stein_ext.types import Model, Sample


def svgd(
    x0: Sample,
    score: Model | None = None,
    kernel: Kernel | None = None,
    *,
    steps: int,
    step_size: float = 0.1,
    optimizer: Callable[[list[Tensor]], torch.optim.Optimizer] | None = None,
    callback: Callable[[int, Any], Any] | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Any:
    """Stein variational gradient descent: the particles after `steps` moves along the `witness`.

    `x0` is any sample. If it is a dict of `(n, ...)` tensors, `score` and the result take that form too.
    A `"median"` bandwidth is taken afresh at each step.

    By default the moves follow Adam's rule, so each coordinate travels up to about `step_size` a step, and they shrink
    to zero over the last third. `optimizer` replaces all that: it maps a list of tensors to a torch optimiser.
    `callback(step, particles)` gets a copy after each move, counting from 0, and stops the run by returning true.
    A run that uses up its steps while the particles are still travelling gives a warning.

    >>> start = {"a": torch.tensor([-1.0, 1.0])}
    >>> svgd(start, lambda p: {"a": 3 - p["a"]}, steps=200)["a"].mean().round()
    tensor(3.)
    """
    Run.of(backend, progress)
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function of the step and the particles, not {callback!r}")
    steps, step_size, swarm = (
        as_count(steps, "steps", 0),
        as_positive(step_size, "step_size"),
        Swarm(x0, score, backend),
    )
    optimiser, arrival = _optimiser(optimizer, swarm.parameters), Arrival(swarm.points(), steps)
    has_gradients = torch.is_grad_enabled()

    def find_direction(step: int, rate: float) -> Tensor:
        with torch.set_grad_enabled(has_gradients):  # an optimiser turns them on
            x, scores = swarm.points(), swarm.scores()
        field = witness(x, scores, kernel, backend=backend, progress=False).detach()
        swarm.set_gradients(-field)
        arrival.watch(step, x, scores, rate)
        return field.square().mean()  # SVGD has no loss, but L-BFGS wants one

    with Progress("SVGD", progress, steps) as bar:
        for step in range(steps):
            if optimizer is None:
                optimiser.param_groups[0]["lr"] = step_size * min(1, 3 * (steps - step) / steps)
            optimiser.step(partial(find_direction, step, float(optimiser.param_groups[0].get("lr") or 1)))
            bar.advance(1)
            if callback is not None and callback(step, swarm.copy()):
                return swarm.copy()
    if shortfall := arrival.shortfall(swarm.points()):
        column, sign = shortfall
        warn(
            f"svgd stopped after {steps} steps while still travelling: in {swarm.describe(column)}, {sign}. "
            "Take more steps, start nearer, or suit the step size to the model's scale."
        )
    return swarm.copy()


def _optimiser(make: Any, parameters: list[Tensor]) -> Any:
    if make is None:
        return torch.optim.Adam(parameters, betas=(0.9, 0.99), eps=1e-16)
    optimiser = make(list(parameters)) if callable(make) else None
    if not isinstance(optimiser, torch.optim.Optimizer):
        raise TypeError(
            "optimizer must map the parameters to a torch optimiser, as lambda p: torch.optim.SGD(p, lr=0.1) does; "
            f"got {make!r}"
        )
    if not {id(each) for group in optimiser.param_groups for each in group["params"]} & set(map(id, parameters)):
        raise ValueError("optimizer must optimise the tensors that it is given, or the particles would not move")
    return optimiser
