"""What every test returns."""

from dataclasses import dataclass, field

from torch import Tensor

from stein_ext.kernels import Kernel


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
        lines = [f"  {name:<10} {value}" for name, value in rows.items()]
        return "\n".join([f"{self.method}: {verdict} at alpha = {self.alpha:g}", *lines])
