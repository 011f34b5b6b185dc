"""emcee's ensemble sampler."""

from typing import Any

import numpy as np

from stein_ext._util.inputs import as_count
from stein_ext.draws import Draws
from stein_ext.models import is_model
from stein_ext.readers.samplers._variables import completed
from stein_ext.types import Model


def from_emcee(sampler: Any, score: Model, *, discard: int | None = None, thin: int = 1) -> Draws:
    """Each walker as a chain. emcee knows no gradients, so `score` is the model, as for any other function here.

    It also has no warm-up of its own. The first `discard` steps are dropped: by default, the first half.

    `sampler` is an `EnsembleSampler` that has run. Of the other steps, one in every `thin` is kept.

    >>> import emcee
    >>> sampler = emcee.EnsembleSampler(8, 2, lambda x: -x @ x / 2)
    >>> state = sampler.run_mcmc(torch.randn(8, 2).numpy(), 100)
    >>> from_emcee(sampler, torch.neg).x.shape
    torch.Size([8, 50, 2])
    """
    if not hasattr(sampler, "get_chain"):
        raise TypeError(f"sampler must be emcee's EnsembleSampler, or its backend, not a {type(sampler).__name__}")
    if not is_model(score):
        raise TypeError("score must be a function or a model: emcee stores no gradients. See score_from_log_prob")
    steps = int(sampler.iteration)
    discard = steps // 2 if discard is None else as_count(discard, "discard", 0)
    if discard + (thin := as_count(thin, "thin")) > steps:
        raise ValueError(f"the sampler has run {steps:,} steps, and discard={discard:,} leaves none")
    x = sampler.get_chain(discard=discard, thin=thin).swapaxes(0, 1).copy()
    return completed(Draws(x, score, _names(getattr(sampler, "parameter_names", None), x.shape[2])))


def _names(places: dict[str, Any] | None, d: int) -> tuple[str, ...] | None:
    if not places:
        return None
    names = [""] * d
    for name, columns in places.items():
        for index, column in enumerate(np.atleast_1d(columns)):
            names[column] = f"{name}[{index}]" if np.ndim(columns) else name
    return tuple(names)
