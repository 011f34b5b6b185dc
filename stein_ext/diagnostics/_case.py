"""All that the scores show of a run: a report without sizes, and what the sizes will need."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from stein_ext.dependence import in_order
from stein_ext.diagnostics import _faults, _mistakes
from stein_ext.diagnostics._equations import Standard
from stein_ext.diagnostics._evidence import Evidence
from stein_ext.diagnostics.convergence import rhat_and_ess
from stein_ext.diagnostics.outcome import ChainSummary, ParameterSummary, Verdict
from stein_ext.diagnostics.report import Report
from stein_ext.draws import Draws
from stein_ext.gof._wild import is_warm_up, wild_draws, wild_rows

FINDING_SHARE = 1 / 2  # of alpha, so that a right run seldom has a finding
_MOST_DIVERGENT = 0.0015  # of the draws. Right runs have up to about 0.001, and funnels more
_MOST_STRAYS = 0.01  # of the draws


class Case(NamedTuple):
    report: Report  # whose findings are those about chains
    run: Draws  # in order, and equally weighted
    faults: list[_faults.Fault] | None  # None where a frozen chain or a warm-up puts every parameter wrong
    is_misread: bool  # so that sizes would mean nothing
    is_stuck: bool  # so that a part of the model may never have been reached

    @classmethod
    def of(cls, given: Draws, weigh: Callable[[Draws], Evidence], alpha: float) -> "Case":
        (run, notes), warnings = in_order(given), list[str]()
        is_in_order, are_merged = run is given, len(run.lengths) < len(given.lengths)
        if are_merged and given.weights is None:  # as from one seed, which is a mistake
            warnings, notes = [f"{notes[0]}."], notes[1:]
        evidence = weigh(run)
        rhat, ess = rhat_and_ess(run.rows.split(run.lengths))
        stays = _faults.long_stays(run) if is_in_order else []
        standard, rejects = evidence.standard, evidence.joint.pvalue <= alpha
        frozen = [stay for stay in stays if stay.is_most_of_it]
        too_short, unlike = _mistakes.unjudgeable(run, evidence, rhat, ess)
        swapped, is_void = _mistakes.swapped_axes(given, standard if is_in_order else Standard.of(given, "auto"))
        warm_up = _mistakes.warm_up(run, standard) if is_in_order else []
        wild = wild_draws(run, is_wild := wild_rows(run))
        diverges = sum(given.divergences or ()) > max(1, _MOST_DIVERGENT * len(given.rows))
        verdict: Verdict = "pass"
        if rejects and not (too_short or is_void):
            verdict = "fail"
        elif too_short or is_void or unlike or stays or warm_up or wild or diverges:
            verdict = "inconclusive"

        level, findings, wrong_sign = alpha * FINDING_SHARE, [], []
        if verdict != "pass":
            findings = _faults.chain_findings(evidence, run, frozen, level)
            wrong_sign = _mistakes.wrong_sign(standard)
        faults: list[_faults.Fault] | None = None if frozen or (wild and (warm_up or is_warm_up(run, is_wild))) else []
        if verdict == "fail" and faults is not None:
            # A few strays are a symptom, and would hide the rest.
            tame = run._where(~is_wild) if wild and is_wild.double().mean() <= _MOST_STRAYS else run
            faults = _faults.faults(evidence if tame is run else weigh(tame), tame, level)
            warnings += _mistakes.constrained_values(
                run, standard, sorted({k for each in faults for k in each.columns})
            )
        warnings = wrong_sign + warnings + swapped + (warm_up or wild) + too_short
        if not frozen:
            warnings += _mistakes.sticking(run, standard, stays[0]) if stays else unlike

        shares = torch.tensor(given.lengths, dtype=torch.float64) / len(run.rows)
        blame = (shares if are_merged else _faults.blame(evidence)).tolist()
        chains = zip(given.lengths, blame, given.divergences or [None] * len(blame), strict=True)
        strengths = _faults.relative_sizes(evidence, alpha).tolist()
        report = Report(
            verdict=verdict,
            pvalue=evidence.joint.pvalue,
            alpha=alpha,
            findings=tuple(findings),
            warnings=tuple(warnings),
            chains=tuple(ChainSummary(f"chain {index}", *each) for index, each in enumerate(chains)),
            parameters=tuple(map(ParameterSummary, run._labels, rhat.tolist(), ess.tolist(), strengths)),
            detectable_shift=_faults.detectable_shift(evidence, alpha),
            notes=notes,
        )
        return cls(report, run, faults, bool(wrong_sign) or is_void, bool(stays) or diverges)
