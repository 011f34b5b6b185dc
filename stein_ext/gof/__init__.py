"""Goodness-of-fit tests, one to a module."""

from stein_ext.gof.aggregated import aggregated_ksd_test
from stein_ext.gof.catalogue import CATALOGUE
from stein_ext.gof.fssd import fssd_test
from stein_ext.gof.identity import stein_identity_test
from stein_ext.gof.incomplete import incomplete_ksd_test
from stein_ext.gof.ksd import ksd_test
from stein_ext.gof.linear import linear_ksd_test
from stein_ext.gof.lsd import lsd_test
from stein_ext.gof.nystrom import nystrom_ksd_test
from stein_ext.gof.results import AggregatedResult, CriticResult, FSSDResult, ResampledResult, SteinTestResult

__all__ = [
    "CATALOGUE",
    "AggregatedResult",
    "CriticResult",
    "FSSDResult",
    "ResampledResult",
    "SteinTestResult",
    "aggregated_ksd_test",
    "fssd_test",
    "incomplete_ksd_test",
    "ksd_test",
    "linear_ksd_test",
    "lsd_test",
    "nystrom_ksd_test",
    "stein_identity_test",
]
