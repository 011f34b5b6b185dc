"""What is wrong with a sample, and where."""

from stein_ext.diagnostics.contributions import KSDDiagnostics, ksd_diagnostics
from stein_ext.diagnostics.outcome import ChainSummary, Finding, ParameterSummary
from stein_ext.diagnostics.report import Report
from stein_ext.diagnostics.sampler import check

__all__ = ["ChainSummary", "Finding", "KSDDiagnostics", "ParameterSummary", "Report", "check", "ksd_diagnostics"]
