"""A model's variables, laid side by side under names that say their scale."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.checks import is_finite
from stein_ext._util.inputs import as_real_tensor
from stein_ext._util.run import Run
from stein_ext.draws import Draws
from stein_ext.draws.form import Form, entry_names


class Variable(NamedTuple):
    name: str
    scale: str  # such as "log", or empty where it has no constraint
    values: Any  # (chains, n, ...), unconstrained
    scores: Any
    labels: Sequence[Sequence[Any]] | None = None  # along each of its own dimensions

    def names(self) -> list[str]:
        title, shape = f"{self.scale} {self.name}" if self.scale else self.name, tuple(self.values.shape[2:])
        labels = self.labels if self.labels and tuple(map(len, self.labels)) == shape else map(range, shape)
        return entry_names(title, labels)


def as_draws(variables: Sequence[Variable], divergent: Any = None) -> Draws:
    """`divergent` marks the (chains, n) draws."""

    def joined(arrays: Iterable[Any], name: str) -> Tensor:
        tensors = [as_real_tensor(array, name).detach() for array in arrays]
        return torch.cat([tensor.reshape(*tensor.shape[:2], -1) for tensor in tensors], 2)

    if not variables:
        raise ValueError("the model has no continuous parameters")
    x, score = (
        joined((each.values for each in variables), "the draws"),
        joined((each.scores for each in variables), "the gradients"),
    )
    names = tuple(name for variable in variables for name in variable.names())
    for what, values in ("value", x), ("gradient", score):
        if not is_finite(values):
            chain, draw, column = values.isfinite().logical_not_().nonzero()[0].tolist()
            raise ValueError(
                f"the {what} of {names[column]} is not finite at draw {draw} of chain {chain}. A draw that was rounded "
                "onto its bound does that: sample in float64, or reparametrise"
            )
    counts = None if divergent is None else np.asarray(divergent).sum(1).astype(int)
    return Draws(x, score, names, divergences=counts)._with(_form=Form("numpy"))


def evaluated(draws: Draws) -> Draws:
    """With the scores themselves, so that they pickle whatever the model is."""
    scores = draws._scores if draws._scores is not None else draws._evaluated(Run(), "score", False)
    return draws._with(_scores=scores, model=None)


def refuse_discrete(names: Sequence[str]) -> None:
    if names:
        raise ValueError(
            f"the parameter {', '.join(map(repr, names))} is discrete, and has no score: sum it out of the model"
        )


def scale_of(support: Any) -> str:
    """The word for the map from a torch or NumPyro constraint to the whole space."""
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    kind, bounds = (
        type(support).__name__.strip("_"),
        [getattr(support, f"{end}_bound", None) for end in ("lower", "upper")],
    )
    if kind == "Real":
        return ""
    if kind == "Simplex":
        return "stick-breaking"
    if all(bound is not None for bound in bounds):
        return "logit"
    return "log" if isinstance(bounds[0], int | float) and bounds[0] == 0 else "unconstrained"
