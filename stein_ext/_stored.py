"""The names under which pickles know the classes that have moved.

The allowlist of `torch.load` also knows a class by its module and its name. So each keeps the module that was stored.
"""

import pkgutil
import sys
from types import ModuleType

# From a stored name to today's class, both within stein_ext.
_CLASSES = {
    "critics.AffineCritic": "AffineCritic",
    "critics.MLPCritic": "MLPCritic",
    "diagnostics.KSDDiagnostics": "KSDDiagnostics",
    "diagnostics.report.ChainSummary": "diagnostics.outcome.ChainSummary",
    "diagnostics.report.Finding": "Finding",
    "diagnostics.report.ModeSummary": "diagnostics.outcome.ModeSummary",
    "diagnostics.report.ParameterSummary": "diagnostics.outcome.ParameterSummary",
    "discrepancies.SteinTerms": "SteinTerms",
    "kernels.IMQ": "IMQ",
    "kernels.Matern52": "Matern52",
    "kernels.RBF": "RBF",
    "models.samples._OnEvents": "draws.functions.Scorer",
    "rbm.GaussBernRBM": "GaussBernRBM",
    "readers.draws.Draws": "Draws",
    "readers.draws._DrawsWithRoom": "Draws",
    "results.SteinTestResult": "SteinTestResult",
    "results.TrainingCurves": "TrainingCurves",
}


def install() -> None:
    for stored, today in _CLASSES.items():
        path, _, name = f"stein_ext.{stored}".rpartition(".")
        kind = pkgutil.resolve_name(f"stein_ext:{today}")
        if kind.__name__ == name:
            kind.__module__ = path
        else:
            kind = type(name, (kind,), {"__module__": path})
        setattr(sys.modules.setdefault(path, ModuleType(path)), name, kind)
