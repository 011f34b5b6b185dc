"""Work in linear time, which torch operations do on every backend."""

import torch
from torch import Tensor

from stein_ext._backends.planning import plan
from stein_ext._ops.checks import make_problem, make_witness_problem, without_overflow
from stein_ext._ops.library import KernelArguments
from stein_ext._util.run import Run


def paired_values(x: Tensor, score: Tensor, y: Tensor, score_y: Tensor, kernel: KernelArguments, run: Run) -> Tensor:
    """(batch, n), float64: u(xᵢ, yᵢ). A single y is paired with every x."""
    problem = make_problem(x, score, kernel, run, y, score_y)
    return without_overflow(plan(problem.call("paired", run.backend)).paired, problem, torch.float64)


def witness_terms(x: Tensor, score: Tensor, at: Tensor, kernel: KernelArguments, run: Run) -> Tensor:
    """(batch, n, m, d), float64 and differentiable: each row's term in the witness at each point of `at`."""
    problem = make_witness_problem(x, score, at, kernel, run)
    return plan(problem.call("paired", run.backend)).witness_terms(problem)
