"""One call that says whether a sampler is right, and where it is wrong."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from stein_ext._util.fixed import fixed_columns, left_out
from stein_ext._util.inputs import as_level, as_positive, check_choice, check_generator
from stein_ext._util.memory import check_fits
from stein_ext._util.run import BackendName, Run
from stein_ext.diagnostics import _apart, _modes
from stein_ext.diagnostics._case import Case
from stein_ext.diagnostics._evidence import Evidence
from stein_ext.diagnostics._sizes import sizes_of
from stein_ext.diagnostics._sizing import Sizer, sized
from stein_ext.diagnostics.report import Report
from stein_ext.draws import Draws
from stein_ext.gof._preamble import check_importance_weights, check_size
from stein_ext.gof._verdict import RETEST_SHARE, standing_doubt
from stein_ext.gof.modes import known_log_prob
from stein_ext.intake import checked
from stein_ext.intake.bounded import said_of
from stein_ext.types import LogDensity, Sample, Score

_LEAST_DRAWS, _DRAWS_IN_THE_TAIL, _LEAST_ALPHA = 999, 20, 1e-4
_BYTES_PER_VALUE = 112  # of x, at the peak


def check(
    x: Sample,
    score: Score | None = None,
    *,
    names: Any = None,
    alpha: float = 0.05,
    tolerance: float | None = None,
    divergences: Sequence[int] | None = None,
    weights: Any = None,
    log_prob: LogDensity | None = None,
    modes: bool = True,
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
) -> Report:
    """Check whether a sampler's draws come from the model whose score is `score`.

    `x` must be without warm-up, and unconstrained unless the model states its support. The rows may be independent or
    not, in any units, and have importance `weights`. For the report, `names` labels the parameters and `divergences`
    counts those of each chain.

    Each parameter gets its marginal `shift` and `scale`: from the scores where those suffice, and else from short
    chains, if the model can be evaluated. With a `tolerance`, the verdict is a pass if every |shift| and |log scale| is
    shown to be within it, a fail if one is shown to be beyond it, and otherwise inconclusive.

    Where the log density is at hand, from the model or as `log_prob` of `(n, d)` points, it is searched for modes, and
    their weights are tested too, unless `modes` is false. With `log_prob`, `score` may be left out.

    >>> x = torch.randn(4, 500, 2, generator=torch.Generator().manual_seed(0))
    >>> report = check(x * torch.tensor([1.0, 0.7]), torch.neg, names=["mu", "log sigma"])
    >>> report.verdict, report.findings[0].name, report.findings[0].kind
    ('fail', 'log sigma', 'scale')
    """
    check_generator(generator)
    if (alpha := as_level(alpha)) < _LEAST_ALPHA:
        raise ValueError(f"alpha must be at least {_LEAST_ALPHA:g}, not {alpha:g}")
    tolerance = None if tolerance is None else as_positive(tolerance, "tolerance")
    check_choice(modes, "modes", (True, False))
    known: Any = {"names": names, "divergences": divergences, "log_prob": log_prob, "weights": weights}
    whole = checked(x, score, Run.of(backend), unconstrains=True, **known)
    check_size(len(whole.rows), 4)
    check_importance_weights(whole)
    check_fits(
        _BYTES_PER_VALUE * whole.rows.numel(), torch.device("cpu"), "check", ": thin the chains", within_limits=True
    )
    draws = max(_LEAST_DRAWS, math.ceil(_DRAWS_IN_THE_TAIL / alpha) - 1)
    weigh = partial(Evidence.of, draws=draws, generator=generator, backend=backend)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        on_the_host = whole._mapped(torch.Tensor.cpu, ("rows", "_scores", "weights"))._with(names=whole._labels)
        judge = partial(_judged, on_the_host, weigh, draws, tolerance)
        sizer = partial(sizes_of, whole, generator, backend)
        if not modes or known_log_prob(whole) is None:
            return judge(alpha, sizer)
        return _modes.with_modes(judge, sizer, whole, alpha, generator, log_prob is not None)


def _judged(
    given: Draws,
    weigh: Callable[[Draws], Evidence],
    draws: int,
    tolerance: float | None,
    alpha: float,
    sizer: Sizer | None,
) -> Report:
    """The report, once the reasons for which a right sample would fail have been weighed."""
    given, remarks = _without_fixed_parameters(given)
    case = Case.of(given, weigh, alpha)
    if reason := _excuse(given, case.report, lambda part: Case.of(part, weigh, alpha).report, draws):
        report = replace(case.report, verdict="inconclusive", findings=(), warnings=(reason,), tolerance=tolerance)
    else:
        report = sized(case, sizer, tolerance)
    if given.divergences and (count := sum(given.divergences)):
        remarks.append(
            f"{count:,} of the {len(given.rows):,} draws diverged, so the sampler may be missing a region of high "
            "curvature, such as the neck of a funnel. Reparametrise, or take smaller steps."
        )
    notes = [] if given._space is None else [said_of(given._space.model)]
    return replace(report, warnings=(*report.warnings, *remarks), notes=(*notes, *report.notes))


def _excuse(given: Draws, report: Report, report_of: Callable[[Draws], Report], draws: int) -> str | None:
    def pvalue_of(again: Report) -> float:
        return again.pvalue if again.verdict == "fail" else 1.0

    alpha, fails = report.alpha, report.verdict == "fail"
    doubt = standing_doubt(given, not report.passed, lambda remedy: pvalue_of(report_of(remedy(given))), alpha, draws)
    if doubt and (fails or doubt.is_sure):
        return doubt.reason
    if report.passed or not (apart := _apart.modes_of(given)):
        return None
    reports = [report_of(mode) for mode in apart[0]]
    is_each_right = min(map(pvalue_of, reports)) > alpha * RETEST_SHARE
    return apart[1] if is_each_right and (fails or any(each.verdict != "inconclusive" for each in reports)) else None


def _without_fixed_parameters(run: Draws) -> tuple[Draws, list[str]]:
    if not (fixed := fixed_columns(run.rows, run.scores)):
        return run, []
    kept = sorted(set(range(run.rows.shape[1])) - set(fixed))
    return run._columns(kept), [left_out([run._labels[k] for k in fixed])]
