"""Work in linear time, which torch operations do on every backend."""

import torch
from torch import Tensor

from stein_ext._backends import direct, select
from stein_ext._ops.checks import make_problem, make_witness_problem, without_overflow
from stein_ext._ops.library import KernelArguments


def paired_values(
    x: Tensor, score: Tensor, y: Tensor, score_y: Tensor, kernel: KernelArguments, backend: str
) -> Tensor:
    """(batch, n), float64: u(xᵢ, yᵢ). A single y is paired with every x."""
    select(backend, x.device)
    return without_overflow(direct.paired_values, make_problem(x, score, kernel, y, score_y), torch.float64)


def witness_terms(x: Tensor, score: Tensor, at: Tensor, kernel: KernelArguments, backend: str) -> Tensor:
    """(batch, n, m, d), float64 and differentiable: each row's term in the witness at each point of `at`."""
    select(backend, x.device)
    return direct.witness_terms(make_witness_problem(x, score, at, kernel))
