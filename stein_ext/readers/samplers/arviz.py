"""ArviZ's InferenceData and DataTree, and their NetCDF files."""

import os
import re
from typing import Any

import numpy as np
import torch

from stein_ext.draws import Draws
from stein_ext.draws.export import Recorded
from stein_ext.readers.samplers._variables import Variable, completed, form_of, refuse_discrete, side_by_side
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


def _labels(array: Any) -> dict[str, list[Any]]:
    """Along each of its own dimensions."""
    found = {str(name): array[name].values for name in array.dims if name not in ("chain", "draw")}
    return {
        name: (np.datetime_as_string(labels, "auto") if labels.dtype.kind == "M" else labels).tolist()
        for name, labels in found.items()
    }


def coordinates_of(posterior: Any) -> dict[str, dict[str, list[Any]]]:
    return {str(name): _labels(array) for name, array in posterior.items()}


def _with_variables(draws: Draws, data: Any, scores: Any = None) -> Draws:
    """Those of the posterior, but for the unconstrained ones that nutpie adds."""
    posterior = group_of(data, "posterior")
    variables = {
        str(name): torch.tensor(by_chain(array).values).flatten(0, 1)
        for name, array in posterior.items()
        if {"chain", "draw"} <= set(array.dims) and array.dtype.kind in "fib" and not str(name).endswith("__")
    }
    known: Any = {"coordinates": coordinates_of(posterior), "divergent": divergent_draws(data)}
    return completed(draws, scores=scores, constrain=Recorded(draws.rows, variables) if variables else None, **known)


def from_arviz(data: Any, score: Score | None = None) -> Draws:
    """The draws in `data`: an `InferenceData`, a `DataTree`, or a NetCDF file of either.

    It takes the unconstrained draws and gradients that nutpie stores on request. Other data hold no gradients, and
    need `score`: the model's, for the posterior's variables side by side, which must then be unconstrained.

    >>> import xarray
    >>> posterior = xarray.Dataset({"mu": (("chain", "draw"), torch.randn(4, 100).numpy())})
    >>> from_arviz(xarray.DataTree.from_dict({"posterior": posterior}), torch.neg).names
    ('mu',)
    """
    return completed(draws_in(data, score, True))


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
        names = map(str, *_labels(stored[0]).values())
        draws = side_by_side([Variable(_with_its_scale(name), "", x[..., k]) for k, name in enumerate(names)])
        return _with_variables(draws, data, gradient)
    if score is None and needs_scores:
        raise ValueError(f"the data hold no gradients of the log density. {_ADVICE}")
    arrays = {str(name): by_chain(array) for name, array in posterior.items()}
    refuse_discrete([name for name, array in arrays.items() if array.dtype.kind != "f"])
    variables = [Variable(name, "", array.values, list(_labels(array).values())) for name, array in arrays.items()]
    known: Any = {"coordinates": coordinates_of(posterior), "divergent": divergent_draws(data)}
    return Draws(completed(side_by_side(variables), constrain=form_of(variables).points, **known), score)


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
