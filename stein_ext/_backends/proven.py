"""A GPU's backend: the native kernels, family by family, once they have passed the self-check."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stein_ext._backends.compact import Task
from stein_ext._backends.native import Native
from stein_ext._backends.problem import Problem, Pull, RowGradients, Summand
from stein_ext._backends.self_check import Family
from stein_ext._backends.twin import Twin
from stein_ext._util.greedy import Columns
from stein_ext._util.progress import Progress


class Proven:
    """`Twin` documents the methods, and stands in where `is_sound` says no."""

    def __init__(self, native: Native, is_sound: Callable[[Family], bool]) -> None:
        self._native, self._is_sound = native, is_sound
        self.product = native.product  # torch's own
        self.compact, self.serves = self, native.compact.serves

    def _for(self, kernel: str, problem: Problem) -> Native | Twin:
        family = Family.of(kernel, problem.rows.x, problem.profile, problem.beta, problem.metric)
        return self._native if self._is_sound(family) else Twin()

    def run(self, task: Task, progress: bool | None) -> Tensor | None:
        is_sound = self._is_sound(Family.of(f"small {task.goal}", task.x, task.profile, task.beta))
        return self._native.compact.run(task, progress) if is_sound else None

    def row_sums(self, problem: Problem, *arguments: Any) -> tuple[Tensor, Tensor]:
        return self._for("row sums", problem).row_sums(problem, *arguments)

    def forms(self, problem: Problem, multipliers: Tensor, *arguments: Any) -> Tensor:
        kernel = "sign forms" if multipliers.dtype == torch.int32 else "count forms"
        return self._for(kernel, problem).forms(problem, multipliers, *arguments)

    def matvec(self, problem: Problem, v: Tensor, progress: Progress) -> Tensor:
        return self._for("product", problem).matvec(problem, v, progress)

    def dense(self, problem: Problem, separate: bool, progress: Progress) -> Tensor:
        return self._for("terms" if separate else "matrix", problem).dense(problem, separate, progress)

    def witness(self, problem: Problem, progress: Progress, weights: Tensor | None) -> Tensor:
        problem = problem.for_pullbacks()
        return self._for("witness", problem).witness(problem, progress, weights)

    def pullback(self, problem: Problem, weights: Tensor | None, pull: Pull, progress: Progress) -> RowGradients:
        problem, kernel = problem.for_pullbacks(), "whole gradient" if pull.in_bandwidth else "gradient"
        kernel = kernel if pull.row_gradient and pull.column_gradient else "witness's gradient"
        return self._for(kernel, problem).pullback(problem, weights, pull, progress)

    def _for_thinning(self, summands: Sequence[Summand]) -> Native | Twin:
        choices = [self._for("thinning", summand.problem) for summand in summands]
        return next((each for each in choices if isinstance(each, Twin)), self._native)

    def thin(self, summands: Sequence[Summand], m: int, progress: Progress) -> tuple[Tensor, Tensor]:
        return self._for_thinning(summands).thin(summands, m, progress)

    def columns(self, summands: Sequence[Summand]) -> Columns:
        return self._for_thinning(summands).columns(summands)

    def rbm_score(self, x: Tensor, *arguments: Any) -> Tensor:
        return (self._native if self._is_sound(Family.of("RBM score", x)) else Twin()).rbm_score(x, *arguments)

    def squared_distances(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return (self._native if self._is_sound(Family.of("distances", x)) else Twin()).squared_distances(x, dtype)
