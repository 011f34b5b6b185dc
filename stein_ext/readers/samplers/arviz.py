"""ArviZ's InferenceData and DataTree, and their NetCDF files."""

import os
import re
from typing import Any

import numpy as np

from stein_ext.draws import Draws
from stein_ext.readers.samplers._variables import Variable, as_draws, evaluated, refuse_discrete
from stein_ext.types import File, Score

_ADVICE = (
    "Pass the run and its model to from_pymc, or the MCMC object to from_numpyro or from_pyro; or sample with nutpie, "
    "with store_unconstrained=True and store_gradient=True"
)


def group_of(data: Any, name: str) -> Any:
    """The group as a Dataset, or None."""
    group: Any = getattr(data, name, None)
    return group.to_dataset() if hasattr(group, "children") else group  # a DataTree's


def by_chain(array: Any) -> Any:
    if not {"chain", "draw"} <= set(array.dims):
        raise ValueError(f"{array.name} must have the dimensions chain and draw, but has {array.dims}")
    return array.transpose("chain", "draw", ...)


def divergent_draws(data: Any) -> np.ndarray | None:
    stats = group_of(data, "sample_stats")
    return by_chain(stats["diverging"]).values if stats is not None and "diverging" in stats else None


def labels_of(array: Any) -> list[list[Any]]:
    return [array[dimension].values.tolist() for dimension in by_chain(array).dims[2:]]


def from_arviz(data: Any, score: Score | None = None) -> Draws:
    """The draws in `data`: an `InferenceData`, a `DataTree`, or a NetCDF file of either.

    It takes the unconstrained draws and gradients that nutpie stores on request. Other data hold no gradients, and
    need `score`: the model's, for the posterior's variables side by side, which must then be unconstrained.

    >>> import xarray
    >>> posterior = xarray.Dataset({"mu": (("chain", "draw"), torch.randn(4, 100).numpy())})
    >>> from_arviz(xarray.DataTree.from_dict({"posterior": posterior}), torch.neg).names
    ('mu',)
    """
    return evaluated(draws_in(data, score, True))


def draws_in(data: Any, score: Any, needs_scores: bool) -> Draws:
    """Without a `score`, the unconstrained draws and their gradients, if those are stored. Else the posterior."""
    if isinstance(data, str | os.PathLike):
        with _opened(data) as tree:
            try:
                return draws_in(tree, score, needs_scores)
            except (ValueError, TypeError) as error:
                raise ValueError(f"{data}: {error}") from error
    posterior, stats = group_of(data, "posterior"), group_of(data, "sample_stats")
    if posterior is None:
        raise TypeError(
            f"data must be an InferenceData or a DataTree with a posterior group, not this {type(data).__name__}"
        )
    stored = [stats[name] for name in ("unconstrained_draw", "gradient") if stats is not None and name in stats]
    if score is None and len(stored) == 2 and not any(array.size == 0 or array.isnull().all() for array in stored):
        x, gradient = (by_chain(array).values for array in stored)
        names = map(str, labels_of(stored[0])[0])
        variables = [Variable(_with_its_scale(name), "", x[..., k], gradient[..., k]) for k, name in enumerate(names)]
        return as_draws(variables, divergent_draws(data))
    if score is None and needs_scores:
        raise ValueError(f"the data hold no gradients of the log density. {_ADVICE}")
    arrays = {str(name): by_chain(array) for name, array in posterior.items()}
    refuse_discrete([name for name, array in arrays.items() if array.dtype.kind != "f"])
    variables = [Variable(name, "", array.values, array.values, labels_of(array)) for name, array in arrays.items()]
    return Draws(as_draws(variables, divergent_draws(data))._with(_scores=None), score)


def _with_its_scale(name: str) -> str:
    """PyMC's tau_log__ is log tau."""
    match = re.fullmatch(r"(.+)_([a-z0-9-]+)__(.*)", name)
    return f"{PYMC_SCALES.get(match[2], match[2])} {match[1]}{match[3]}" if match else name


PYMC_SCALES = {"logodds": "logit", "interval": "unconstrained", "simplex": "log-ratio"}


def _opened(path: File) -> Any:
    try:
        import xarray
    except ImportError as error:
        raise ImportError(
            "NetCDF files need xarray and h5netcdf: install them, or stein-ext's `netcdf` extra"
        ) from error
    os.stat(path)  # a missing file's own error
    try:
        return xarray.open_datatree(os.path.abspath(path))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{path} cannot be read as NetCDF (it may be cut short, or h5netcdf missing): {error}"
        ) from error
