"""From rows back to the user's variables."""

from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from stein_ext._util import trees
from stein_ext._util.inputs import as_real_tensor
from stein_ext.draws.form import Form
from stein_ext.draws.functions import FirstThatWorks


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


def data_tree(found: dict[str, Tensor], lengths: Sequence[int], weights: Tensor | None) -> Any:
    try:
        import xarray
    except ImportError as error:
        raise ImportError("to_arviz needs xarray: install it, or ArviZ") from error
    if len(set(lengths)) > 1:
        raise ValueError(f"ArviZ needs chains of one length, but these have {', '.join(map(str, lengths))} draws")

    def dataset(group: dict[str, Tensor]) -> Any:
        arrays = {
            name: (
                ["chain", "draw", *(f"{name}_dim_{axis}" for axis in range(values.ndim - 1))],
                values.detach().cpu().unflatten(0, (len(lengths), -1)).numpy().copy(),
            )
            for name, values in group.items()
        }
        data = xarray.Dataset(arrays)
        return data.assign_coords({axis: range(size) for axis, size in data.sizes.items()})

    stats = {} if weights is None else {"sample_stats": dataset({"weight": weights})}
    groups = {"posterior": dataset(found), **stats}
    if find_spec("arviz") and version("arviz").startswith("0."):  # which takes no DataTree
        return import_module("arviz").InferenceData(**groups)
    return xarray.DataTree.from_dict(groups)
