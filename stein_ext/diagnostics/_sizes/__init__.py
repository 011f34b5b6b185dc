"""How wrong each parameter's marginal is: from the scores where those suffice, else from short chains."""

import math

import torch

from stein_ext._util.run import BackendName
from stein_ext.diagnostics._sizes.chains import by_chains, is_random
from stein_ext.diagnostics._sizes.measures import Measure, Sizes
from stein_ext.diagnostics._sizes.regression import by_regression
from stein_ext.draws import Draws

__all__ = ["Measure", "Sizes", "sizes_of"]
_CLOSE_ENOUGH = 0.05  # an interval's half width, below which chains would add nothing


def sizes_of(whole: Draws, generator: torch.Generator | None, backend: BackendName, run: Draws, worth: float) -> Sizes:
    """`whole` has the model, if there is one. `run` is the same on the host, and is worth so many independent draws."""
    sizes = by_regression(run, worth)
    if sizes.widest <= _CLOSE_ENOUGH:
        return sizes
    note = "to get the sizes that the scores alone cannot give, pass the model itself"
    if whole.model is not None and whole.rows.shape[1] == run.rows.shape[1]:
        try:
            if not is_random(whole, backend):
                return by_chains(run, whole, generator, backend).or_else(sizes)
            note = "the model's scores are random, so it gave no more sizes. Pass it with all its data"
        except (ValueError, RuntimeError, ArithmeticError) as error:  # the user's model, at points of our choosing
            cause = (str(error) or type(error).__name__).splitlines()[0][:200]
            note = f"the model failed away from the draws ({cause}), so it gave no more sizes"
    return sizes._replace(note=note if sizes.widest == math.inf else None)
