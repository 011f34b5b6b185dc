"""Exact Stein discrepancies and goodness-of-fit tests, on fused CPU and CUDA kernels."""

from stein_ext._backends import BackendWarning
from stein_ext._ops.checks import ResultOverflowError
from stein_ext._version import __version__
from stein_ext.build_info import Info, info
from stein_ext.critics import AffineCritic, MLPCritic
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
from stein_ext.lsd_tests import lsd_test, stein_identity_test
from stein_ext.operators import lsd, stein_operator
from stein_ext.rbm import GaussBernRBM
from stein_ext.results import SteinTestResult, TrainingCurves
from stein_ext.scores import score_from_log_prob

__all__ = [
    "IMQ",
    "RBF",
    "AffineCritic",
    "BackendWarning",
    "GaussBernRBM",
    "Info",
    "Kernel",
    "MLPCritic",
    "Matern52",
    "ResultOverflowError",
    "SteinTerms",
    "SteinTestResult",
    "TrainingCurves",
    "__version__",
    "cumulative_ksd",
    "info",
    "ksd",
    "ksd_squared",
    "ksd_test",
    "lsd",
    "lsd_test",
    "median_bandwidth",
    "score_from_log_prob",
    "stein_gram",
    "stein_identity_test",
    "stein_matvec",
    "stein_operator",
    "stein_terms",
]
