"""Pyro's MCMC and SVI."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stein_ext.draws import Draws
from stein_ext.readers.samplers import _variables
from stein_ext.readers.samplers._live import in_torch
from stein_ext.readers.samplers._variables import FIT_DRAWS, Variable, completed, side_by_side

Samples = dict[str, Tensor]


def from_pyro(mcmc: Any, *arguments: Any, **options: Any) -> Draws:
    """The draws of `mcmc`, a finished `MCMC`, on the unconstrained scale and with its model.

    For a variational fit, pass the `SVI` in its place, with the model's `arguments` and `options`.

    >>> import pyro
    >>> from pyro.infer import MCMC, NUTS
    >>> model = lambda: pyro.sample("sigma", pyro.distributions.Exponential(1.0))
    >>> mcmc = MCMC(NUTS(model), num_samples=20, disable_progbar=True)
    >>> mcmc.run()
    >>> from_pyro(mcmc).names
    ('log sigma',)
    """
    import pyro

    if isinstance(mcmc, pyro.infer.SVI):
        with pyro.validation_enabled(False):
            return _variables.with_a_spread(_of_svi(mcmc, arguments, options))
    if not isinstance(mcmc, pyro.infer.MCMC):
        raise TypeError(f"pass Pyro's MCMC, or its SVI with the model's arguments, not a {type(mcmc).__name__}")
    if arguments or options:
        raise TypeError("an MCMC holds its model's arguments, so pass it alone")
    if mcmc._samples is None:
        raise ValueError("the MCMC has no draws: call its run method first")
    samples, kernel, transforms = mcmc.get_samples(group_by_chain=True), mcmc.kernel, mcmc.transforms or {}
    _variables.refuse_discrete([name for name, values in samples.items() if not values.is_floating_point()])
    with pyro.validation_enabled(False), torch.random.fork_rng([]):  # as it was sampled; and tracing draws
        if kernel.model is None:
            _variables.refuse_missing([name for name in kernel.initial_params if name not in samples], _KEEP_ALL)
            draws = _of_potential(kernel.potential_fn, transforms, samples, {})
        else:
            model, nesting = partial(kernel.model, *mcmc._args, **mcmc._kwargs), vars(kernel).get("_max_plate_nesting")
            draws = _of_model(model, samples, mcmc.transforms, nesting)
    counts = [len(each["divergences"]) for each in mcmc._diagnostics if each and "divergences" in each]
    return Draws(draws, divergences=counts) if len(counts) == len(draws.lengths) else draws


_KEEP_ALL = "sample again without save_params"


def _of_svi(svi: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Draws:
    import pyro

    guide = svi.guide
    if hasattr(guide, "laplace_approximation"):  # which itself gives only the mode
        guide = guide.laplace_approximation(*arguments, **options)
    # The store is global, and the next fit will change it.
    fitted = {name: value.detach().clone() for name, value in pyro.get_param_store().items()}
    model, draw = pyro.poutine.substitute(partial(svi.model, *arguments, **options), fitted), pyro.poutine.trace(guide)
    with torch.no_grad():
        points = []
        for _ in range(FIT_DRAWS):
            sites = _latent(draw.get_trace(*arguments, **options))
            points.append(
                {name: site["value"] for name, site in sites.items() if not site["infer"].get("is_auxiliary")}
            )
    samples = {name: torch.stack([point[name] for point in points])[None] for name in points[0]}
    _variables.refuse_discrete([name for name, values in samples.items() if not values.is_floating_point()])
    return _of_model(model, samples, None, None)


def _latent(trace: Any) -> dict[str, Any]:
    from pyro.poutine.util import site_is_subsample

    sites = dict(trace.iter_stochastic_nodes())
    for name, site in sites.items():
        if site_is_subsample(site) and len(site["value"]) < site["fn"].size:
            raise ValueError(
                f"the plate {name!r} is subsampled, so the model gives only one batch's scores: pass arguments with "
                "which it takes all its data, such as a subsample_size of None"
            )
    return {name: site for name, site in sites.items() if not site_is_subsample(site)}


def _of_model(model: Callable[[], Any], samples: Samples, transforms: Any, nesting: int | None) -> Draws:
    from pyro import poutine
    from pyro.infer.autoguide.initialization import InitMessenger, init_to_value
    from pyro.infer.mcmc.util import _guess_max_plate_nesting, initialize_model
    from torch.distributions import biject_to

    # From a draw, since an improper prior cannot be sampled.
    start = init_to_value(values={name: values[0, 0] for name, values in samples.items()})
    sites = _latent(poutine.trace(started := InitMessenger(start)(model)).get_trace())
    supports = {name: site["fn"].support for name, site in sites.items() if not site["fn"].has_enumerate_support}
    _variables.refuse_missing([name for name in supports if name not in samples], _KEEP_ALL)
    nesting = _guess_max_plate_nesting(started, (), {}) if nesting is None else nesting
    # Pyro's own potential, which sums out discrete sites. A chain in another process leaves none behind.
    _, potential, transforms, _ = initialize_model(
        model, (), {}, transforms or None, nesting, init_strategy=start, initial_params={}
    )
    samples, scales = {name: samples[name] for name in supports}, {}
    for name, support in supports.items():
        if name in transforms and torch.allclose(transforms[name](x := samples[name]), biject_to(support).inv(x)):
            scales[name] = _variables.scale_of(support)
    return _of_potential(potential, transforms, samples, scales)


def _of_potential(potential: Any, transforms: dict[str, Any], samples: Samples, scales: dict[str, str]) -> Draws:
    import pyro

    variables = []
    for name, values in samples.items():
        free = (transforms[name](values) if name in transforms else values).detach()
        found = _variables.scale_between(free.cpu().numpy(), values.detach().cpu().numpy())
        variables.append(Variable(name, scales.get(name, found), free))
    draws, form = side_by_side(variables), _variables.form_of(variables)

    def log_density(point: Samples) -> Tensor:
        with pyro.validation_enabled(False):
            return -potential(point)

    def constrain(rows: Tensor) -> Samples:
        points = form.points(rows.to(draws.rows))
        return {name: transforms[name].inv(z) if name in transforms else z for name, z in points.items()}

    return completed(draws, in_torch(log_density, form, draws.rows), constrain=constrain)
