"""The part of `check` that needs the log density: the weights of the modes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from stein_ext._util.warn import recorded
from stein_ext.diagnostics._sizing import Sizer
from stein_ext.diagnostics.outcome import Finding, ModeSummary
from stein_ext.diagnostics.report import Report
from stein_ext.draws import Draws
from stein_ext.gof.modes import FEWEST_POINTS, OneModeError, known_log_prob, mode_weight_test
from stein_ext.gof.results import describe_point

_SHARE = 1 / 4  # of alpha
_MOST_COLUMNS = 300  # the search holds a matrix for each of its starts


def _has_one_mode(model: Any) -> bool:
    """Each of torch's and NumPyro's own families has, once it is unconstrained or wrapped round its circle."""
    while type(model).__name__ in ("Independent", "ExpandedDistribution"):
        model = model.base_dist
    is_theirs = type(model).__module__.startswith(("torch.distributions.", "numpyro.distributions."))
    return is_theirs and not type(model).__name__.startswith(("Mixture", "Transformed", "Folded", "Sine"))


def with_modes(
    judge: Callable[[float, Sizer | None], Report],
    sizer: Sizer,
    run: Draws,
    alpha: float,
    generator: torch.Generator | None,
    is_asked_for: bool,
) -> Report:
    """`judge` gives the rest of the check, at a level."""
    if _has_one_mode(known_log_prob(run) if run._space is None else run._space.model):
        return replace(judge(alpha, sizer), modes=())

    def without(cause: str) -> Report:
        report = judge(alpha, sizer)
        return replace(report, notes=(*report.notes, f"there was no search for other modes, since {cause}"))

    if len(run.rows) < FEWEST_POINTS:
        return without("the draws are too few")
    if run.rows.shape[1] > _MOST_COLUMNS and not is_asked_for:
        return without("the parameters are too many")
    try:
        with recorded(silently=True):  # the rest of the check says more about how the chains are laid out
            result = mode_weight_test(run._with(_has_chain_axis=True), alpha=alpha * _SHARE, generator=generator)
    except OneModeError:
        return replace(judge(alpha, sizer), modes=())
    except (ValueError, RuntimeError) as error:
        if is_asked_for:
            raise
        return without(f"the log density failed away from the draws ({str(error).splitlines()[0][:200]})")
    # Sizes are found near the draws, and would miss what wrong weights do.
    report = judge(alpha * (1 - _SHARE), None if result.reject else sizer)
    pvalue = min(1.0, result.pvalue / _SHARE)
    modes = tuple(ModeSummary(tuple(place), *shares) for place, *shares in zip(*result.details().values(), strict=True))
    report = replace(report, alpha=alpha, pvalue=min(report.pvalue / (1 - _SHARE), pvalue), modes=modes)
    if not result.reject:
        return report
    index, mode = max(
        enumerate(modes), key=lambda each: (round(abs(each[1].model_share - each[1].share), 3), -each[1].share)
    )
    shares = f"has {mode.share:.1%} of the draws, but {mode.model_share:.1%} of the model's mass"
    description = f"{shares}, at {describe_point(mode.location)}"
    finding = Finding(f"mode {index}", "mode", mode.share - mode.model_share, pvalue, description)
    # Between far modes, that is the shift of the mean.
    is_small = finding.size**2 < (report.tolerance or 0) ** 2 * mode.model_share * (1 - mode.model_share)
    return replace(report, verdict="inconclusive" if is_small else "fail", findings=(finding, *report.findings))
