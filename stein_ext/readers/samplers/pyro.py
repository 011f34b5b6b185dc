"""Pyro's MCMC."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stein_ext.draws import Draws
from stein_ext.readers.samplers._variables import Variable, as_draws, refuse_discrete, scale_of


def from_pyro(mcmc: Any) -> Draws:
    """The draws of `mcmc`, a finished `MCMC`, on the unconstrained scale, where its model gives the gradients.

    >>> import pyro
    >>> from pyro.infer import MCMC, NUTS
    >>> model = lambda: pyro.sample("sigma", pyro.distributions.Exponential(1.0))
    >>> mcmc = MCMC(NUTS(model), num_samples=20, disable_progbar=True)
    >>> mcmc.run()
    >>> from_pyro(mcmc).names
    ('log sigma',)
    """
    import pyro
    from pyro.infer.mcmc.util import initialize_model

    if not isinstance(mcmc, pyro.infer.MCMC):
        raise TypeError(f"mcmc must be Pyro's MCMC object, not a {type(mcmc).__name__}")
    if mcmc._samples is None:
        raise ValueError("the MCMC has no draws: call its run method first")
    samples, kernel = mcmc.get_samples(group_by_chain=True), mcmc.kernel
    potential, transforms, scales = kernel.potential_fn, mcmc.transforms or {}, {}
    if kernel.model is not None:
        with torch.random.fork_rng([]):  # tracing the model draws from it
            # Pyro's own potential, which sums out discrete sites. A chain in another process leaves none behind.
            _, potential, transforms, trace = initialize_model(
                kernel.model,
                mcmc._args,
                mcmc._kwargs,
                mcmc.transforms or None,
                getattr(kernel, "_max_plate_nesting", None),
            )
        scales = {name: scale_of(trace.nodes[name]["fn"].support) for name in trace.nodes if name in samples}
    refuse_discrete([name for name, values in samples.items() if not values.is_floating_point()])
    names = list(scales or samples)
    chains, n = samples[names[0]].shape[:2]
    points, scores = [], []
    with torch.inference_mode(False), torch.enable_grad():
        for index in np.ndindex(chains, n):
            draw = {name: samples[name][index].clone() for name in names}
            point = {
                name: (transforms[name](value) if name in transforms else value).detach().requires_grad_()
                for name, value in draw.items()
            }
            points.append([value.detach() for value in point.values()])
            scores.append(torch.autograd.grad(-potential(point), list(point.values()), materialize_grads=True))

    def stacked(rows: Sequence[Sequence[Tensor]], k: int) -> Tensor:
        return torch.stack([row[k] for row in rows]).unflatten(0, (chains, n))

    draws = as_draws(
        [Variable(name, scales.get(name, ""), stacked(points, k), stacked(scores, k)) for k, name in enumerate(names)]
    )
    counts = [len(each["divergences"]) for each in mcmc._diagnostics if each and "divergences" in each]
    return Draws(draws, divergences=counts) if len(counts) == chains else draws
