"""Keeps the module paths of earlier releases working, for imports, attribute access and pickles."""

import sys
from types import ModuleType
from typing import Any

from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util.inputs import BackendName
from stein_ext._util.windows import Window
from stein_ext.kernels import Kernel

# Each old path, and the modules that now hold its names. The first to have a name gives it.
_MOVED = {
    "critics": ["learned.critics"],
    "fssd": ["gof.fssd"],
    "ksd_tests": ["gof.ksd", "gof.aggregated", "gof._preamble", "_released"],
    "lsd_tests": ["gof.lsd", "gof.identity"],
    "operators": ["learned.operators"],
    "rbm": ["models.rbm"],
    "results": ["gof.results"],
    "scalable_tests": ["gof.linear", "gof.incomplete", "gof.nystrom"],
    "scores": ["models.scores"],
}

# A pickle names a class by its module, and so does the allowlist of `torch.load`. So these keep the released one.
_STORED = {
    "critics": ["AffineCritic", "MLPCritic"],
    "diagnostics": ["KSDDiagnostics"],
    "discrepancies": ["SteinTerms"],
    "kernels": ["IMQ", "Kernel", "Matern52", "RBF"],
    "rbm": ["GaussBernRBM"],
    "results": ["SteinTestResult", "TrainingCurves"],
}


def window_forms(
    multipliers: Tensor, x: Tensor, scores: Tensor, kernel: Kernel, window: Window, *options: Any
) -> Tensor:
    return Pairs(x, scores, kernel, *options).forms(multipliers, window)


def window_total(x: Tensor, scores: Tensor, kernel: Kernel, window: Window, backend: BackendName) -> Tensor:
    return Pairs(x, scores, kernel, backend).total(window)


def install() -> None:
    for old, homes in _MOVED.items():
        modules = [sys.modules[f"stein_ext.{home}"] for home in homes]
        module = modules[0]
        if len(modules) > 1:
            module = ModuleType(f"stein_ext.{old}")
            for home in reversed(modules):
                vars(module).update({name: value for name, value in vars(home).items() if name[0] != "_"})
        sys.modules[f"stein_ext.{old}"] = module
        setattr(sys.modules["stein_ext"], old, module)
    for old, names in _STORED.items():
        for name in names:
            getattr(sys.modules[f"stein_ext.{old}"], name).__module__ = f"stein_ext.{old}"
