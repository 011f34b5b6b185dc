"""A model's variables, laid side by side under names that say their scale."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.checks import is_finite
from stein_ext._util.inputs import as_real_tensor
from stein_ext._util.run import Run
from stein_ext.draws import Draws
from stein_ext.draws.form import Form, entry_names
from stein_ext.readers.samplers._live import Evaluator, LiveModel

FIT_DRAWS = 4000  # that are taken from an approximation


class Variable(NamedTuple):
    name: str
    scale: str  # such as "log", or empty where it has no constraint
    values: Any  # (chains, n, ...), unconstrained
    labels: Sequence[Sequence[Any]] | None = None  # along each of its own dimensions

    def names(self) -> list[str]:
        title, shape = f"{self.scale} {self.name}" if self.scale else self.name, tuple(self.values.shape[2:])
        labels = self.labels if self.labels and tuple(map(len, self.labels)) == shape else map(range, shape)
        return entry_names(title, labels)


def form_of(variables: Sequence[Variable]) -> Form:
    """In which a row is a dict of them."""
    shapes = {each.name: tuple(each.values.shape[2:]) for each in variables}
    return Form(None, shapes, {name: name for name in shapes})


def side_by_side(variables: Sequence[Variable]) -> Draws:
    """Without scores."""
    if not variables:
        raise ValueError("the model has no continuous parameters")
    tensors = [as_real_tensor(each.values, each.name).detach() for each in variables]
    x = torch.cat([tensor.reshape(*tensor.shape[:2], -1) for tensor in tensors], 2)
    if (is_padding := x.isnan().all(2))[:, -1].any():
        chain, count = int(is_padding.sum(1).argmax()), int(x.shape[1] - is_padding.sum(1).max())
        raise ValueError(
            f"chain {chain} is padded with NaN from draw {count} on, as after an interrupted run. Keep the draws that "
            f"every chain has, as with data.isel(draw=slice({count}))"
        )
    draws = Draws(x, names=[name for each in variables for name in each.names()])._with(_form=Form("numpy"))
    _check_finite(draws, draws.rows, "value")
    return draws


def _check_finite(draws: Draws, values: Tensor, what: str) -> None:
    if not is_finite(values):
        row, column = values.isfinite().logical_not_().nonzero()[0].tolist()
        chain, draw = divmod(row, draws.lengths[0])
        raise ValueError(
            f"the {what} of {draws._labels[column]} is not finite at draw {draw} of chain {chain}. A draw that was "
            "rounded onto its bound does that: sample in float64, or reparametrise"
        )


def completed(
    draws: Draws,
    evaluate: Evaluator | None = None,
    *,
    scores: Any = None,
    constrain: Callable[[Tensor], Any] | None = None,
    coordinates: dict[str, dict[str, list[Any]]] | None = None,
    divergent: Any = None,
) -> Draws:
    """With scores, from the live model unless they were stored. `divergent` marks the (chains, n) draws."""
    if evaluate is not None:
        model = LiveModel(evaluate, draws.rows.shape[1], draws._form)
        draws = draws._with(model=model, log_prob=model.log_prob)
    if scores is not None:
        draws = draws._with(_scores=as_real_tensor(scores, "the gradients").to(draws.rows).reshape(draws.rows.shape))
    elif draws._scores is None and draws.model is not None:
        draws = draws._with(_scores=draws._evaluated(Run(check_finite=evaluate is None), "score", False))
    if draws._scores is not None:
        _check_finite(draws, draws._scores, "gradient")
    counts = draws.divergences if divergent is None else tuple(np.asarray(divergent).sum(1).astype(int).tolist())
    known = {"constrain": constrain, "_coordinates": coordinates} if constrain else {}
    lent = dict.fromkeys(["model", "log_prob", *draws._lent, *["constrain"] * bool(constrain)])
    return draws._with(divergences=counts, _lent=tuple(lent), **known)


def with_a_spread(draws: Draws) -> Draws:
    if (draws.rows == draws.rows[0]).all():
        raise ValueError("all the draws are equal, as those of a point estimate are: pass a fit that has a spread")
    return draws


def refuse_discrete(names: Sequence[str]) -> None:
    if names:
        raise ValueError(
            f"the parameter {', '.join(map(repr, names))} is discrete, and has no score: sum it out of the model"
        )


def refuse_missing(names: Sequence[str], remedy: str) -> None:
    if names:
        raise ValueError(f"the draws lack the parameter {', '.join(map(repr, names))}: {remedy}")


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


def scale_between(free: np.ndarray, values: np.ndarray | None) -> str:
    """The same word, from the draws on both scales."""
    if values is not None and values.shape == free.shape:
        with np.errstate(over="ignore"):
            for word, mapped in ("", free), ("log", np.exp(free)), ("logit", 1 / (1 + np.exp(-free))):
                if np.allclose(mapped, values, rtol=1e-3, atol=1e-12):
                    return word
    return "unconstrained"
