"""Particles as the user holds them, and as the rows of one matrix."""

from typing import Any

import torch
from torch import Tensor

from stein_ext._util import trees
from stein_ext._util.checks import check_finite, is_finite
from stein_ext._util.inputs import as_real_tensor
from stein_ext._util.run import BackendName
from stein_ext.draws import Draws
from stein_ext.draws.parsing import Reading
from stein_ext.intake import as_draws


def starting_draws(x0: Any, score: Any) -> Draws:
    """Each leaf of a dict has a row for each particle."""
    draws = as_draws(x0, score, Reading(False if isinstance(x0, dict) else None, name="x0"))
    if draws.model is None:
        raise TypeError("score must be a callable or a model, not an array: the particles move")
    return draws


class Swarm:
    """Copies of the starting points: one tensor, or one for each variable of a tree."""

    def __init__(self, x0: Any, score: Any, backend: BackendName) -> None:
        draws = starting_draws(x0, score)
        self._form, self._scorer, self._is_checked = draws._form, draws._scorer(backend), False
        parts = self._form.variables(draws.rows.detach()) if self._form.is_tree else {"": draws.rows.detach()}
        if isinstance(x0, dict):  # whose leaves keep their dtypes
            parts = {key: as_real_tensor(leaf, "x0").detach() for key, leaf in trees.taken_apart(x0)[1].items()}
        self._names = list(parts)
        self.parameters = [each.clone(memory_format=torch.contiguous_format) for each in parts.values()]
        self._widths = [each[0].numel() for each in self.parameters]
        self._check_finite(self.points(), "x0")

    def copy(self) -> Any:
        copies = {name: each.detach().clone() for name, each in zip(self._names, self.parameters, strict=True)}
        return trees.filled(self._form.skeleton, copies)

    def points(self) -> Tensor:
        rows = [part.detach().reshape(len(part), -1) for part in self.parameters]
        return rows[0] if len(rows) == 1 else torch.cat(rows, 1)

    def scores(self) -> Tensor:
        evaluate, self._is_checked = self._scorer if self._is_checked else self._scorer.checked, True
        scores = evaluate(self.points(), keeps_graph=False)
        if self._form.is_tree and not is_finite(scores):
            self._check_finite(scores, "score")
        return scores

    def set_gradients(self, rows: Tensor) -> None:
        for each, part in zip(self.parameters, rows.split(self._widths, 1), strict=True):
            each.grad = part.to(each.dtype).contiguous().view(each.shape)

    def describe(self, column: int) -> str:
        if not self._form.is_tree:
            return f"coordinate {column}"
        ends = torch.tensor(self._widths, device="cpu").cumsum(0)
        return repr(self._names[int((ends <= column).sum())])

    def _check_finite(self, rows: Tensor, title: str) -> None:
        for name, part in zip(self._names, rows.split(self._widths, 1), strict=True):
            check_finite(part[None], f"{title}[{name!r}]" if name else title)
