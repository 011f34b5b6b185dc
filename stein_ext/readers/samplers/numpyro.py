"""NumPyro's MCMC."""

from functools import partial
from typing import Any

import numpy as np

from stein_ext.draws import Draws
from stein_ext.readers.samplers._variables import Variable, as_draws, refuse_discrete, scale_of

_DRAWS_AT_ONCE = 64  # each holds the model's whole data


def from_numpyro(mcmc: Any) -> Draws:
    """The draws of `mcmc`, a finished `MCMC`, on the unconstrained scale, where its model gives the gradients.

    >>> import jax, numpyro
    >>> from numpyro.infer import MCMC, NUTS
    >>> model = lambda: numpyro.sample("sigma", numpyro.distributions.Exponential(1.0))
    >>> mcmc = MCMC(NUTS(model), num_warmup=20, num_samples=20, progress_bar=False)
    >>> mcmc.run(jax.random.key(0))
    >>> from_numpyro(mcmc).names
    ('log sigma',)
    """
    import jax
    from numpyro import handlers, infer
    from numpyro.infer import util

    if not isinstance(mcmc, infer.MCMC):
        raise TypeError(f"mcmc must be NumPyro's MCMC object, not a {type(mcmc).__name__}")
    if mcmc.last_state is None:
        raise ValueError("the MCMC has no draws: call its run method first")
    samples, kernel = mcmc.get_samples(group_by_chain=True), mcmc.sampler
    model, arguments, options = (
        getattr(kernel, "model", None) or getattr(kernel, "_model", None),
        mcmc._args,
        mcmc._kwargs,
    )
    scales: dict[str, str] = {}
    if model is None:  # it was given a potential, and so works on the whole space
        potential, unconstrain = kernel._potential_fn, lambda point: point
    else:
        sites = handlers.trace(handlers.seed(model, 0)).get_trace(*arguments, **options)
        latent = {
            name: site["fn"].support
            for name, site in sites.items()
            if site["type"] == "sample" and not site["is_observed"]
        }
        discrete = [name for name, support in latent.items() if support.is_discrete]
        refuse_discrete([name for name in discrete if name in samples])
        scales = {name: scale_of(support) for name, support in latent.items() if name not in discrete}
        samples = {name: samples[name] for name in scales}
        # NumPyro's own potential, which sums out the discrete sites that were not sampled.
        potential = util.initialize_model(
            jax.random.PRNGKey(0), model, model_args=arguments, model_kwargs=options
        ).potential_fn
        unconstrain = partial(util.unconstrain_fn, handlers.seed(model, 0), arguments, options)

    def evaluate(draw: Any) -> Any:
        point = unconstrain(draw)
        return point, jax.grad(lambda point: -potential(point))(point)

    results = jax.lax.map(lambda chain: jax.lax.map(evaluate, chain, batch_size=_DRAWS_AT_ONCE), samples)
    points, scores = (each if isinstance(each, dict) else {"x": each} for each in results)
    variables = [
        Variable(name, scales.get(name, ""), np.array(points[name]), np.array(scores[name]))
        for name in scales or points
    ]
    return as_draws(variables, mcmc.get_extra_fields(group_by_chain=True).get("diverging"))
