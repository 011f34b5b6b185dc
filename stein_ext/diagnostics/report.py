"""What `check` returns."""

import math
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from stein_ext.diagnostics import _html, _text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class Finding:
    """What is wrong with one parameter or chain. `pvalue` is corrected for everything that the check looked at.

    | `kind` | `size` |
    |---|---|
    | `"location"` | The sample's mean less the model's, in standard deviations |
    | `"scale"` | The sample's standard deviation over the model's |
    | `"skew"`, `"tails"` | The standardised equation: positive for a long right tail, or for heavy tails |
    | `"correlation"` | That of the parameter's score with another parameter, which should be zero |
    | `"stuck"` | The share of the draws for which it stands still |
    | `"chain"` | Its share of the blame |
    | `"mode"` | Its share of the draws, less its share of the model |
    """

    name: str
    kind: str
    size: float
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
    name: str
    rhat: float  # NaN where it is undefined
    ess: float
    evidence: float  # its largest standardised equation, over the size at which that alone would fail the check


@dataclass(frozen=True)
class ModeSummary:
    location: tuple[float, ...]
    share: float  # of the draws
    model_share: float


@dataclass(frozen=True, kw_only=True)
class Report:
    """Whether the draws come from the model, and if not, where they differ. It prints as text, or as HTML."""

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

    def to_dict(self) -> dict[str, Any]:
        """In values that strict JSON can hold: None stands for what is not finite."""
        return _plain(asdict(self) | {"rhat": self.rhat, "ess": self.ess})

    def to_html(self) -> str:
        """A page that needs no other file."""
        return _html.page(self)

    def plot(self) -> "Figure":
        """Each parameter's evidence, R-hat and ESS, and each chain's blame. It needs matplotlib."""
        from stein_ext.diagnostics._figure import draw

        return draw(self)

    def __str__(self) -> str:
        return _text.text(self)

    def _repr_html_(self) -> str:
        return _html.fragment(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
