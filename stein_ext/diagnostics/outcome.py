"""What `check` found."""

import math
from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class Finding:
    """What is wrong with one parameter or chain. `pvalue` is corrected for everything that the check looked at.

    | `kind` | `size` |
    |---|---|
    | `"location"` | The parameter's `shift`; or else its bound, or NaN |
    | `"scale"` | Likewise its `scale` |
    | `"skew"`, `"tails"` | The standardised equation: positive for a long right tail, or for heavy tails |
    | `"correlation"` | That of the parameter's score with another parameter, which should be zero |
    | `"stuck"` | The share of the draws for which it stands still |
    | `"chain"` | Its share of the blame |
    | `"mode"` | Its share of the draws, less its share of the model |
    """

    name: str
    kind: str
    size: float = field(compare=False)  # since NaN is unequal to itself
    pvalue: float
    description: str

    def __str__(self) -> str:
        return f"{self.name}: {self.description}"


@dataclass(frozen=True)
class ChainSummary:
    name: str
    draws: int
    blame: float  # its share of the sample's departure from the model. The shares add up to 1
    divergences: int | None


@dataclass(frozen=True)
class ParameterSummary:
    """`shift` is the sample's mean less the model's, in the model's marginal standard deviations, and `scale` is the
    sample's standard deviation over the model's. Either is NaN where it cannot be told. Their intervals are at 95%. One
    with an open end gives a bound, where only that is known."""

    name: str
    rhat: float  # NaN where it is undefined
    ess: float
    evidence: float  # its largest standardised equation, over the size at which that alone would fail the check
    shift: float = field(default=math.nan, compare=False)  # since NaN is unequal to itself
    scale: float = field(default=math.nan, compare=False)
    shift_interval: tuple[float, float] = (-math.inf, math.inf)
    scale_interval: tuple[float, float] = (0.0, math.inf)


@dataclass(frozen=True)
class ModeSummary:
    location: tuple[float, ...]
    share: float  # of the draws
    model_share: float


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """Whether the draws come from the model, and if not, where they differ."""

    verdict: Verdict
    pvalue: float  # not to be trusted if the verdict is "inconclusive"
    alpha: float
    findings: tuple[Finding, ...]  # the worst first
    warnings: tuple[str, ...]
    chains: tuple[ChainSummary, ...]
    parameters: tuple[ParameterSummary, ...] = field(repr=False)
    # The shift of one mean, in standard deviations, that would be caught 4 times in 5: for the typical parameter, and
    # the hardest.
    detectable_shift: tuple[float, float]
    modes: tuple[ModeSummary, ...] | None = None  # None without a log density, and empty if it showed only one
    notes: tuple[str, ...] = ()  # what was found about the rows and the model, and allowed for
    tolerance: float | None = None  # by which the verdict was given, in place of the p-value

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def rhat(self) -> float:
        """The largest."""
        return max((each.rhat for each in self.parameters if not math.isnan(each.rhat)), default=math.nan)

    @property
    def ess(self) -> float:
        """The least bulk effective sample size."""
        return min((each.ess for each in self.parameters if not math.isnan(each.ess)), default=math.nan)
