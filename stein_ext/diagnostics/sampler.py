"""One call that says whether a sampler is right, and where it is wrong."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from stein_ext._util.fixed import fixed_columns, left_out
from stein_ext._util.inputs import as_level, check_choice, check_generator
from stein_ext._util.run import BackendName, Run
from stein_ext.dependence import in_order
from stein_ext.diagnostics import _apart, _findings, _mistakes, _modes
from stein_ext.diagnostics._equations import Standard
from stein_ext.diagnostics._evidence import Evidence
from stein_ext.diagnostics.convergence import rhat_and_ess
from stein_ext.diagnostics.outcome import ChainSummary, ParameterSummary, Verdict
from stein_ext.diagnostics.report import Report
from stein_ext.draws import Draws
from stein_ext.gof._preamble import check_importance_weights, check_size
from stein_ext.gof._verdict import RETEST_SHARE, standing_doubt
from stein_ext.gof._wild import wild_draws, wild_rows
from stein_ext.gof.modes import known_log_prob
from stein_ext.intake import checked
from stein_ext.intake.bounded import said_of
from stein_ext.types import LogDensity, Sample, Score

_LEAST_DRAWS, _DRAWS_IN_THE_TAIL, _LEAST_ALPHA = 999, 20, 1e-4
_MOST_STRAYS = 0.01  # of a chain
_FINDING_SHARE = 1 / 2  # of alpha, so that a right run seldom has a finding


def check(
    x: Sample,
    score: Score | None = None,
    *,
    names: Any = None,
    alpha: float = 0.05,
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
    check_choice(modes, "modes", (True, False))
    known: Any = {"names": names, "divergences": divergences, "log_prob": log_prob, "weights": weights}
    whole = checked(x, score, Run.of(backend), unconstrains=True, **known)
    check_size(len(whole.rows), 4)
    check_importance_weights(whole)
    draws = max(_LEAST_DRAWS, math.ceil(_DRAWS_IN_THE_TAIL / alpha) - 1)
    weigh = partial(Evidence.of, draws=draws, generator=generator, backend=backend)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        on_the_host = whole._mapped(torch.Tensor.cpu, ("rows", "_scores", "weights"))._with(names=whole._labels)
        if not modes or known_log_prob(whole) is None:
            return _judged(on_the_host, weigh, draws, alpha)
        return _modes.with_modes(
            partial(_judged, on_the_host, weigh, draws), whole, alpha, generator, log_prob is not None
        )


def _judged(given: Draws, weigh: Callable[[Draws], Evidence], draws: int, alpha: float) -> Report:
    """The report, once the reasons for which a right sample would fail have been weighed."""
    given, remarks = _without_fixed_parameters(given)
    report = _report(given, weigh, alpha)
    if reason := _excuse(given, report, lambda part: _report(part, weigh, alpha), draws):
        report = replace(report, verdict="inconclusive", findings=(), warnings=(reason,))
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


def _are_strays(run: Draws, is_wild: torch.Tensor) -> bool:
    return all(not chain[0] and chain.double().mean() <= _MOST_STRAYS for chain in is_wild.split(run.lengths))


def _report(given: Draws, weigh: Callable[[Draws], Evidence], alpha: float) -> Report:
    (run, notes), warnings = in_order(given), list[str]()
    is_in_order, are_merged = run is given, len(run.lengths) < len(given.lengths)
    if are_merged and given.weights is None:  # as from one seed, which is a mistake
        warnings, notes = [f"{notes[0]}."], notes[1:]
    evidence = weigh(run)
    rhat, ess = rhat_and_ess(run.rows.split(run.lengths))
    stays = _findings.long_stays(run) if is_in_order else []
    standard, rejects = evidence.standard, evidence.joint.pvalue <= alpha
    frozen = [stay for stay in stays if stay.is_most_of_it]
    too_short, unlike = _mistakes.unjudgeable(run, evidence, rhat, ess)
    swapped, is_void = _mistakes.swapped_axes(given, standard if is_in_order else Standard.of(given, "auto"))
    warm_up = _mistakes.warm_up(run, standard) if is_in_order else []
    wild = wild_draws(run, is_wild := wild_rows(run))
    verdict: Verdict = "pass"
    if rejects and not (too_short or is_void):
        verdict = "fail"
    elif too_short or is_void or unlike or stays or warm_up or wild:
        verdict = "inconclusive"

    level, findings = alpha * _FINDING_SHARE, []
    if verdict != "pass":
        findings = _findings.chain_findings(evidence, run, frozen, level)
        warnings = [*_mistakes.wrong_sign(standard), *warnings]
    # A frozen chain or wild draws put every parameter wrong. A few strays are a symptom, so the rest is searched.
    if verdict == "fail" and not frozen and (not wild or (not warm_up and _are_strays(run, is_wild))):
        tame = run._where(~is_wild) if wild else run
        findings += _findings.faults(weigh(tame) if wild else evidence, tame, level)
        named = {finding.name for finding in findings}
        warnings += _mistakes.constrained_values(
            run, standard, [k for k, name in enumerate(run._labels) if name in named]
        )
    warnings += swapped + (warm_up or wild) + too_short
    if not frozen:
        warnings += _mistakes.sticking(run, standard, stays[0]) if stays else unlike

    blame = [length / len(run.rows) for length in given.lengths] if are_merged else _findings.blame(evidence).tolist()
    chains = zip(given.lengths, blame, given.divergences or [None] * len(blame), strict=True)
    parameters = zip(
        run._labels, rhat.tolist(), ess.tolist(), _findings.relative_sizes(evidence, alpha).tolist(), strict=True
    )
    return Report(
        verdict=verdict,
        pvalue=evidence.joint.pvalue,
        alpha=alpha,
        findings=tuple(findings),
        warnings=tuple(warnings),
        chains=tuple(ChainSummary(f"chain {index}", *each) for index, each in enumerate(chains)),
        parameters=tuple(ParameterSummary(*each) for each in parameters),
        detectable_shift=_findings.detectable_shift(evidence, alpha),
        notes=notes,
    )
