"""PyMC: any of its samplers, and its variational fits."""

from typing import Any

import numpy as np

from stein_ext._util.random import draw_seed
from stein_ext.draws import Draws
from stein_ext.readers.samplers._variables import Variable, as_draws, refuse_discrete
from stein_ext.readers.samplers.arviz import PYMC_SCALES, by_chain, divergent_draws, group_of, labels_of

_FIT_DRAWS = 4000


def from_pymc(trace: Any, model: Any = None) -> Draws:
    """The draws in `trace`: the result of `pm.sample`, with any NUTS sampler, or the approximation from `pm.fit`.

    The draws are mapped back to the unconstrained scale, where `model` gives the gradients. It defaults to the
    approximation's own, or to that of the enclosing `with` block.

    >>> import pymc as pm
    >>> with pm.Model() as model:
    ...     sigma = pm.Exponential("sigma", 1.0)
    ...     trace = pm.sample(200, chains=1, progressbar=False)
    >>> from_pymc(trace, model).names
    ('log sigma',)
    """
    import pymc
    import pytensor

    if isinstance(trace, pymc.variational.Approximation):
        model = model or trace.model
        trace = trace.sample(_FIT_DRAWS, random_seed=draw_seed(None) % 2**31)
    if (model := model or pymc.Model.get_context(error_if_none=False)) is None:
        raise TypeError("from_pymc needs the model: pass it, or call from within its `with` block")
    refuse_discrete([model.values_to_rvs[value].name for value in model.discrete_value_vars])
    if isinstance(trace, pymc.backends.base.MultiTrace):
        trace = pymc.to_inference_data(trace, model=model)
    if (posterior := group_of(trace, "posterior")) is None:
        raise TypeError(f"trace must be what pm.sample or pm.fit returned, not this {type(trace).__name__}")
    variables = [model.values_to_rvs[value] for value in model.value_vars]
    if missing := [each.name for each in variables if each.name not in posterior]:
        raise ValueError(
            f"the trace lacks {', '.join(map(repr, missing))}: pass its own model, and sample without var_names"
        )

    # A bound may depend on other variables, so all are mapped together.
    inputs, transforms = [each.type() for each in variables], [model.rvs_to_transforms[each] for each in variables]
    forward = [
        each if to is None else to.forward(each, *each.owner.inputs)
        for each, to in zip(variables, transforms, strict=True)
    ]
    forward = pytensor.clone_replace(forward, dict(zip(variables, inputs, strict=True)))
    unconstrain = pytensor.function(inputs, forward, allow_input_downcast=True, on_unused_input="ignore")
    gradient = pytensor.function(
        model.value_vars,
        pytensor.grad(model.logp(), model.value_vars, disconnected_inputs="ignore"),
        allow_input_downcast=True,
        on_unused_input="ignore",
    )

    arrays = [by_chain(posterior[each.name]) for each in variables]
    values, (chains, n) = [array.values for array in arrays], arrays[0].shape[:2]
    points = [unconstrain(*(each[index] for each in values)) for index in np.ndindex(chains, n)]
    scores = [gradient(*point) for point in points]

    def stacked(rows: list[list[np.ndarray]], k: int) -> np.ndarray:
        return np.reshape([row[k] for row in rows], (chains, n, *rows[0][k].shape))

    return as_draws(
        [
            Variable(each.name, _scale(to), stacked(points, k), stacked(scores, k), labels_of(arrays[k]))
            for k, (each, to) in enumerate(zip(variables, transforms, strict=True))
        ],
        divergent_draws(trace),
    )


def _scale(transform: Any) -> str:
    return "" if transform is None else PYMC_SCALES.get(transform.name, transform.name)
