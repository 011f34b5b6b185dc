"""What is wrong with a sample, and where."""

from stein_ext.diagnostics.contributions import KSDDiagnostics, ksd_diagnostics

__all__ = ["KSDDiagnostics", "ksd_diagnostics"]
