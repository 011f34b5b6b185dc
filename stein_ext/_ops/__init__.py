"""`torch.ops.stein_ext.*`. Each op has one batch dimension, checks its own input and picks its backend."""

from stein_ext._backends.linear import LinearProfile
from stein_ext._backends.profiles import FLOAT32_POINTS, shape_of
from stein_ext._backends.user_profile import UserProfile
from stein_ext._ops.algebra import cholesky, eigenvalues, factorise, host_product, product
from stein_ext._ops.at_once import at_once, discrepancy
from stein_ext._ops.base_kernel import kernel_matvec, kernel_total
from stein_ext._ops.checks import metric_for
from stein_ext._ops.covariance import covariance, estimate, has_correlations
from stein_ext._ops.fourier import fourier_sums
from stein_ext._ops.library import KernelArguments
from stein_ext._ops.matrices import stein_gram, stein_matvec, stein_terms
from stein_ext._ops.median import median_bandwidth
from stein_ext._ops.particles import columns_of_sum, thin, thin_sum, witness
from stein_ext._ops.pointwise import paired_values, witness_terms
from stein_ext._ops.rbm import rbm_score
from stein_ext._ops.sums import block_sums, cumulative_ksd, quadratic_forms, row_sums

__all__ = [
    "FLOAT32_POINTS",
    "KernelArguments",
    "LinearProfile",
    "UserProfile",
    "at_once",
    "block_sums",
    "cholesky",
    "columns_of_sum",
    "covariance",
    "cumulative_ksd",
    "discrepancy",
    "eigenvalues",
    "estimate",
    "factorise",
    "fourier_sums",
    "has_correlations",
    "host_product",
    "kernel_matvec",
    "kernel_total",
    "median_bandwidth",
    "metric_for",
    "paired_values",
    "product",
    "quadratic_forms",
    "rbm_score",
    "row_sums",
    "shape_of",
    "stein_gram",
    "stein_matvec",
    "stein_terms",
    "thin",
    "thin_sum",
    "witness",
    "witness_terms",
]
