"""Exact Stein discrepancies and goodness-of-fit tests, on fused CPU and CUDA kernels."""

import importlib
from types import ModuleType

from stein_ext import _stored, types
from stein_ext._util import arguments as _arguments
from stein_ext._util import openmp as _openmp
from stein_ext._util.checks import ResultOverflowError
from stein_ext._util.warn import BackendWarning
from stein_ext._version import __version__
from stein_ext.answers import Comparison, Summary, compare, summary
from stein_ext.build_info import Info, info
from stein_ext.diagnostics import Finding, KSDDiagnostics, ParameterSummary, Report, check, ksd_diagnostics
from stein_ext.discrepancies import (
    SteinTerms,
    cumulative_ksd,
    kernel_matvec,
    ksd,
    ksd_squared,
    mmd_squared,
    stein_gram,
    stein_matvec,
    stein_terms,
    witness,
)
from stein_ext.discrepancies.discrete import discrete_ksd_squared
from stein_ext.draws import Draws
from stein_ext.estimation import Expectation, expectation
from stein_ext.estimation.score import estimate_score
from stein_ext.gof import (
    AggregatedResult,
    CriticResult,
    FSSDResult,
    ModeWeightResult,
    RelativeResult,
    ResampledResult,
    SteinTestResult,
    aggregated_ksd_test,
    discrete_ksd_test,
    fssd_test,
    incomplete_ksd_test,
    ksd_test,
    linear_ksd_test,
    lsd_test,
    mode_weight_test,
    nystrom_ksd_test,
    relative_ksd_test,
    stein_identity_test,
)
from stein_ext.gof._resampling.autocorrelation import AutocorrelationWarning
from stein_ext.intake import flatten_events, from_log_prob, unconstrain
from stein_ext.kernels import IMQ, RBF, Kernel, Linear, Matern52, Radial, Tilted, Whitened, median_bandwidth
from stein_ext.kernels.default import ScalingWarning
from stein_ext.learned import AffineCritic, MLPCritic, lsd, stein_operator
from stein_ext.learned.training import TrainingCurves
from stein_ext.models import BernoulliRBM, GaussBernRBM, Ising, score_from_log_prob
from stein_ext.particles import NotArrivedError, ksd_descent, svgd
from stein_ext.readers import read_array, read_draws, read_stan, read_text
from stein_ext.readers.samplers import (
    from_arviz,
    from_cmdstanpy,
    from_emcee,
    from_numpyro,
    from_pymc,
    from_pyro,
)
from stein_ext.selection import Compression, compress, stein_weights, thin
from stein_ext.sketching import Estimate, Sketch, approximate_ksd

_stored.install()
_openmp.survive_forks()

__all__ = [
    "IMQ",
    "RBF",
    "AffineCritic",
    "AggregatedResult",
    "AutocorrelationWarning",
    "BackendWarning",
    "BernoulliRBM",
    "Comparison",
    "Compression",
    "CriticResult",
    "Draws",
    "Estimate",
    "Expectation",
    "FSSDResult",
    "Finding",
    "GaussBernRBM",
    "Info",
    "Ising",
    "KSDDiagnostics",
    "Kernel",
    "Linear",
    "MLPCritic",
    "Matern52",
    "ModeWeightResult",
    "NotArrivedError",
    "ParameterSummary",
    "Radial",
    "RelativeResult",
    "Report",
    "ResampledResult",
    "ResultOverflowError",
    "ScalingWarning",
    "Sketch",
    "SteinTerms",
    "SteinTestResult",
    "Summary",
    "Tilted",
    "TrainingCurves",
    "Whitened",
    "__version__",
    "aggregated_ksd_test",
    "approximate_ksd",
    "check",
    "compare",
    "compress",
    "cumulative_ksd",
    "discrete_ksd_squared",
    "discrete_ksd_test",
    "estimate_score",
    "expectation",
    "flatten_events",
    "from_arviz",
    "from_cmdstanpy",
    "from_emcee",
    "from_log_prob",
    "from_numpyro",
    "from_pymc",
    "from_pyro",
    "fssd_test",
    "incomplete_ksd_test",
    "info",
    "kernel_matvec",
    "ksd",
    "ksd_descent",
    "ksd_diagnostics",
    "ksd_squared",
    "ksd_test",
    "linear_ksd_test",
    "lsd",
    "lsd_test",
    "median_bandwidth",
    "mmd_squared",
    "mode_weight_test",
    "nystrom_ksd_test",
    "read_array",
    "read_draws",
    "read_stan",
    "read_text",
    "relative_ksd_test",
    "score_from_log_prob",
    "stein_gram",
    "stein_identity_test",
    "stein_matvec",
    "stein_operator",
    "stein_terms",
    "stein_weights",
    "summary",
    "svgd",
    "thin",
    "types",
    "unconstrain",
    "witness",
]
_arguments.describe_shared(globals()[name] for name in __all__)


def __getattr__(name: str) -> ModuleType:
    # On first use, since some need an optional package.
    if name in ("compat", "distributed", "jax", "plot"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
