"""The bootstraps of the U-statistic: by blocks that the sample shows, or by rows in a way that the user names."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from stein_ext._util import random as _random
from stein_ext._util.inputs import as_level, as_number, check_choice
from stein_ext._util.memory import check_fits
from stein_ext._util.warn import warn
from stein_ext._util.windows import TRIANGLE, Window
from stein_ext.dependence import Blocks
from stein_ext.draws import Draws
from stein_ext.gof._preamble import account_of, check_size
from stein_ext.gof._resampling import multipliers as _multipliers
from stein_ext.gof._resampling.autocorrelation import AutocorrelationWarning, MarkovPlan
from stein_ext.gof._resampling.draws import draws_for, powerless
from stein_ext.gof._resampling.signs import signed_forms
from stein_ext.gof.results import ResampledResult
from stein_ext.intake import refuse_weights
from stein_ext.kernels import Kernel

BootstrapName = Literal["auto", "rademacher", "multinomial", "markov"]
_FEWEST_MULTINOMIAL_POINTS = 25
_WARNING_MARGIN = 2.0  # standard errors more than `auto` asks for, which loses nothing by a false alarm


class PairSums(Protocol):
    """As `Pairs` has them."""

    def block_sums(self, ends: list[int], weights: Tensor | None) -> Tensor: ...
    def diagonal(self) -> Tensor: ...
    def forms(self, multipliers: Tensor, window: Window) -> Tensor: ...
    def total(self, window: Window) -> Tensor: ...


@dataclass
class Bootstrap:
    """The options of `ksd_test`."""

    name: BootstrapName
    resamples: int
    alpha: float
    flip_probability: float | None = None

    def __post_init__(self) -> None:
        check_choice(self.name, "bootstrap", ("auto", "rademacher", "multinomial", "markov"))
        self.resamples, self.alpha = draws_for(self.resamples, self.alpha), as_level(self.alpha)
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
    def of_signs(cls, name: Any, resamples: int, alpha: float, flip_probability: float | None) -> "Bootstrap":
        check_choice(name, "bootstrap", ("auto", "rademacher", "markov"))
        return cls(name, resamples, alpha, flip_probability)

    def on(
        self, draws: Draws, generator: torch.Generator | None, *, has_copies: bool | None = None
    ) -> "ByBlocks | ByRows":
        """`has_copies` is given for a discrete model."""
        n = len(draws.rows)
        size = self.resamples * ({"auto": 32, "multinomial": n}.get(self.name, n // 8) + 64)
        check_fits(size, draws.rows.device, f"n_resamples={self.resamples:,} with {n:,} points")
        if self.name == "auto":
            return ByBlocks(self, Blocks.of(draws, has_copies=has_copies), n, generator)
        return ByRows(self, draws, generator, has_copies)


class _Resampling:
    draws: Draws  # the rows whose pairs it takes
    fields: dict[str, Any]  # for the result

    def __init__(self, options: Bootstrap, generator: torch.Generator | None) -> None:
        self.options, self._generator = options, generator

    @cached_property
    def seed(self) -> int:
        """Which every kernel shares."""
        return _random.draw_seed(self._generator)

    def taken(self, values: Tensor) -> Tensor:
        """From the given rows, to those of `draws`."""
        return values

    def values(self, pairs: PairSums) -> Tensor:
        """The U-statistic, and then its draws."""
        raise NotImplementedError

    def result(self, pairs: PairSums, kernel: Kernel, title: str = "KSD test", bias: float = 0.0) -> ResampledResult:
        """`bias` is the statistic's, under the model."""
        values, method = self.values(pairs), f"{title} ({self.options.name} bootstrap)"
        return ResampledResult.of(values[0], values[1:] + bias, method=method, kernel=kernel, **self.fields)


