"""PyMC: any of its samplers, and its variational fits."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from stein_ext._util.random import draw_seed
from stein_ext.draws import Draws
from stein_ext.readers.samplers import _variables
from stein_ext.readers.samplers._live import one_by_one
from stein_ext.readers.samplers._variables import FIT_DRAWS, Variable, completed, side_by_side
from stein_ext.readers.samplers.arviz import PYMC_SCALES, by_chain, coordinates_of, divergent_draws, group_of

_UNWRAPPED = "unwrapped"


def from_pymc(trace: Any, model: Any = None) -> Draws:
    """The draws in `trace`: the result of `pm.sample`, with any sampler, or the approximation from `pm.fit`.

    The draws are mapped back to the unconstrained scale, where `model` gives the gradients. It defaults to the
    approximation's own, or to that of the enclosing `with` block. A `Minibatch` counts with all its data.

    >>> import pymc as pm
    >>> with pm.Model() as model:
    ...     sigma = pm.Exponential("sigma", 1.0)
    ...     trace = pm.sample(200, chains=1, progressbar=False)
    >>> from_pymc(trace, model).names
    ('log sigma',)
    """
    import pymc

    if isinstance(trace, pymc.variational.Approximation):
        model = model or trace.model
        with trace.model:
            trace = trace.sample(FIT_DRAWS, random_seed=draw_seed(None) % 2**31)
    if (model := model or pymc.Model.get_context(error_if_none=False)) is None:
        raise TypeError("from_pymc needs the model: pass it, or call from within its `with` block")
    _variables.refuse_discrete([model.values_to_rvs[value].name for value in model.discrete_value_vars])
    if isinstance(trace, pymc.backends.base.MultiTrace):
        trace = pymc.to_inference_data(trace, model=model)
    if (posterior := group_of(trace, "posterior")) is None:
        raise TypeError(f"trace must be what pm.sample or pm.fit returned, not this {type(trace).__name__}")
    missing = [each.name for each in model.free_RVs if each.name not in posterior]
    _variables.refuse_missing(missing, "pass the trace's own model, and sample without var_names")
    model = _on_the_traces_data(model, trace)
    variables, centres = _unconstrained(model, posterior)
    draws = side_by_side(variables)
    evaluate, constrain = _on_rows(model, variables, centres)
    known: Any = {"coordinates": coordinates_of(posterior), "divergent": divergent_draws(trace)}
    return completed(draws, lambda rows: one_by_one(evaluate, _array(rows)), constrain=constrain, **known)


def _array(rows: Tensor) -> np.ndarray:
    return np.array(rows.detach().cpu().numpy(), float, order="C")


def _on_the_traces_data(model: Any, trace: Any) -> Any:
    from pymc.backends.arviz import find_constants, find_observations
    from pymc.data import MinibatchOp
    from pymc.model.transform.basic import remove_minibatched_nodes

    in_batches = any(each.owner and isinstance(each.owner.op, MinibatchOp) for each in _ancestors(model.observed_RVs))
    in_batches |= any(type(each.owner.op).__name__ == "MinibatchRandomVariable" for each in model.observed_RVs)
    groups = {"constant_data": find_constants(model), "observed_data": {} if in_batches else find_observations(model)}
    for group, values in groups.items():
        stored = group_of(trace, group)
        for name in values.keys() & set(() if stored is None else stored):
            then, now = (np.ma.filled(each, 0).ravel() for each in (stored[name].values, np.asarray(values[name])))
            if not np.array_equal(then, now, equal_nan=then.dtype.kind == "f"):
                raise ValueError(
                    f"the model's data for {name!r} are not those of the trace, as after pm.set_data: set them back "
                    f"to those in trace.{group}"
                )
    return remove_minibatched_nodes(model) if in_batches else model


def _ancestors(outputs: list[Any]) -> Any:
    import pytensor

    return pytensor.graph.ancestors(outputs)


def _unconstrained(model: Any, posterior: Any) -> tuple[list[Variable], dict[str, np.ndarray]]:
    """And each angle's mean direction, about which its circle is opened onto the whole line."""
    from pytensor.graph.replace import clone_replace

    # A bound may depend on other variables, so all are mapped together.
    latent = [model.values_to_rvs[value] for value in model.value_vars]
    inputs, transforms = [each.type() for each in latent], [model.rvs_to_transforms[each] for each in latent]
    forward = [
        each if to is None else to.forward(each, *each.owner.inputs)
        for each, to in zip(latent, transforms, strict=True)
    ]
    forward = clone_replace(forward, dict(zip(latent, inputs, strict=True)))
    unconstrain, arrays = _compiled(model, inputs, forward), [by_chain(posterior[each.name]).values for each in latent]
    shape, coordinates, variables, centres = arrays[0].shape[:2], coordinates_of(posterior), [], {}
    points = [unconstrain(*(each[index] for each in arrays)) for index in np.ndindex(shape)]
    for each, to, values in zip(latent, transforms, zip(*points, strict=True), strict=True):
        free, scale = (
            np.reshape(values, shape + values[0].shape),
            "" if to is None else PYMC_SCALES.get(to.name, to.name),
        )
        if scale == "circular":
            centres[each.name] = centre = np.angle(np.exp(1j * free).mean((0, 1)))
            turns = np.angle(np.exp(1j * (free - centre))) / math.pi
            free, scale = centre + math.pi * np.arctanh(turns.clip(1e-12 - 1, 1 - 1e-12)), _UNWRAPPED
        variables.append(Variable(each.name, scale, free, list(coordinates[each.name].values())))
    return variables, centres


def _compiled(model: Any, inputs: list[Any], outputs: list[Any]) -> Any:
    import pymc

    options = {"point_fn": False, "on_unused_input": "ignore"}
    if not pymc.__version__.startswith("5."):  # which passes this itself
        options["allow_input_downcast"] = True
    return model.compile_fn(outputs, inputs=inputs, **options)


def _on_rows(model: Any, variables: list[Variable], centres: dict[str, np.ndarray]) -> tuple[Any, Callable[..., Any]]:
    """The log density and score of one row; and the user's variables at many. Later data change neither."""
    import pytensor
    from pytensor import tensor
    from pytensor.graph.replace import graph_replace

    row, places, stretch, start = tensor.dvector(), {}, 0, 0
    for value, variable in zip(model.value_vars, variables, strict=True):
        size = math.prod(shape := variable.values.shape[2:])
        part, start = row[start : start + size].reshape(shape), start + size
        if variable.name in centres:
            turns = tensor.tanh((part - centres[variable.name]) / math.pi)
            part, stretch = centres[variable.name] + math.pi * turns, stretch + tensor.log1p(-(turns**2)).sum()
        places[value] = value.type.filter_variable(part.astype(value.dtype))
    shown = [*model.free_RVs, *model.deterministics]
    graphs = [model.logp(), *model.replace_rvs_by_values(shown)]
    for each in _ancestors(graphs):
        if isinstance(each, tensor.sharedvar.TensorSharedVariable):
            places[each] = each.type.filter_variable(tensor.constant(each.get_value(), dtype=each.dtype))
    log_density, *values = graph_replace(graphs, places, strict=False)
    log_density, constrain_one = log_density + stretch, cache(lambda: _compiled(model, [row], values))

    def constrain(rows: Tensor) -> dict[str, np.ndarray]:
        columns = zip(*map(constrain_one(), _array(rows)), strict=True)
        return {each.name: np.stack(column) for each, column in zip(shown, columns, strict=True)}

    score = pytensor.grad(log_density, row, disconnected_inputs="ignore")
    return _compiled(model, [row], [log_density, score]), constrain
