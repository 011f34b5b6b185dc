"""Stein variational gradient descent."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from stein_ext._util import random as _random
from stein_ext._util.inputs import as_count, as_positive, check_generator
from stein_ext._util.progress import Progress
from stein_ext._util.run import BackendName, Run
from stein_ext._util.warn import warn
from stein_ext.discrepancies import witness
from stein_ext.kernels import Kernel
from stein_ext.particles._arrival import Arrival, NotArrivedError
from stein_ext.particles._flow import State, flow
from stein_ext.particles._langevin import langevin
from stein_ext.particles._swarm import Swarm
from stein_ext.types import Model, Sample

Move = tuple[Tensor, State, float]  # the particles after it; recent ones with their scores; and its relative size
_USUAL_STEP, _JITTER = 0.1, 1e-3
_MOST_PLAIN_COLUMNS, _LANGEVIN_SHARE, _FEWEST_WHOLE_STEPS = 3, 0.6, 100


def svgd(
    x0: Sample,
    score: Model | None = None,
    kernel: Kernel | None = None,
    *,
    steps: int,
    step_size: float | None = None,
    optimizer: Callable[[list[Tensor]], torch.optim.Optimizer] | None = None,
    callback: Callable[[int, Any], Any] | None = None,
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Any:
    """Stein variational gradient descent: the particles after `steps` moves along the `witness`.

    `x0` is any sample. If it is a dict of `(n, ...)` tensors, `score` and the result take that form too.
    A `"median"` bandwidth is taken afresh at each step.

    By default the moves take their sizes from the particles, so the model may have any scale and lie far off. A bounded
    `Distribution` is unconstrained. SVGD loses spread in more than a few dimensions, so there, unless a `kernel` is
    named, the later steps are Langevin moves. Their noise comes from `generator`, or from a fixed seed.

    With a `step_size`, the moves follow Adam's rule, so each coordinate travels up to about that far a step, and they
    shrink to zero over the last third. `optimizer` maps a list of tensors to a torch optimiser, which replaces Adam.
    `callback(step, particles)` gets a copy after each move, counting from 0, and stops the run by returning true.

    If 100 default steps or more end with the particles still travelling, it raises `NotArrivedError`. Other such runs
    give a warning.

    >>> start = {"a": torch.tensor([-1.0, 1.0])}
    >>> svgd(start, lambda p: {"a": 3 - p["a"]}, steps=200)["a"].mean().round()
    tensor(3.)
    """
    Run.of(backend, progress)
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function of the step and the particles, not {callback!r}")
    check_generator(generator)
    steps, step_size = as_count(steps, "steps", 0), None if step_size is None else as_positive(step_size, "step_size")
    swarm = Swarm(x0, score, backend)
    is_default = step_size is None and optimizer is None and len(swarm.start) > 1
    if is_default:
        moves = _default_moves(swarm, kernel, steps, generator, backend)
    else:
        moves = _optimised_moves(swarm, kernel, steps, step_size or _USUAL_STEP, optimizer, backend)
    x, arrival = swarm.start, Arrival(swarm.start, steps)
    with Progress("SVGD", progress, steps) as bar:
        for step, (x, before, rate) in enumerate(moves):
            arrival.watch(step, *before, rate)
            bar.advance(1)
            if callback is not None and callback(step, swarm.as_given(x)):
                return swarm.as_given(x)
    if shortfall := arrival.shortfall(x):
        column, sign = shortfall
        advice = "Take more steps, or start nearer" if is_default else "Take more steps, or leave the step size to svgd"
        message = (
            f"svgd stopped after {steps} steps while still travelling: in {swarm.describe(column)}, {sign}. {advice}."
        )
        if is_default and steps >= _FEWEST_WHOLE_STEPS:
            raise NotArrivedError(message, swarm.as_given(x))
        warn(message)
    return swarm.as_given(x)


def _default_moves(
    swarm: Swarm, kernel: Kernel | None, steps: int, generator: torch.Generator | None, backend: BackendName
) -> Iterator[Move]:
    if not steps:
        return
    x, (n, d), source = swarm.start.double(), swarm.start.shape, generator or torch.Generator().manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        return _random.normal(like.shape, like, source)

    if len(x.unique(dim=0)) < n or not x.std(0).all():  # equal particles would never part
        x = x + _JITTER * noise(x) * torch.where(x.std(0) > 0, x.std(0), x.abs().amax(0).clamp(min=1))
    state = x, swarm.scores(x)
    # A minibatch's noise would heat Langevin moves.
    diffuses = kernel is None and d > _MOST_PLAIN_COLUMNS and torch.equal(state[1], swarm.scores(x))
    later = round(_LANGEVIN_SHARE * steps) if diffuses and steps >= _FEWEST_WHOLE_STEPS else 0
    for last in flow(state, swarm.scores, kernel, steps - later, swarm.start.dtype, backend, is_alone=not later):
        yield last[0], (state := last), 1.0
    for last in langevin(state, swarm.scores, later, noise) if later else ():
        yield last[0], last, 1.0


def _optimised_moves(
    swarm: Swarm, kernel: Kernel | None, steps: int, step_size: float, make: Any, backend: BackendName
) -> Iterator[Move]:
    optimiser, has_gradients, seen = _optimiser(make, swarm.parameters), torch.is_grad_enabled(), list[State]()

    def find_direction() -> Tensor:
        with torch.set_grad_enabled(has_gradients):  # an optimiser turns them on
            swarm.check_scores(scores := swarm.scores(x := swarm.points().clone()))
        field = witness(x, scores, kernel, backend=backend, progress=False).detach()
        swarm.set_gradients(-field)
        seen[:] = [(x, scores)]
        return field.square().mean()  # SVGD has no loss, but L-BFGS wants one

    for step in range(steps):
        if make is None:
            optimiser.param_groups[0]["lr"] = step_size * min(1, 3 * (steps - step) / steps)
        rate = float(optimiser.param_groups[0].get("lr") or 1)
        optimiser.step(find_direction)
        yield swarm.points(), seen[0], rate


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
