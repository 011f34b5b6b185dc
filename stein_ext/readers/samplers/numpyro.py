"""NumPyro's MCMC and SVI."""

from collections import OrderedDict
from functools import partial
from typing import Any

import numpy as np

from stein_ext._util import trees
from stein_ext._util.random import draw_seed
from stein_ext.draws import Draws
from stein_ext.draws.form import Form
from stein_ext.readers.samplers import _variables
from stein_ext.readers.samplers._live import in_jax, mapped_in_jax
from stein_ext.readers.samplers._variables import FIT_DRAWS, Variable, completed, side_by_side


def from_numpyro(mcmc: Any, fit: Any = None, *arguments: Any, **options: Any) -> Draws:
    """The draws of `mcmc`, a finished `MCMC`, on the unconstrained scale and with its model.

    For a variational fit, pass the `SVI` in its place. `fit` is then what its `run` returned, or those parameters, and
    `arguments` and `options` are the model's. A subsampled plate counts with all its data.

    >>> import jax, numpyro
    >>> from numpyro.infer import MCMC, NUTS
    >>> model = lambda: numpyro.sample("sigma", numpyro.distributions.Exponential(1.0))
    >>> mcmc = MCMC(NUTS(model), num_warmup=20, num_samples=20, progress_bar=False)
    >>> mcmc.run(jax.random.key(0))
    >>> from_numpyro(mcmc).names
    ('log sigma',)
    """
    from numpyro import infer

    if isinstance(mcmc, infer.SVI):
        return _variables.with_a_spread(_of_svi(mcmc, fit, arguments, mcmc.static_kwargs | options))
    if not isinstance(mcmc, infer.MCMC):
        raise TypeError(
            f"pass NumPyro's MCMC, or its SVI with the result and the model's arguments, not a {type(mcmc).__name__}"
        )
    if fit is not None or arguments or options:
        raise TypeError("an MCMC holds its model's arguments, so pass it alone")
    if mcmc.last_state is None:
        raise ValueError("the MCMC has no draws: call its run method first")
    samples, kernel = mcmc.get_samples(group_by_chain=True), mcmc.sampler
    if isinstance(kernel, infer.HMCECS):
        raise ValueError(
            "HMCECS samples its subsamples' indices too, so its model is not the posterior of the parameters. To check "
            "them against all the data, pass their unconstrained draws and that log density to from_log_prob"
        )
    divergent = mcmc.get_extra_fields(group_by_chain=True).get("diverging")
    is_forward = getattr(getattr(kernel, "inner_kernel", kernel), "_forward_mode_differentiation", False)
    if (model := getattr(kernel, "model", None) or getattr(kernel, "_model", None)) is not None:
        return _of_model(model, mcmc._args, mcmc._kwargs, samples, is_forward, divergent)
    skeleton, leaves = trees.taken_apart(samples)  # it was given a potential, and so works on the whole space
    draws = side_by_side([Variable(name or "x", "", np.array(leaf)) for name, leaf in leaves.items()])
    form = Form(None, {name: leaf.shape[2:] for name, leaf in leaves.items()}, skeleton)
    potential, dtype = kernel._potential_fn, draws.rows.numpy().dtype
    evaluate = in_jax(lambda point: -potential(point), form, dtype, is_forward)
    return completed(draws, evaluate, constrain=form.points, divergent=divergent)


def _of_svi(svi: Any, fit: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Draws:
    import jax
    from numpyro import handlers, infer

    if not isinstance(parameters := getattr(fit, "params", fit), dict):
        raise TypeError("an SVI holds no fit: call from_numpyro(svi, result, ...) with the model's arguments")
    key, guide = jax.random.PRNGKey(draw_seed(None) % 2**31), svi.guide
    if isinstance(guide, infer.autoguide.AutoLaplaceApproximation):  # which itself gives only the mode
        samples = guide.sample_posterior(key, parameters, *arguments, sample_shape=(FIT_DRAWS,), **options)
    else:
        draw = partial(_trace, handlers.substitute(_on_all_data(guide), data=parameters), arguments, options)
        keys = jax.random.split(key, FIT_DRAWS)
        samples = mapped_in_jax(lambda key: {name: site["value"] for name, site in _latent(draw(key)).items()})(keys)
    model = handlers.substitute(_on_all_data(svi.model), data=parameters)
    return _of_model(model, arguments, options, {name: each[None] for name, each in samples.items()}, False, None)


def _on_all_data(model: Any) -> Any:
    import jax
    from numpyro import handlers

    def whole(site: dict[str, Any]) -> Any:
        if site["type"] == "plate" and site["value"] is None:
            site["args"] = (size := site["args"][0]), size
            return jax.numpy.arange(size)
        return None

    return handlers.substitute(model, substitute_fn=whole)


def _trace(model: Any, arguments: tuple[Any, ...], options: dict[str, Any], key: Any = 0) -> dict[str, Any]:
    from numpyro import handlers

    return handlers.trace(handlers.seed(model, key)).get_trace(*arguments, **options)


def _latent(trace: dict[str, Any]) -> dict[str, Any]:
    return {name: site for name, site in trace.items() if site["type"] == "sample" and not site["is_observed"]}


def _of_model(
    model: Any, arguments: tuple[Any, ...], options: dict[str, Any], samples: Any, is_forward: bool, divergent: Any
) -> Draws:
    import jax
    from numpyro import handlers, infer
    from numpyro.infer import util

    # From a draw, since an improper prior cannot be sampled, and a random start may have no mass.
    first = {name: values[0, 0] for name, values in samples.items()}
    sites = _latent(_trace(handlers.substitute(model, data=first), arguments, options))
    discrete = [name for name, site in sites.items() if site["fn"].support.is_discrete]
    _variables.refuse_discrete([name for name in discrete if name in samples])
    scales = {name: _variables.scale_of(site["fn"].support) for name, site in sites.items() if name not in discrete}
    _variables.refuse_missing([name for name in scales if name not in samples], "keep every latent site")
    # NumPyro's own potential, which sums out the discrete sites that were not sampled.
    potential = util.initialize_model(
        jax.random.PRNGKey(0),
        model,
        init_strategy=infer.init_to_value(values=first),
        model_args=arguments,
        model_kwargs=options,
        validate_grad=False,
    ).potential_fn
    seeded, shape = handlers.seed(model, 0), next(iter(samples.values())).shape[:2]
    pooled = {name: np.reshape(samples[name], (np.prod(shape), *samples[name].shape[2:])) for name in scales}
    points = mapped_in_jax(partial(util.unconstrain_fn, seeded, arguments, options))(pooled) if scales else {}
    variables = [Variable(name, scales[name], points[name].reshape(shape + points[name].shape[1:])) for name in scales]
    draws, form = side_by_side(variables), _variables.form_of(variables)

    def constrain(row: Any) -> Any:
        values = util.constrain_fn(handlers.seed(model, 0), arguments, options, form.points(row), not discrete)
        return OrderedDict(values)  # JAX would sort a dict

    evaluate = in_jax(lambda point: -potential(point), form, draws.rows.numpy().dtype, is_forward)
    return completed(draws, evaluate, constrain=mapped_in_jax(constrain), divergent=divergent)
