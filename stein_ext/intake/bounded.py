"""Draws from a model that has a bounded support, as Draws on the whole space, where Stein's identity holds."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints

from stein_ext._util.run import Run
from stein_ext._util.warn import recorded
from stein_ext.draws import Draws
from stein_ext.draws.form import Form
from stein_ext.draws.functions import log_densities
from stein_ext.models.log_densities import LogDensityScore
from stein_ext.models.supports import ends_of, innermost, is_whole_space, support_of
from stein_ext.models.unconstraining import constrained, has_map, inside, mapped


def bounded_support(model: Any) -> Any:
    """None unless the model states one."""
    if model is None or not hasattr(model, "log_prob"):
        return None
    support = support_of(model)
    return None if support is None or support.is_discrete or is_whole_space(support) else support


def mappable_support(model: Any) -> Any:
    return support if (support := bounded_support(model)) is not None and has_map(support) else None


def has_no_map(model: Any) -> bool:
    """Whether it states exactly a bounded support that cannot be unconstrained."""
    support = bounded_support(model)
    return support is not None and not constraints.is_dependent(support) and not has_map(support)


def said_of(model: Any) -> str:
    return f"{type(model).__name__} has a bounded support, so the points and scores are on the unconstrained scale"


class Unconstrained:
    """The map between a model's own rows and the whole space, and its log density there."""

    def __init__(self, draws: Draws, model: Any, support: Any) -> None:
        self.model, self._support, self.own = model, support, draws._with(rows=draws.rows[:1].detach(), _scores=None)
        self._form = Form() if draws._form.is_tree else draws._form
        self._shape = shape = self._form.points(self.own.rows).shape[1:]
        if ends_of(support) is None:
            self._shape = biject_to(innermost(support)).inverse_shape(shape)

    def inside(self, rows: Tensor) -> Tensor:
        return inside(self.model, self._support, self._form.points(rows)).flatten(1)

    def _pair(self, rows: Tensor, scores: Tensor | None) -> tuple[Tensor, Tensor]:
        points = self._form.points(self.inside(rows).double())
        return mapped(
            self._support, points, torch.zeros_like(points) if scores is None else self._form.points(scores.double())
        )

    def image(self, rows: Tensor, scores: Tensor | None = None) -> tuple[Tensor, Tensor]:
        z, scores = self._pair(rows, scores)
        return z.flatten(1), scores.flatten(1)

    def start(self, rows: Tensor) -> Tensor:
        """Their images; or, if some lie outside the support, they are taken to be on the whole space already."""
        try:
            return self.image(rows)[0].to(rows.dtype)
        except ValueError:
            return rows[:, : self._shape.numel()]

    def constrain(self, z: Tensor) -> Tensor:
        return constrained(self._support, z.double().unflatten(1, self._shape))[0].flatten(1).to(z.dtype)

    def __call__(self, z: Tensor) -> Tensor:
        """The log density. It has no mass so far out that the points round to somewhere else."""
        points, stretch = constrained(self._support, z.double().unflatten(1, self._shape))
        is_inside = (self._support.check(points).reshape(len(z), -1).all(1)) & points.flatten(1).isfinite().all(1)
        rows = self.inside(points.flatten(1).where(is_inside[:, None], self.own.rows))
        values = log_densities(self.own._function(self.own.log_prob or self.model, "log_prob")(rows), rows, "log_prob")
        return (values + stretch.reshape(len(z), -1).sum(1)).where(is_inside, -torch.inf)


def on_the_whole_space(draws: Draws, run: Run, name: str, keeps_graph: bool, model: Any = None) -> Draws:
    """With their scores. The support is that of `model`, or else of their own; without one they stay as they are."""
    model = draws.model if model is None else model
    if (support := mappable_support(model)) is None:
        return draws if draws._scores is not None else draws._with(_scores=draws._evaluated(run, name, keeps_graph))
    with recorded(silently=True):  # of the bounds
        draws._with(model=model)._scorer(run.backend, name).check_model(draws.rows)
        space = Unconstrained(draws, model, support)
        rows, scores = space.inside(draws.rows), draws._scores
        space.image(rows.detach())  # which names a stray row, before the model complains
        scores = draws._with(rows=rows)._evaluated(run, name, keeps_graph) if scores is None else scores
    z, scores = (values.to(draws.rows.dtype) for values in space.image(rows, scores))
    known = {"model": LogDensityScore(space), "log_prob": space, "constrain": space.constrain, "_space": space}
    return draws._with(rows=z, _scores=scores, names=_names(draws, support, z.shape[1]), _form=Form(), **known)


def _names(draws: Draws, support: Any, count: int) -> tuple[str, ...]:
    if (ends := ends_of(support)) is None or any(end.numel() not in (1, count) for end in ends):
        return tuple(f"unconstrained x[{k}]" for k in range(count))
    low, high = (end.isfinite().flatten().expand(count).tolist() for end in ends)
    words = {(True, True): "logit {}", (True, False): "log {}", (False, True): "log(bound - {})", (False, False): "{}"}
    return tuple(words[a, b].format(name) for a, b, name in zip(low, high, draws._labels, strict=True))
