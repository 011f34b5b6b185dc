"""`torch.ops.stein_ext.*`. Each op has one batch dimension, checks its own input and picks its backend."""

from stein_ext._ops.algebra import cholesky, eigenvalues, product
from stein_ext._ops.covariance import covariance, estimate, has_correlations
from stein_ext._ops.library import KernelArguments
from stein_ext._ops.matrices import stein_gram, stein_matvec, stein_terms
from stein_ext._ops.median import median_bandwidth
from stein_ext._ops.particles import columns_of_sum, thin, thin_sum, thinned, witness
from stein_ext._ops.pointwise import paired_values, witness_terms
from stein_ext._ops.rbm import rbm_score
from stein_ext._ops.shortcut import directly
from stein_ext._ops.sums import cumulative_ksd, discrepancy, quadratic_forms, row_sums
from stein_ext._ops.weights import Weighting

__all__ = [
    "KernelArguments",
    "Weighting",
    "cholesky",
    "columns_of_sum",
    "covariance",
    "cumulative_ksd",
    "directly",
    "discrepancy",
    "eigenvalues",
    "estimate",
    "has_correlations",
    "median_bandwidth",
    "paired_values",
    "product",
    "quadratic_forms",
    "rbm_score",
    "row_sums",
    "stein_gram",
    "stein_matvec",
    "stein_terms",
    "thin",
    "thin_sum",
    "thinned",
    "witness",
    "witness_terms",
]
