"""What every test returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from stein_ext.kernels import Kernel


class TrainingCurves(NamedTuple):
    """How a critic's training went. The critic kept is the one with the largest `validation_t`."""

    objective: Tensor  # the penalised objective on the minibatch of each step
    validation_steps: Tensor
    validation_t: Tensor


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
    critic: Callable[[Tensor], Tensor] | None = field(default=None, repr=False)
    curves: TrainingCurves | None = field(default=None, repr=False)
    flip_probability: float | None = None  # of the Markov bootstrap
    autocorrelation_time: float | None = None
    locations: Tensor | None = field(default=None, repr=False)  # of the FSSD, the most telling first
    singles: "tuple[SteinTestResult, ...]" = field(default=(), repr=False)  # of the aggregated test, per bandwidth

    @property
    def reject(self) -> bool:
        return self.pvalue <= self.alpha

    def __str__(self) -> str:
        verdict = "reject the model" if self.reject else "no evidence against the model"
        rows: dict[str, object] = {"statistic": f"{self.statistic:.6g}", "p-value": f"{self.pvalue:.4g}"}
        rows["points"] = f"{self.n:,}"
        if self.kernel is not None:
            rows["kernel"] = self.kernel
        if self.null_distribution is not None:
            rows["resamples"] = f"{len(self.null_distribution):,}"
        if self.flip_probability is not None:
            rows["flips"] = (
                f"probability {self.flip_probability:.3g}; the autocorrelation time is {self.autocorrelation_time:.3g}"
            )
        lines = [f"  {name:<10} {value}" for name, value in rows.items()]
        return "\n".join([f"{self.method}: {verdict} at alpha = {self.alpha:g}", *lines])
