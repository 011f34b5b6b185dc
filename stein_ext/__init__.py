"""Exact Stein discrepancies and goodness-of-fit tests, on fused CPU and CUDA kernels."""

from stein_ext._backends import BackendWarning
from stein_ext._ops.checks import ResultOverflowError
from stein_ext._version import __version__
from stein_ext.build_info import Info, info
from stein_ext.discrepancies import (
    SteinTerms,
    cumulative_ksd,
    ksd,
    ksd_squared,
    stein_gram,
    stein_matvec,
    stein_terms,
)
from stein_ext.kernels import IMQ, RBF, Kernel, Matern52, median_bandwidth
from stein_ext.ksd_tests import ksd_test
from stein_ext.rbm import GaussBernRBM
from stein_ext.results import SteinTestResult
from stein_ext.scores import score_from_log_prob

__all__ = [
    "IMQ",
    "RBF",
    "BackendWarning",
    "GaussBernRBM",
    "Info",
    "Kernel",
    "Matern52",
    "ResultOverflowError",
    "SteinTerms",
    "SteinTestResult",
    "__version__",
    "cumulative_ksd",
    "info",
    "ksd",
    "ksd_squared",
    "ksd_test",
    "median_bandwidth",
    "score_from_log_prob",
    "stein_gram",
    "stein_matvec",
    "stein_terms",
]
