"""Goodness-of-fit tests, one to a module."""

from stein_ext.gof.aggregated import aggregated_ksd_test
from stein_ext.gof.catalogue import CATALOGUE, SCORE_TESTS
from stein_ext.gof.discrete import discrete_ksd_test
from stein_ext.gof.fssd import fssd_test
from stein_ext.gof.identity import stein_identity_test
from stein_ext.gof.incomplete import incomplete_ksd_test
from stein_ext.gof.ksd import ksd_test
from stein_ext.gof.linear import linear_ksd_test
from stein_ext.gof.lsd import lsd_test
from stein_ext.gof.modes import mode_weight_test
from stein_ext.gof.nystrom import nystrom_ksd_test
from stein_ext.gof.relative import relative_ksd_test
from stein_ext.gof.results import (
    AggregatedResult,
    CriticResult,
    FSSDResult,
    ModeWeightResult,
    RelativeResult,
    ResampledResult,
    SteinTestResult,
)

__all__ = [
    "CATALOGUE",
    "SCORE_TESTS",
    "AggregatedResult",
    "CriticResult",
    "FSSDResult",
    "ModeWeightResult",
    "RelativeResult",
    "ResampledResult",
    "SteinTestResult",
    "aggregated_ksd_test",
    "discrete_ksd_test",
    "fssd_test",
    "incomplete_ksd_test",
    "ksd_test",
    "linear_ksd_test",
    "lsd_test",
    "mode_weight_test",
    "nystrom_ksd_test",
    "relative_ksd_test",
    "stein_identity_test",
]
