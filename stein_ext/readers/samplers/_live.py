"""Another library's log density of one point, as a model of rows that torch can differentiate."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stein_ext._util import trees
from stein_ext._util.inputs import as_real_tensor
from stein_ext.draws.form import Form

Evaluator = Callable[[Tensor], Any]  # from detached (n, d) rows to their log densities and scores, as any arrays
_ROWS_AT_ONCE = 128  # each holds the model's whole data


class LiveModel:
    """It takes points in the sample's form, or as rows."""

    def __init__(self, evaluate: Evaluator, d: int, form: Form = Form()) -> None:  # noqa: B008
        self._evaluate, self._d, self._form = evaluate, d, form
        self._last: tuple[Tensor, list[Tensor]] | None = None

    def _rows(self, points: Any) -> Tensor:
        leaves = trees.leaves_like(self._form.skeleton, points, "x") if self._is_tree(points) else {"": points}
        parts = [as_real_tensor(leaf, "x") for leaf in leaves.values()]
        rows = torch.cat([part.reshape(len(part), -1) for part in parts], 1)
        if rows.shape[1] != self._d:
            raise ValueError(f"the model takes (n, {self._d}) points, not {tuple(rows.shape)}")
        return rows

    def _is_tree(self, points: Any) -> bool:
        return self._form.is_tree and not hasattr(points, "shape")

    def _both(self, rows: Tensor) -> list[Tensor]:
        """A caller often wants the score and then the density, which come from one evaluation."""
        rows, last = rows.detach(), self._last
        if last is None or (last[0].dtype, last[0].device) != (rows.dtype, rows.device) or not last[0].equal(rows):
            values = [as_real_tensor(each, "the model").to(rows.device) for each in self._evaluate(rows)]
            self._last = last = rows.clone(), [values[0], values[1].to(rows.dtype)]
        return [each.clone() for each in last[1]]

    def log_prob(self, x: Any) -> Tensor:
        values, scores = self._both(rows := self._rows(x))
        if not rows.requires_grad:
            return values
        return values + ((rows - rows.detach()) * scores.nan_to_num(0, 0, 0)).sum(1)

    def score(self, x: Any) -> Any:
        scores = self._both(self._rows(x))[1]
        return self._form.points(scores) if self._is_tree(x) else scores.view(x.shape)


def mapped_in_jax(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A function of one point, for a tree of many. Batches of one size are compiled once."""
    import jax

    compiled = jax.jit(jax.vmap(function))

    def on_many(points: Any) -> Any:
        points = jax.tree.map(lambda leaf: np.asarray(leaf.cpu() if isinstance(leaf, Tensor) else leaf), points)
        n = len(jax.tree.leaves(points)[0])
        batches = (np.arange(-(-n // _ROWS_AT_ONCE) * _ROWS_AT_ONCE) % n).reshape(-1, _ROWS_AT_ONCE)
        parts = [compiled(jax.tree.map(lambda leaf, rows=rows: leaf[rows], points)) for rows in batches]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:n], *parts)

    return on_many


def in_jax(log_density: Callable[[Any], Any], form: Form, dtype: Any, is_forward: bool = False) -> Evaluator:
    import jax

    def of_row(row: Any) -> Any:
        return jax.numpy.reshape(log_density(form.points(row.astype(dtype))), ())

    both = (lambda row: (of_row(row), jax.jacfwd(of_row)(row))) if is_forward else jax.value_and_grad(of_row)
    return mapped_in_jax(both)


def in_torch(log_density: Callable[[Any], Tensor], form: Form, like: Tensor) -> Evaluator:
    """In batches, unless the model's control flow depends on its values."""
    is_batched = True

    def of_row(row: Tensor) -> Tensor:
        return log_density(form.points(row)).reshape(())

    def alone(row: Tensor) -> tuple[Tensor, Tensor]:
        value = of_row(row := row.clone().requires_grad_())
        return value.detach(), torch.autograd.grad(value, row)[0]

    def evaluate(rows: Tensor) -> list[Tensor]:
        nonlocal is_batched
        with torch.inference_mode(False), torch.enable_grad():
            rows = rows.to(like, copy=True)
            if is_batched:
                try:
                    scores, values = torch.vmap(torch.func.grad_and_value(of_row), chunk_size=_ROWS_AT_ONCE)(rows)
                    return [values.detach(), scores.detach()]
                except (RuntimeError, ValueError, TypeError, NotImplementedError):
                    is_batched = False
            return one_by_one(alone, rows)

    return evaluate


def one_by_one(function: Callable[[Any], Any], rows: Any) -> list[Tensor]:
    """A model that refuses a point has no mass there. If it refuses them all, that is its error."""
    values, scores = torch.full((len(rows),), -torch.inf, dtype=torch.float64), np.full(rows.shape, np.nan)
    refusals = []
    for index, row in enumerate(rows):
        try:
            value, score = function(row)
        except (ValueError, ArithmeticError, torch.linalg.LinAlgError) as error:
            refusals.append(error)
        else:
            values[index], scores[index] = float(value), score.cpu() if isinstance(score, Tensor) else score
    if len(refusals) == len(rows) > _ROWS_AT_ONCE:
        raise refusals[0]
    return [values, torch.from_numpy(scores)]
