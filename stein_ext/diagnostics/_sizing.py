"""A case's report, with the sizes of its errors, and judged by a tolerance if there is one."""

from collections.abc import Callable
from dataclasses import replace

import torch
from scipy.special import ndtri

from stein_ext.diagnostics import _findings
from stein_ext.diagnostics._case import Case
from stein_ext.diagnostics._mistakes import listed
from stein_ext.diagnostics._sizes import Sizes
from stein_ext.diagnostics.report import Report
from stein_ext.draws import Draws
from stein_ext.gof._edges import Edges

Sizer = Callable[[Draws, float], Sizes]  # from a run, and its worth in independent draws


def sized(case: Case, sizer: Sizer | None, tolerance: float | None) -> Report:
    """Without a `sizer`, the sizes are withheld."""
    report, run, (n, d) = case.report, case.run, case.run.rows.shape
    worth = torch.tensor([each.ess for each in report.parameters], dtype=torch.float64).nan_to_num_(n).clamp_(1, n)
    sizes, is_beyond = Sizes.unknown(d), torch.zeros(2, d, dtype=torch.bool)
    if sizer is not None and not case.is_misread and (report.passed or not _may_be_cut_off(run)):
        sizes = sizer(run, worth.min().item())
    verdict, warnings, findings = report.verdict, list(report.warnings), list(report.findings)
    if tolerance is not None:
        errors = float(-ndtri(report.alpha / (4 * d)))  # one of all the sizes may fail the check, so Bonferroni's
        is_beyond = torch.stack([each.widened(errors).least > tolerance for each in sizes.both])
        is_within = torch.stack([each.most <= tolerance for each in sizes.both]).all(0)
        verdict = "fail" if is_beyond.any() else "pass" if is_within.all() and not case.is_stuck else "inconclusive"
        if verdict == "inconclusive" and not is_within.all():
            names = [name for name, is_in in zip(run._labels, is_within.tolist(), strict=True) if not is_in]
            warnings.append(
                f"the errors of {listed(names)} are shown to be neither within the tolerance nor beyond it."
            )
    if case.faults is not None and "fail" in (verdict, report.verdict):
        findings += _findings.ranked(case.faults, sizes, run, worth, report, is_beyond)
    columns = (each.tolist() for each in (*sizes.shift, *map(torch.exp, sizes.log_scale)))
    parameters = [
        replace(each, shift=shift, scale=scale, shift_interval=(low, high), scale_interval=(least, most))
        for each, shift, low, high, scale, least, most in zip(report.parameters, *columns, strict=True)
    ]
    return replace(
        report,
        verdict=verdict,
        tolerance=tolerance,
        findings=() if verdict == "pass" else tuple(findings),
        warnings=tuple(warnings),
        parameters=tuple(parameters),
        notes=(*report.notes, *filter(None, [sizes.note])),
    )


def _may_be_cut_off(run: Draws) -> bool:
    """At a bound that the scores do not show, so that they would describe another model."""
    return (edges := Edges.of(run)) is not None and edges.is_sure
