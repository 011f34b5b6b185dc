"""Any sampler whose model is a log density of one point, as BlackJAX's is."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from stein_ext._util.inputs import check_choice
from stein_ext.draws import Draws
from stein_ext.draws.parsing import Reading
from stein_ext.intake.samples import as_draws
from stein_ext.readers.samplers._live import Evaluator, in_jax, in_torch
from stein_ext.readers.samplers._variables import completed
from stein_ext.types import Sample


def from_log_prob(
    x: Sample,
    log_prob: Callable[[Any], Any],
    *,
    chains: bool | None = None,
    names: Iterable[Any] | None = None,
    weights: Any = None,
    divergences: Iterable[int] | None = None,
) -> Draws:
    """The draws `x`, with a model whose `log_prob` maps one unconstrained point to its unnormalised log density.

    It may be written in torch or in JAX, and takes a point in the form that `x` has: an array, a dict or any pytree.
    `x` may also be BlackJAX's stacked states. `chains`, `names`, `weights` and `divergences` are as in `Draws`.

    >>> draws = from_log_prob({"mu": torch.ones(5), "w": torch.zeros(5, 2)}, lambda p: -p["mu"] ** 2 - p["w"].sum())
    >>> draws.names, draws.scores[0]
    (('mu', 'w[0]', 'w[1]'), tensor([-2., -1., -1.]))
    """
    if not callable(log_prob):
        raise TypeError(f"log_prob must be a function of one point, not {type(log_prob).__name__}")
    x = x.position if hasattr(x, "position") and hasattr(x, "logdensity") else x
    check_choice(chains, "chains", (None, True, False))
    draws = as_draws(
        x, None, Reading(chains), needs_scores=False, names=names, weights=weights, divergences=divergences
    )
    draws._check_finite(draws.rows, "x")
    draws = draws._with(rows=draws.rows.detach(), _scores=None)
    return completed(draws, _evaluator(log_prob, draws))


def _evaluator(log_prob: Callable[[Any], Any], draws: Draws) -> Evaluator:
    """In the first library in which one point gives one number that has a gradient."""
    form, row, errors = draws._form, draws.rows[0], []
    libraries = ["torch", "jax"] if "jax" in sys.modules else ["torch"]
    for library in libraries[:: -1 if "jax" in (form.library or "") else 1]:
        try:
            if library == "jax":
                point = sys.modules["jax"].numpy.asarray(row.cpu().numpy())
                shape = sys.modules["jax"].eval_shape(lambda at: log_prob(form.points(at)), point).shape
            else:
                with torch.inference_mode(False), torch.enable_grad():
                    value = log_prob(form.points(row.clone().requires_grad_()))
                if not getattr(value, "requires_grad", False):
                    raise TypeError("its value has no gradient")
                shape = value.shape
        except Exception as error:
            errors.append(error)
            continue
        if np.prod(shape) != 1:
            raise ValueError(f"log_prob must give one number for one point, but gave the shape {tuple(shape)}")
        return in_jax(log_prob, form, point.dtype) if library == "jax" else in_torch(log_prob, form, row)
    shapes = form.shapes if form.is_tree else tuple(form.points(row).shape)
    raise ValueError(
        f"log_prob must be a torch or JAX function of one point, of the shape {shapes}, but failed with "
        f"{type(errors[0]).__name__}: {errors[0]}. If that shape is wrong, pass chains=True or chains=False"
    ) from errors[0]
