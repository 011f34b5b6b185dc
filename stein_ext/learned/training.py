"""Trains one critic, or a batch of them at once, and keeps each at its best step."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from stein_ext._util import random as _random
from stein_ext._util.progress import Progress
from stein_ext._util.spacing import lower_median
from stein_ext.learned.critics import MLPCritic, Units
from stein_ext.learned.operators import Trace, operator_and_field

Objective = Literal["mean", "ratio"]
_VALIDATIONS = 20


@dataclass(frozen=True)
class Recipe:
    steps: int = 200
    batch_size: int = 200
    learning_rate: float = 1e-2
    objective: Objective = "mean"
    trace: Trace = "exact"


class TrainingCurves(NamedTuple):
    """How a critic's training went. The critic kept is the one with the largest `validation_t`."""

    objective: Tensor  # the penalised objective on the minibatch of each step
    validation_steps: Tensor
    validation_t: Tensor


def t_statistic(values: Tensor) -> Tensor:
    """√n · mean / std along the last dimension."""
    values = values.double()
    return values.shape[-1] ** 0.5 * values.mean(-1) / values.std(-1)


def train(
    critic: nn.Module,
    training: tuple[Tensor, Tensor],
    validation: tuple[Tensor, Tensor],
    units: Units,
    penalty: float,
    recipe: Recipe,
    generator: torch.Generator | None,
    progress: Progress,
) -> TrainingCurves:
    """Each pair is points and scores, `(*batch, n, d)`. Every tensor in the critic starts with `batch`."""
    x, scores = (part.contiguous() for part in training)  # or index_select copies them at every step
    validates = validation[0].numel() > 0
    parameters = [parameter for parameter in critic.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError("critic has no parameters to train; stein_identity_test takes a fixed one")
    optimiser = torch.optim.Adam(parameters, recipe.learning_rate, maximize=True, foreach=True)
    unit = lower_median(units.score, -1)  # dividing by it keeps Adam's epsilon negligible at any scale
    weights = (units.balance * unit[..., None]).reciprocal()
    state = [*critic.parameters(), *critic.buffers()]
    best_state, best = [tensor.detach().clone() for tensor in state], x.new_full(x.shape[:-2], -torch.inf).double()
    objectives, checked, validations = [], [], []
    batches: list[Tensor] = []
    for step in range(1, recipe.steps + 1):
        if not batches:
            order = _random.permutation(x.shape[-2], x, generator)
            batches = list(order.tensor_split(max(1, len(order) // recipe.batch_size)))
        rows = batches.pop()
        batch = x.index_select(-2, rows), scores.index_select(-2, rows)
        values, field = operator_and_field(*batch, critic.train(), recipe.trace, generator)
        values = values / unit / unit
        gain = values.mean(-1) if recipe.objective == "mean" else values.mean(-1) / values.std(-1)
        objective = gain - penalty * (field * weights).square().sum(-1).mean(-1)
        gradients = torch.autograd.grad(objective.sum(), parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        # The last third of the steps shrink, so that the minibatches' noise settles.
        optimiser.param_groups[0]["lr"] = recipe.learning_rate * min(1, 3 * (recipe.steps + 1 - step) / recipe.steps)
        optimiser.step()
        objectives.append(objective.detach())
        progress.advance(1)
        if step % max(1, recipe.steps // _VALIDATIONS) and step < recipe.steps:
            continue
        with torch.no_grad():
            if validates:
                values = operator_and_field(*validation, critic.eval(), recipe.trace, generator)[0]
            if not (values.isfinite().all() and objective.isfinite().all()):
                raise ValueError(f"the critic's training diverged by step {step}: lower learning_rate")
            checked.append(step)
            validations.append(t_statistic(values) if validates else torch.full_like(best, torch.nan))
            # With no t, for want of validation rows or of any variance, the latest step is kept.
            better = (validations[-1] > best) | (best == -torch.inf)
            best = torch.where(better, validations[-1].nan_to_num(-torch.inf, -torch.inf, -torch.inf), best)
            for kept, tensor in zip(best_state, state, strict=True):
                kept.copy_(torch.where(better.view(better.shape + (1,) * (tensor.ndim - better.ndim)), tensor, kept))
    with torch.no_grad():
        for kept, tensor in zip(best_state, state, strict=True):
            tensor.copy_(kept)
        if isinstance(critic, MLPCritic) and recipe.objective == "mean":
            # t ignores the critic's size, so the step kept may be far from the best size. That has a closed form.
            values, field = operator_and_field(x, scores, critic)
            size = (values / unit / unit).mean(-1) / (2 * penalty * (field * weights).square().sum(-1).mean(-1))
            critic.output_scale *= torch.where((size > 0) & size.isfinite(), size, 1)[..., None, None]
    optimiser.zero_grad()
    scale = unit.double() ** 2 if recipe.objective == "mean" else 1
    return TrainingCurves(
        torch.stack(objectives, -1).double() * scale, torch.tensor(checked), torch.stack(validations, -1)
    )
