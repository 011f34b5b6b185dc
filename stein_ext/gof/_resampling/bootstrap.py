"""The bootstrap of the U-statistic."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from stein_ext._util.inputs import as_level, as_number, check_choice
from stein_ext._util.memory import check_fits
from stein_ext._util.warn import warn
from stein_ext._util.windows import TRIANGLE, Window
from stein_ext.draws import Draws
from stein_ext.gof._preamble import check_size, warn_of_rows
from stein_ext.gof._resampling import multipliers as _multipliers
from stein_ext.gof._resampling.autocorrelation import MarkovPlan
from stein_ext.gof._resampling.draws import draws_for, warn_if_powerless
from stein_ext.gof.results import ResampledResult
from stein_ext.kernels import Kernel

BootstrapName = Literal["auto", "rademacher", "multinomial", "markov"]
_FEWEST_MULTINOMIAL_POINTS = 25


@dataclass
class Bootstrap:
    """The options of `ksd_test`, and the steps that do not depend on where its rows are."""

    name: BootstrapName
    draws: int
    alpha: float
    flip_probability: float | None
    plan: MarkovPlan | None = None

    def __post_init__(self) -> None:
        check_choice(self.name, "bootstrap", ("auto", "rademacher", "multinomial", "markov"))
        self.draws, self.alpha = draws_for(self.draws, self.alpha), as_level(self.alpha)
        if self.flip_probability is None:
            return
        if self.name == "auto":
            self.name = "markov"
        if self.name != "markov":
            raise ValueError(f"flip_probability belongs to bootstrap='markov', not to {self.name!r}")
        self.flip_probability = as_number(self.flip_probability, "flip_probability")
        if not 0 < self.flip_probability <= 0.5:
            raise ValueError(f"flip_probability must be above 0 and at most 0.5, not {self.flip_probability}")

    @classmethod
    def of_signs(cls, name: Any, draws: int, alpha: float, flip_probability: float | None) -> "Bootstrap":
        check_choice(name, "bootstrap", ("auto", "rademacher", "markov"))
        return cls(name, draws, alpha, flip_probability)

    @property
    def details(self) -> dict[str, Any]:
        """For the result."""
        if self.plan is None:
            return {"bootstrap": self.name}
        return {
            "bootstrap": self.name,
            "flip_probability": self.plan.flip_probability,
            "autocorrelation_time": self.plan.time,
        }

    def check_fits(self, n: int, device: torch.device) -> None:
        size = self.draws * ((n if self.name == "multinomial" else n // 8) + 64)
        check_fits(size, device, f"n_resamples={self.draws:,} with {n:,} points")

    def settle(self, are_chains: bool) -> None:
        if self.name == "auto":
            self.name = "markov" if are_chains else "rademacher"

    def prepare(self, draws: Draws, *, is_discrete: bool = False) -> None:
        self.settle(len(draws.lengths) > 1 or draws.from_stan)
        if self.name == "markov":
            check_size(min(draws.lengths))
        warn_of_rows(draws, as_chains=self.name == "markov", may_repeat=is_discrete)
        self.adapt_to(draws.rows.T, draws.lengths, is_discrete)

    def adapt_to(self, columns: Iterable[Tensor], lengths: Sequence[int], may_stay: bool = False) -> None:
        """Each column is a coordinate of the chains, end to end."""
        n, flips = sum(lengths), 0.5
        if self.name == "markov":
            self.plan = MarkovPlan.of(columns, lengths, self.flip_probability, may_stay)
            flips = self.plan.flip_probability
        if self.name == "multinomial" and n < _FEWEST_MULTINOMIAL_POINTS:
            warn(
                f"with only {n} points, the multinomial bootstrap rejects a correct sample too often: "
                "use the Rademacher bootstrap."
            )
        elif self.name != "multinomial":  # a draw whose signs are all alike ties with the statistic
            warn_if_powerless((1 - flips) ** (n - len(lengths)) * 0.5 ** (len(lengths) - 1), self.alpha, n)

    def multipliers(self, seed: int, rows: range, lengths: Sequence[int], device: torch.device) -> Tensor:
        if self.plan:
            return _multipliers.markov_signs(seed, rows, self.draws, device, self.plan.flip_probability, lengths)
        if self.name == "multinomial":
            return _multipliers.multinomial_counts(seed, rows, self.draws, device, sum(lengths))
        return _multipliers.rademacher_signs(seed, rows, self.draws, device)

    def result(
        self,
        forms: Callable[[Window], Tensor],
        total: Callable[[Window], Tensor],
        n: int,
        kernel: Kernel,
        title: str = "KSD test",
    ) -> ResampledResult:
        """`forms` gives Σ_{i≠j} wᵢwⱼuᵢⱼ for each draw within a window's lags, and `total` gives Σ_{i≠j} uᵢⱼ."""
        if self.plan:
            # Neighbours in a chain give u a positive mean. Were their signs flipped, the draws would lose some of it.
            sums = forms(Window(least_lag=self.plan.near + 1)) + total(Window(most_lag=self.plan.near))
        else:
            sums = forms(TRIANGLE)
        statistic, null = sums[:1] / (n * (n - 1)), sums[1:] / (n * n if self.name == "multinomial" else n * (n - 1))
        method = f"{title} ({self.name} bootstrap)"
        return ResampledResult.of(statistic, null, method=method, alpha=self.alpha, n=n, kernel=kernel, **self.details)
