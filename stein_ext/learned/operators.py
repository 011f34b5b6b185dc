"""The Stein operator of a critic, and the learned Stein discrepancy that averages it."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from stein_ext._util import random as _random
from stein_ext._util.autograd import with_autograd
from stein_ext._util.inputs import as_number, check_choice, check_generator
from stein_ext._util.run import BackendName, Run
from stein_ext.draws import Draws
from stein_ext.intake import relative_weights, scored
from stein_ext.learned.critics import Critic
from stein_ext.types import Sample, Score

Trace = Literal["exact", "hutchinson"]
Field = Callable[[Tensor], Tensor]


def stein_operator(
    x: Sample,
    score: Score | None = None,
    critic: Field | None = None,
    *,
    trace: Trace = "exact",
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """sᵀf + div f at each row of `x`, as `(n,)`. Under the model, its mean is zero for any critic f.

    `critic` maps `(n, d)` to `(n, d)`, row by row. The package's own critics have their divergence
    in closed form. For another, `"exact"` takes d backward passes, and `"hutchinson"` takes one for
    an unbiased estimate. The result is differentiable in `x`, the model and the critic.

    >>> stein_operator([[1.0, 2.0]], torch.neg, lambda x: x)
    tensor([-3.], dtype=torch.float64)
    """
    return _evaluate(x, score, critic, trace, generator, backend)[1]


def lsd(
    x: Sample,
    score: Score | None = None,
    critic: Field | None = None,
    *,
    penalty: float = 0.0,
    trace: Trace = "exact",
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """The learned Stein discrepancy, mean[sᵀf + div f] - penalty · mean |f|², as a differentiable scalar.

    Maximise it over the critic with a penalty, and minimise it over the model.

    `penalty` is a number, zero or more.

    >>> lsd([[1.0], [3.0]], torch.neg, lambda x: x).item()
    -4.0
    """
    if (penalty := as_number(penalty, "penalty")) < 0:
        raise ValueError(f"penalty must not be negative, but is {penalty}")
    draws, values, field = _evaluate(x, score, critic, trace, generator, backend)
    values = values - penalty * field.square().sum(-1) if penalty else values
    return (values if (weights := relative_weights(draws)) is None else values * weights.to(values.dtype)).mean()


def _evaluate(
    x: Any, score: Any, critic: Any, trace: Trace, generator: torch.Generator | None, backend: BackendName
) -> tuple[Draws, Tensor, Tensor]:
    check_critic_options(critic, trace, generator)
    draws = scored(x, score, Run.of(backend))
    return draws, *operator_and_field(draws.rows, draws.scores, critic, trace, generator)


def check_critic_options(critic: Any, trace: Any, generator: Any) -> Field:
    check_choice(trace, "trace", ("exact", "hutchinson"))
    check_generator(generator)
    if not callable(critic):
        raise TypeError(f"critic must be a callable from (n, d) to (n, d), not {critic!r}")
    return critic


def operator_and_field(
    x: Tensor, scores: Tensor, critic: Field, trace: Trace = "exact", generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    """sᵀf + div f, and f."""
    if isinstance(critic, torch.nn.Module):
        for parameter in [*critic.parameters(), *critic.buffers()][:1]:
            if parameter.is_floating_point() and (parameter.dtype, parameter.device) != (x.dtype, x.device):
                raise ValueError(
                    f"critic is {parameter.dtype} on {parameter.device}, but x is {x.dtype} on {x.device}: "
                    "convert one with .to()"
                )
    if isinstance(critic, Critic):
        if (centre := getattr(critic, "centre", x)).shape[-1] != x.shape[-1]:
            raise ValueError(f"critic has d = {centre.shape[-1]}, but x has shape {tuple(x.shape)}")
        field, divergence = critic.value_and_divergence(x)
        _check_field(field, x)
    else:
        field, divergence = with_autograd(lambda points: _by_autograd(critic, points, trace, generator), x)
    return (scores * field).sum(-1) + divergence, field


def _check_field(field: Any, x: Tensor) -> None:
    if not isinstance(field, Tensor) or field.shape != x.shape:
        got = f"shape {tuple(field.shape)}" if isinstance(field, Tensor) else f"a {type(field).__name__}"
        raise ValueError(f"critic must return a tensor of x's shape, {tuple(x.shape)}, but returned {got}")


def _by_autograd(critic: Field, x: Tensor, trace: Trace, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    def checked(points: Tensor) -> Tensor:
        field = critic(points.clone())
        _check_field(field, points)
        if not field.requires_grad and (field != field[:1]).any():
            raise ValueError("critic must be computed from x by differentiable torch operations")
        return field

    field, pull_back = torch.func.vjp(checked, x)[:2]
    if trace == "hutchinson":
        probe = _random.signs(x.shape, field, generator)
        return field, (pull_back(probe)[0] * probe).sum(-1)
    divergence = torch.zeros_like(x[..., 0])
    for k in range(x.shape[-1]):
        axis = field.new_zeros(x.shape[-1])
        axis[k] = 1
        divergence = divergence + pull_back(axis.expand_as(field))[0][..., k]
    return field, divergence
