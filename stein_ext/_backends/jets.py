"""A profile's first two derivatives by the chain rule, in a third of the passes over a tile that autograd takes.

The saving comes from keeping numbers apart from tensors: all three derivatives of exp(-r / 2) are one tensor. Only
common operations are known. Any other raises, and the profile then goes to autograd.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Scaled(NamedTuple):
    """number · tensor, where None is a tensor of ones."""

    number: float
    tensor: Tensor | None = None

    def times(self, other: "Scaled") -> "Scaled":
        number, first, second = self.number * other.number, self.tensor, other.tensor
        if number == 0:
            return Scaled(0.0)
        return Scaled(number, second if first is None else first if second is None else first * second)

    def plus(self, other: "Scaled") -> "Scaled":
        if self.number == 0 or other.number == 0:
            return other if self.number == 0 else self
        if self.tensor is other.tensor:
            return Scaled(self.number + other.number, self.tensor)
        if self.tensor is None:
            return other.plus(self)
        ratio = other.number / self.number
        return Scaled(
            self.number, self.tensor + ratio if other.tensor is None else self.tensor.add(other.tensor, alpha=ratio)
        )

    def whole(self) -> Tensor:
        if self.tensor is None:
            raise NotImplementedError("a constant")
        return self.tensor if self.number == 1 else self.tensor * self.number


Rule = Callable[[Scaled], tuple[Scaled, Scaled, Scaled]]  # a function's value and two derivatives


def _exp(x: Scaled) -> tuple[Scaled, Scaled, Scaled]:
    return (value := Scaled(1.0, x.whole().exp())), value, value


def _power(exponent: float) -> Rule:
    def rule(x: Scaled) -> tuple[Scaled, Scaled, Scaled]:
        # The base's number comes out of the power, unless that would take a root of a negative one.
        number, base = (x.number, Scaled(1.0, x.tensor).whole()) if x.number > 0 else (1.0, x.whole())
        if exponent >= 2:  # the base may be zero
            second = None if exponent == 2 else base if exponent == 3 else base ** (exponent - 2)
            first = base if second is None else second * base
            value = first * base
        else:
            # Torch's general power is several times slower than its logarithm and exponential.
            is_special = exponent in (-2, -1, -0.5, 0.5) or exponent == round(exponent)
            value = base**exponent if is_special else base.log().mul_(exponent).exp_()
            second = (first := value / base) / base
        slope = exponent * number ** (exponent - 1)
        return Scaled(number**exponent, value), Scaled(slope, first), Scaled(slope * (exponent - 1) / number, second)

    return rule


def _log(x: Scaled) -> tuple[Scaled, Scaled, Scaled]:
    inverse = x.whole().reciprocal()
    return Scaled(1.0, x.whole().log()), Scaled(1.0, inverse), Scaled(-1.0, inverse.square())


def _cos(x: Scaled) -> tuple[Scaled, Scaled, Scaled]:
    cosine = (angle := x.whole()).cos()
    return Scaled(1.0, cosine), Scaled(-1.0, angle.sin()), Scaled(-1.0, cosine)


def _tanh(x: Scaled) -> tuple[Scaled, Scaled, Scaled]:
    value = x.whole().tanh()
    slope = value.square().sub_(1)
    return Scaled(1.0, value), Scaled(-1.0, slope), Scaled(2.0, value * slope)


def _as_jet(value: Any) -> "Jet":
    return value if isinstance(value, Jet) else Jet(Scaled(float(value)), Scaled(0.0), Scaled(0.0))


class Jet:
    """Stands in for r, or for a function of it, in a user's profile."""

    def __init__(self, value: Scaled, first: Scaled, second: Scaled) -> None:
        self.parts = value, first, second

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> "Jet":
        first, *rest = arguments
        return getattr(_as_jet(first), function.__name__)(*rest, **(options or {}))

    def _through(self, rule: Rule) -> "Jet":
        x, slope, bend = self.parts
        value, first, second = rule(x)
        return Jet(value, first.times(slope), second.times(slope.times(slope)).plus(first.times(bend)))

    def add(self, other: Any) -> "Jet":
        return Jet(*(a.plus(b) for a, b in zip(self.parts, _as_jet(other).parts, strict=True)))

    def mul(self, other: Any) -> "Jet":
        (a, da, dda), (b, db, ddb) = self.parts, _as_jet(other).parts
        second = dda.times(b).plus(Scaled(2.0).times(da).times(db)).plus(a.times(ddb))
        return Jet(a.times(b), da.times(b).plus(a.times(db)), second)

    def pow(self, exponent: Any) -> "Jet":
        base = self.parts[0]
        if isinstance(exponent, Jet):
            return (exponent * (math.log(base.number) if base.tensor is None else self.log())).exp()
        return self if float(exponent) == 1 else self._through(_power(float(exponent)))

    def neg(self) -> "Jet":
        return self * -1

    def sub(self, other: Any) -> "Jet":
        return self + -_as_jet(other)

    def div(self, other: Any) -> "Jet":
        return self * (other**-1 if isinstance(other, Jet) else 1 / float(other))

    def exp(self) -> "Jet":
        return self._through(_exp)

    def log(self) -> "Jet":
        return self._through(_log)

    def cos(self) -> "Jet":
        return self._through(_cos)

    def tanh(self) -> "Jet":
        return self._through(_tanh)

    def log1p(self) -> "Jet":
        return (self + 1).log()

    def square(self) -> "Jet":
        return self**2

    def sqrt(self) -> "Jet":
        return self**0.5

    def rsqrt(self) -> "Jet":
        return self**-0.5

    def reciprocal(self) -> "Jet":
        return self**-1

    def __rsub__(self, other: Any) -> "Jet":
        return _as_jet(other) - self

    def __rtruediv__(self, other: Any) -> "Jet":
        return _as_jet(other) / self

    def __rpow__(self, other: Any) -> "Jet":
        return _as_jet(other) ** self

    __add__ = __radd__ = add
    __mul__ = __rmul__ = mul
    __neg__, __sub__, __truediv__, __pow__ = neg, sub, div, pow


def by_chain_rule(profile: Callable[[Any], Any], r: Tensor) -> tuple[Scaled, Scaled, Scaled]:
    """φ, φ′ and φ″."""
    return profile(Jet(Scaled(1.0, r), Scaled(1.0), Scaled(0.0))).parts