class ByBlocks(_Resampling):
    def __init__(self, options: Bootstrap, blocks: Blocks, n: int, generator: torch.Generator | None) -> None:
        super().__init__(options, generator)
        self.blocks, self.draws = blocks, blocks.draws
        self.fields = {"alpha": options.alpha, "n": n, "bootstrap": "auto", "blocks": len(blocks.ends)}
        self.fields |= account_of(blocks, powerless(0.5 ** (len(blocks.ends) - 1), options.alpha, n))
        self.fields |= {"autocorrelation_time": blocks.time} if blocks.time > 1 else {}

    def taken(self, values: Tensor) -> Tensor:
        return self.blocks.arrangement.taken(values)

    def forms(self, lower: Tensor) -> Tensor:
        return signed_forms(lower, self.blocks, self.seed, self.options.resamples)

    def values(self, pairs: PairSums) -> Tensor:
        sums = 2 * self.forms(pairs.block_sums(self.blocks.ends, self.draws.weights))
        if (among_copies := self.blocks.among_copies) is not None:
            sums += (among_copies * pairs.diagonal()).cpu().numpy().sum()
        return sums / self.blocks.mass


class ByRows(_Resampling):
    plan: MarkovPlan | None = None

    def __init__(
        self, options: Bootstrap, draws: Draws, generator: torch.Generator | None, has_copies: bool | None
    ) -> None:
        super().__init__(options, generator)
        refuse_weights(draws, f"bootstrap={options.name!r}")
        self.draws = draws
        n, chains, flips, doubts = len(draws.rows), len(draws.lengths), 0.5, []
        self.fields = {"alpha": options.alpha, "n": n, "bootstrap": options.name}
        if options.name == "markov":
            check_size(min(draws.lengths))
            self.plan = MarkovPlan.of(draws.rows.T, draws.lengths, options.flip_probability, has_copies is not None)
            flips, doubts = self.plan.flip_probability, list(self.plan.doubts)
            self.fields |= {"flip_probability": flips, "autocorrelation_time": self.plan.time}
        blocks = Blocks.of(draws, has_copies=has_copies, margin=_WARNING_MARGIN)
        if blocks.arrangement.is_scattered or not (self.plan or blocks.are_rows_independent):
            advice = (
                f"The {options.name} bootstrap does not allow for that, so its p-value is unreliable: leave it at auto."
            )
            warn(f"{'; '.join(blocks.notes)}. {advice}", AutocorrelationWarning)
        if options.name != "multinomial":  # a draw whose signs are all alike ties with the statistic
            doubts += powerless((1 - flips) ** (n - chains) * 0.5 ** (chains - 1), options.alpha, n)
        elif n < _FEWEST_MULTINOMIAL_POINTS:
            warn(f"with only {n} points, the multinomial bootstrap rejects a right sample too often: leave it at auto.")
        self.fields |= {"inconclusive": bool(doubts), "warnings": tuple(doubts)}

    def multipliers(self, rows: range) -> Tensor:
        arguments = self.seed, rows, self.options.resamples, self.draws.rows.device
        if self.plan:
            return _multipliers.markov_signs(*arguments, self.plan.flip_probability, self.draws.lengths)
        if self.options.name == "multinomial":
            return _multipliers.multinomial_counts(*arguments, len(self.draws.rows))
        return _multipliers.rademacher_signs(*arguments)

    def values(self, pairs: PairSums) -> Tensor:
        n = len(self.draws.rows)
        if self.plan:
            # Neighbours in a chain give u a positive mean. Were their signs flipped, the draws would lose some of it.
            sums = pairs.forms(self._all, Window(least_lag=self.plan.near + 1))
            sums = sums + pairs.total(Window(most_lag=self.plan.near))
        else:
            sums = pairs.forms(self._all, TRIANGLE)
        return torch.cat([sums[:1] / (n * (n - 1)), sums[1:] / (n * (n - (self.options.name != "multinomial")))])

    @cached_property
    def _all(self) -> Tensor:
        return self.multipliers(range(len(self.draws.rows)))
