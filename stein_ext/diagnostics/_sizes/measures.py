"""Sizes with their intervals, and the rule for withholding one."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

NORMAL_QUANTILE = 1.96
_WIDEST_STATED = 0.15  # the half width of an interval: in standard deviations, or in a ratio's logarithm


class Measure(NamedTuple):
    """Each is (d,). A withheld value is NaN, and an end that is not known is infinite."""

    value: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def unknown(cls, d: int) -> "Measure":
        return cls(*(torch.full((d,), each, dtype=torch.float64) for each in (math.nan, -math.inf, math.inf)))

    @classmethod
    def of(cls, value: Tensor, error: Tensor, may_be_rough: bool = False) -> "Measure":
        """A rough value above 1 need only be right within a factor of 2."""
        is_stated = (error <= _WIDEST_STATED) | (may_be_rough & (value.abs() - error > 1) & (error < value.abs() / 2))
        return cls(value, value - error, value + error).where(is_stated & value.isfinite(), cls.unknown(len(value)))

    @classmethod
    def beyond(cls, value: Tensor, margin: Tensor) -> "Measure":
        """Only that it goes at least so far, less the margin."""
        return cls.at_least(value.sign() * (value.abs() - margin).clamp(min=0))

    @classmethod
    def at_least(cls, bound: Tensor) -> "Measure":
        """As far from 0 as the bound, on its side."""
        value, low, high = cls.unknown(len(bound))
        return cls(value, bound.where(bound > 0, low), bound.where(bound < 0, high))

    @property
    def least(self) -> Tensor:
        """The distance of the interval from 0."""
        return self.low.maximum(-self.high).clamp(min=0)

    @property
    def most(self) -> Tensor:
        return self.high.maximum(-self.low)

    def widened(self, errors: float) -> "Measure":
        """To so many standard errors. A bound has its own margin."""
        more = ((self.high - self.low) / 2 * (errors / NORMAL_QUANTILE - 1)).nan_to_num(0, 0)
        return Measure(self.value, self.low - more, self.high + more)

    def where(self, is_kept: Tensor, other: "Measure") -> "Measure":
        return Measure(*(mine.where(is_kept, theirs) for mine, theirs in zip(self, other, strict=True)))

    def or_else(self, other: "Measure") -> "Measure":
        is_blank = self.low.isinf() & self.high.isinf()
        return other.where(is_blank | (other.high - other.low < self.high - self.low), self)


class Sizes(NamedTuple):
    shift: Measure
    log_scale: Measure
    covariance: Tensor | None = None  # the model's, in any units, where that is known
    note: str | None = None

    @classmethod
    def unknown(cls, d: int) -> "Sizes":
        return cls(Measure.unknown(d), Measure.unknown(d))

    @property
    def both(self) -> tuple[Measure, Measure]:
        return self.shift, self.log_scale

    @property
    def widest(self) -> float:
        return max((each.high - each.low).max().item() for each in self.both) / 2

    def or_else(self, other: "Sizes") -> "Sizes":
        covariance = other.covariance if self.covariance is None else self.covariance
        return Sizes(self.shift.or_else(other.shift), self.log_scale.or_else(other.log_scale), covariance, self.note)
