"""One call that says whether a sampler is right, and where it is wrong."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from stein_ext._util.fixed import fixed_columns, left_out
from stein_ext._util.inputs import as_level, check_generator
from stein_ext._util.run import BackendName, Run
from stein_ext.diagnostics import _findings, _mistakes, _modes
from stein_ext.diagnostics._evidence import Evidence
from stein_ext.diagnostics.convergence import rhat_and_ess
from stein_ext.diagnostics.outcome import ChainSummary, ParameterSummary, Verdict
from stein_ext.diagnostics.report import Report
from stein_ext.draws import Draws
from stein_ext.gof._preamble import check_size
from stein_ext.intake import checked, refuse_weights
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
    log_prob: LogDensity | None = None,
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
) -> Report:
    """Check whether a sampler's draws come from the model whose score is `score`.

    `x` must be unconstrained, and without warm-up. The rows may be independent or not, and in any units.
    For the report, `names` labels the parameters and `divergences` counts those of each chain. With `log_prob`, the
    unnormalised log density of `(n, d)` points, the weights of the modes are tested too, and `score` may be left out.

    >>> x = torch.randn(4, 500, 2, generator=torch.Generator().manual_seed(0))
    >>> report = check(x * torch.tensor([1.0, 0.7]), torch.neg, names=["mu", "log sigma"])
    >>> report.verdict, report.findings[0].name, report.findings[0].kind
    ('fail', 'log sigma', 'scale')
    """
    check_generator(generator)
    if (alpha := as_level(alpha)) < _LEAST_ALPHA:
        raise ValueError(f"alpha must be at least {_LEAST_ALPHA:g}, not {alpha:g}")
    whole = checked(x, score, Run.of(backend), names=names, divergences=divergences, log_prob=log_prob)
    refuse_weights(whole, "check")
    check_size(len(whole.rows), 4)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        run, fixed = _without_fixed_parameters(whole._mapped(torch.Tensor.cpu)._with(names=whole._labels))
        draws = max(_LEAST_DRAWS, math.ceil(_DRAWS_IN_THE_TAIL / alpha) - 1)
        weigh = partial(Evidence.of, draws=draws, generator=generator, backend=backend)
        if whole.log_prob is None:
            return _report(run, weigh, alpha, fixed)
        return _modes.with_modes(lambda level: _report(run, weigh, level, fixed), whole, alpha, generator)


def _without_fixed_parameters(run: Draws) -> tuple[Draws, list[str]]:
    if not (fixed := fixed_columns(run.rows, run.scores)):
        return run, []
    kept = sorted(set(range(run.rows.shape[1])) - set(fixed))
    return run._columns(kept), [left_out([run._labels[k] for k in fixed])]


def _are_strays(run: Draws, is_wild: torch.Tensor) -> bool:
    return all(not chain[0] and chain.double().mean() <= _MOST_STRAYS for chain in is_wild.split(run.lengths))


def _report(run: Draws, weigh: Callable[[Draws], Evidence], alpha: float, warnings: list[str]) -> Report:
    evidence = weigh(run)
    rhat, ess = rhat_and_ess(run.rows.split(run.lengths))
    stays, standard, rejects = _findings.long_stays(run), evidence.standard, evidence.joint.pvalue <= alpha
    frozen = [stay for stay in stays if stay.is_most_of_it]
    too_short, unlike = _mistakes.unjudgeable(run, evidence, rhat, ess)
    (swapped, is_void), warm_up = _mistakes.swapped_axes(run, standard), _mistakes.warm_up(run, standard)
    wild = _mistakes.wild_draws(run, is_wild := _mistakes.wild_rows(standard))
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
    if run.divergences and (count := sum(run.divergences)):
        warnings.append(
            f"{count:,} of the {len(run.rows):,} draws diverged, so the sampler may be missing a region of high "
            "curvature, such as the neck of a funnel. Reparametrise, or take smaller steps."
        )

    chains = zip(
        run.lengths, _findings.blame(evidence).tolist(), run.divergences or [None] * len(run.lengths), strict=True
    )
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
    )
