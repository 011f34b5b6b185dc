"""From rows back to the user's variables."""

from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import numpy as np
from torch import Tensor

from stein_ext._util import trees
from stein_ext._util.copies import row_keys
from stein_ext._util.inputs import as_real_tensor
from stein_ext.draws.form import Form
from stein_ext.draws.functions import FirstThatWorks

Coordinates = dict[str, dict[str, list[Any]]]  # for each variable, the labels along each of its named dimensions


class Recorded:
    """A `constrain` that knows the user's variables only at the draws."""

    def __init__(self, rows: Tensor, variables: dict[str, Tensor]) -> None:
        self._rows, self._variables = rows, variables

    def __call__(self, rows: Tensor) -> dict[str, Tensor]:
        if rows.shape == self._rows.shape and rows.cpu().equal(self._rows.cpu()):
            return {name: values.clone() for name, values in self._variables.items()}
        known, wanted = (row_keys(each.detach().cpu().double().numpy()) for each in (self._rows, rows))
        order = known.argsort(kind="stable")
        places = order[np.searchsorted(known[order], wanted).clip(max=len(known) - 1)]
        if (known[places] != wanted).any():
            raise ValueError("these Draws know the constrained variables only at their own rows")
        return {name: values[places] for name, values in self._variables.items()}


def variables(rows: Tensor, form: Form, names: Sequence[str] | None, constrain: Any) -> dict[str, Tensor]:
    """Each is (n, ...). Plain rows give a variable for each name, or else the one variable x."""
    if constrain is not None:
        values = FirstThatWorks(constrain, constrain, form)(rows)[0]
        found = {name: as_real_tensor(leaf, "constrain") for name, leaf in trees.taken_apart(values)[1].items()}
        if any(leaf.shape[:1] != rows.shape[:1] for leaf in found.values()):
            raise ValueError(f"constrain must give each variable a row for each of the {len(rows):,} points")
        if "" not in found or found[""].shape != rows.shape:
            return {name or "x": leaf for name, leaf in found.items()}
        rows = found[""]
    if form.is_tree or names is None:
        return {name or "x": leaf for name, leaf in form.variables(rows).items()}
    if len(set(names)) < len(names):
        raise ValueError("two columns have the same name, so they cannot be told apart")
    return dict(zip(names, rows.unbind(1), strict=True))


def axes_of(name: str, values: Tensor, coordinates: Coordinates | None) -> dict[str, Any]:
    """The labels along each dimension of an (n, ...) variable."""
    known = (coordinates or {}).get(name, {})
    if tuple(map(len, known.values())) == values.shape[1:]:
        return known
    return {f"{name}_dim_{axis}": range(size) for axis, size in enumerate(values.shape[1:])}


def data_tree(
    found: dict[str, Tensor], lengths: Sequence[int], weights: Tensor | None, coordinates: Coordinates | None
) -> Any:
    try:
        import xarray
    except ImportError as error:
        raise ImportError("to_arviz needs xarray: install it, or ArviZ") from error
    if len(set(lengths)) > 1:
        raise ValueError(f"ArviZ needs chains of one length, but these have {', '.join(map(str, lengths))} draws")

    def dataset(group: dict[str, Tensor]) -> Any:
        arrays = {}
        for name, values in group.items():
            axes = {"chain": range(len(lengths)), "draw": range(lengths[0])} | axes_of(name, values, coordinates)
            array = values.detach().cpu().unflatten(0, (len(lengths), -1)).numpy().copy()
            arrays[name] = xarray.DataArray(array, axes, list(axes))
        return xarray.Dataset(arrays)

    stats = {} if weights is None else {"sample_stats": dataset({"weight": weights})}
    groups = {"posterior": dataset(found), **stats}
    if find_spec("arviz") and version("arviz").startswith("0."):  # which takes no DataTree
        return import_module("arviz").InferenceData(**groups)
    return xarray.DataTree.from_dict(groups)
