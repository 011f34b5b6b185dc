"""What every test returns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

from torch import Tensor

from stein_ext.kernels import Kernel
from stein_ext.learned.training import TrainingCurves

_Doubted = TypeVar("_Doubted", bound="SteinTestResult")
_Result = TypeVar("_Result", bound="ResampledResult")


@dataclass(frozen=True, eq=False, kw_only=True)
class SteinTestResult:
    """The verdict on the null hypothesis that the sample comes from the model."""

    method: str
    statistic: float
    pvalue: float
    alpha: float
    n: int
    kernel: Kernel | None = None  # with the bandwidth that was used
    null_distribution: Tensor | None = field(default=None, repr=False)  # the resampled statistics
    warnings: tuple[str, ...] = ()  # the reasons to doubt the verdict
    inconclusive: bool = False  # the sample cannot be judged, and the warnings say why
    notes: tuple[str, ...] = ()  # what was found about the rows and the model, and allowed for

    @property
    def reject(self) -> bool:
        return self.pvalue <= self.alpha and not self.inconclusive

    def _doubted(self: _Doubted, reason: str) -> _Doubted:
        return replace(self, inconclusive=True, warnings=(*self.warnings, reason))

    def details(self) -> dict[str, Any]:
        """What the test found beyond its verdict, in values that JSON can hold."""
        return {}

    _VERDICTS: ClassVar[tuple[str, str]] = "no evidence against the model", "reject the model"

    def _own_rows(self) -> dict[str, object]:
        return {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first stored layout had one class for all results. The fields that are filled tell which it is now."""
        vars(self).update(state)
        kinds = {"critic": CriticResult, "locations": FSSDResult, "singles": AggregatedResult}
        unset = None, ()
        filled = [kind for name, kind in kinds.items() if all(state.get(name) is not each for each in unset)]
        if type(self) is SteinTestResult and (filled or self.null_distribution is not None):
            object.__setattr__(self, "__class__", filled[0] if filled else ResampledResult)

    def __str__(self) -> str:
        verdict = (
            "inconclusive, since the sample cannot be judged" if self.inconclusive else self._VERDICTS[self.reject]
        )
        rows: dict[str, object] = {"statistic": f"{self.statistic:.6g}", "p-value": f"{self.pvalue:.4g}"}
        if self.inconclusive:
            rows["p-value"] = f"{self.pvalue:.4g}, which is not to be trusted"
        rows["points"] = f"{self.n:,}"
        if self.kernel is not None:
            rows["kernel"] = self.kernel
        if self.null_distribution is not None:
            rows["resamples"] = f"{len(self.null_distribution):,}"
        lines = [f"  {name:<10} {value}" for name, value in (rows | self._own_rows()).items()]
        lines += [f"  {'note':<10} {note}" for note in self.notes]
        lines += [f"  {'warning':<10} {message}" for message in self.warnings]
        return "\n".join([f"{self.method}: {verdict} at alpha = {self.alpha:g}", *lines])


@dataclass(frozen=True, eq=False, kw_only=True)
class ResampledResult(SteinTestResult):
    """Of a test whose p-value is the statistic's rank among draws from its null distribution."""

    kernel: Kernel = field()
    null_distribution: Tensor = field(repr=False)
    bootstrap: str | None = None
    blocks: int | None = None  # that the automatic one gave a sign each
    flip_probability: float | None = None  # of the Markov bootstrap
    autocorrelation_time: float | None = None

    def details(self) -> dict[str, Any]:
        names = "bootstrap", "blocks", "flip_probability", "autocorrelation_time"
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _own_rows(self) -> dict[str, object]:
        if (flips := self.flip_probability) is None:
            return {"signs": f"one for each of {self.blocks:,} blocks of rows"} if self.blocks else {}
        return {"flips": f"probability {flips:.3g}; the autocorrelation time is {self.autocorrelation_time:.3g}"}

    @classmethod
    def of(cls: type[_Result], statistic: Tensor, null: Tensor, **rest: Any) -> _Result:
        pvalue = (1 + int((null >= statistic).sum())) / (1 + len(null))
        return cls(statistic=statistic.item(), pvalue=pvalue, null_distribution=null, **rest)


@dataclass(frozen=True, eq=False, kw_only=True)
class AggregatedResult(ResampledResult):
    """Of `aggregated_ksd_test`."""

    singles: tuple[ResampledResult, ...] = field(repr=False)  # one for each bandwidth


@dataclass(frozen=True, eq=False, kw_only=True)
class FSSDResult(ResampledResult):
    """Of `fssd_test`."""

    locations: Tensor = field(repr=False)  # the most telling first

    def details(self) -> dict[str, Any]:
        return super().details() | {"locations": self.locations.tolist()}


@dataclass(frozen=True, eq=False, kw_only=True)
class CriticResult(SteinTestResult):
    """Of a test of Stein's identity for one critic. `curves` show its training, if it had any."""

    critic: Callable[[Tensor], Tensor] = field(repr=False)
    curves: TrainingCurves | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class RelativeResult(SteinTestResult):
    """Of the null hypothesis that the model p fits at least as well as q."""

    standard_error: float  # of the statistic
    _VERDICTS = "no evidence that q fits better than p", "q fits better than p"

    def details(self) -> dict[str, Any]:
        return {"standard_error": self.standard_error}

    def _own_rows(self) -> dict[str, object]:
        return {"its error": f"{self.standard_error:.3g}"}


@dataclass(frozen=True, eq=False, kw_only=True)
class ModeWeightResult(SteinTestResult):
    """Of the null hypothesis that each mode has its due share of the sample."""

    modes: Tensor = field(repr=False)  # (modes, d)
    sample_shares: Tensor
    model_shares: Tensor
    autocorrelation_time: float | None = None  # of chains
    _VERDICTS = "no evidence against the modes' weights", "the modes' weights are wrong"

    def details(self) -> dict[str, Any]:
        return {name: getattr(self, name).tolist() for name in ("modes", "sample_shares", "model_shares")}

    def _own_rows(self) -> dict[str, object]:
        return {
            f"mode {k}": f"{share:.1%} of the sample and {due:.1%} of the model, at {describe_point(mode)}"
            for k, (mode, share, due) in enumerate(zip(*self.details().values(), strict=True))
        }


def describe_point(point: Sequence[float]) -> str:
    return f"({', '.join(f'{value:.4g}' for value in point[:4])}{', ...' * (len(point) > 4)})"


def upper_tail(t: float) -> float:
    """The p-value of a statistic that is standard normal under the model."""
    return math.erfc(t / math.sqrt(2)) / 2
