"""`torch.ops.stein_ext.*`. Each op has one batch dimension, checks its own input and picks its backend."""

from stein_ext._ops.library import KernelArguments
from stein_ext._ops.matrices import stein_gram, stein_matvec, stein_terms
from stein_ext._ops.median import median_bandwidth
from stein_ext._ops.particles import thin, witness
from stein_ext._ops.pointwise import paired_values, witness_terms
from stein_ext._ops.rbm import rbm_score
from stein_ext._ops.sums import cumulative_ksd, discrepancy, quadratic_forms, row_sums

__all__ = [
    "KernelArguments",
    "cumulative_ksd",
    "discrepancy",
    "median_bandwidth",
    "paired_values",
    "quadratic_forms",
    "rbm_score",
    "row_sums",
    "stein_gram",
    "stein_matvec",
    "stein_terms",
    "thin",
    "witness",
    "witness_terms",
]
