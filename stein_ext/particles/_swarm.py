"""Particles as the user holds them, and as the rows of one matrix on the whole space."""

from typing import Any

import torch
from torch import Tensor

from stein_ext._util import trees
from stein_ext._util.checks import check_finite, is_finite
from stein_ext._util.inputs import as_real_tensor
from stein_ext._util.run import BackendName
from stein_ext._util.warn import recorded
from stein_ext.draws.parsing import Reading
from stein_ext.intake import as_draws
from stein_ext.intake.bounded import Unconstrained, bounded_support, has_no_map


class Swarm:
    """`start` has the rows, and `parameters` copies for an optimiser: one, or one for each variable of a tree."""

    def __init__(self, x0: Any, score: Any, backend: BackendName) -> None:
        draws = as_draws(x0, score, Reading(False if isinstance(x0, dict) else None, name="x0"))
        if draws.model is None:
            raise TypeError("score must be a callable or a model, not an array: the particles move")
        self._form, self._scorer, self._is_checked = draws._form, draws._scorer(backend), False
        parts = self._form.variables(draws.rows.detach()) if self._form.is_tree else {"": draws.rows.detach()}
        if isinstance(x0, dict):  # whose leaves keep their dtypes
            parts = {key: as_real_tensor(leaf, "x0").detach() for key, leaf in trees.taken_apart(x0)[1].items()}
        self._likes, self._widths = parts, [each[0].numel() for each in parts.values()]
        self.start, self._space = draws.rows.detach(), None
        self._check_finite(self.start, "x0")
        if (support := bounded_support(draws.model)) is not None:
            if has_no_map(draws.model):
                raise ValueError(f"the support {support} has no map to the whole space: give an unconstrained model")
            self._space = Unconstrained(draws, draws.model, support)
            self.start = self._space.start(self.start)
            parts = {"": self.start}
        self.parameters = [each.clone(memory_format=torch.contiguous_format) for each in parts.values()]

    def rows(self, z: Tensor) -> Tensor:
        """On the user's scale."""
        return (z if self._space is None else self._space.constrain(z)).to(self.start.dtype)

    def as_given(self, z: Tensor) -> Any:
        """A copy, in the form of `x0`."""
        parts = self.rows(z.detach()).split(self._widths, 1)
        copies = {
            name: part.reshape(like.shape).to(like.dtype, copy=True)
            for (name, like), part in zip(self._likes.items(), parts, strict=True)
        }
        return trees.filled(self._form.skeleton, copies)

    def points(self) -> Tensor:
        """The parameters, as rows."""
        rows = [part.detach().reshape(len(part), -1) for part in self.parameters]
        return rows[0] if len(rows) == 1 else torch.cat(rows, 1)

    def scores(self, z: Tensor, *, keeps_graph: bool = False) -> Tensor:
        """In the dtype of `z`. Only those of the first call are sure to be finite."""
        evaluate, is_first, self._is_checked = (
            self._scorer if self._is_checked else self._scorer.checked,
            not self._is_checked,
            True,
        )
        if self._space is None:
            scores = evaluate(z.to(self.start.dtype), keeps_graph=keeps_graph)
        else:
            with recorded(silently=True):  # of the bounds
                x = self._space.inside(self._space.constrain(z.double()))
                scores = self._space.image(x, evaluate(x, keeps_graph=keeps_graph))[1]
        if is_first and not is_finite(scores):
            self.check_scores(scores)
        return scores.to(z.dtype)

    def check_scores(self, scores: Tensor) -> None:
        self._check_finite(scores.detach(), "score") if self._space is None else check_finite(scores[None], "score")

    def set_gradients(self, rows: Tensor) -> None:
        for each, part in zip(
            self.parameters, rows.split([each[0].numel() for each in self.parameters], 1), strict=True
        ):
            each.grad = part.to(each.dtype).contiguous().view(each.shape)

    def describe(self, column: int) -> str:
        if not self._form.is_tree:
            return f"coordinate {column}"
        ends = torch.tensor(self._widths, device="cpu").cumsum(0)
        return repr(list(self._likes)[int((ends <= column).sum())])

    def _check_finite(self, rows: Tensor, title: str) -> None:
        for name, part in zip(self._likes, rows.split(self._widths, 1), strict=True):
            check_finite(part[None], f"{title}[{name!r}]" if name else title)
