"""Checks of tensors and numbers, and the limits that they hold them to."""

import math

import torch
from torch import Tensor

from stein_ext._util import waits
from stein_ext._util.waits import ever, is_finite

# Within these, the squares of all lengths that matter are ordinary float64 numbers.
_SHORTEST, _LONGEST = 1e-100, 1e100


class ResultOverflowError(OverflowError, ValueError):
    """The input is finite, but the result does not fit its dtype."""


def check_finite(tensor: Tensor, name: str, first_row: int = 0) -> None:
    """`tensor` is (batch, rows, ...)."""
    if is_finite(tensor):
        return
    bad = tensor.isfinite().logical_not_().reshape(*tensor.shape[:2], -1).any(-1)
    item, row = divmod(int(bad.flatten().byte().argmax()), tensor.shape[1])
    kind = "a NaN" if tensor[item, row].isnan().any() else "an infinite value"
    where = f" of problem {item}" if len(tensor) > 1 else ""
    raise ValueError(f"{name} must be finite, but has {kind} in row {first_row + row}{where}")


def narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    if not is_finite(values := values.to(dtype)):
        raise overflow_error(dtype)
    return values


def overflow_error(dtype: torch.dtype) -> ResultOverflowError:
    advice = "pass float64, or rescale" if dtype == torch.float32 else "rescale"
    return ResultOverflowError(f"the result overflows {dtype}: {advice} the points and scores")


def check_bandwidth(value: float) -> None:
    if not _SHORTEST <= value <= _LONGEST:
        raise ValueError(f"bandwidth must be positive, between {_SHORTEST:g} and {_LONGEST:g}, not {value}")


def check_bandwidths(bandwidths: Tensor, x: Tensor) -> None:
    """A NaN is let through where nothing is checked for them: the median of such a sample may be one."""
    if waits.is_blind():
        return
    is_there = bandwidths.device == x.device and waits.is_remote(bandwidths)
    if is_there and not ever(bandwidths.double().clamp(_SHORTEST, _LONGEST) != bandwidths):
        return
    for value in bandwidths.tolist():
        if waits.checks_finite() or not math.isnan(value):
            check_bandwidth(value)


def check_imq(c: float, beta: float) -> None:
    if not -math.inf < beta < 0:
        raise ValueError(f"beta must be negative, not {beta}")
    if not 1e-20 <= c <= 1e20:
        raise ValueError(f"c must be positive, between 1e-20 and 1e+20, not {c}")
    if abs(2 * beta * math.log10(c)) > 60:
        raise ValueError(f"c={c} and beta={beta} put k(x, x) = c^(2 beta) outside 1e-60 to 1e+60")


def check_tensor(tensor: Tensor, name: str, shape: tuple[int | str, ...], like: Tensor | None = None) -> None:
    """A string in `shape` stands for any positive size. `like` gives the dtype and the device."""
    sizes = tensor.shape
    fits = len(sizes) == len(shape) and 0 not in sizes
    for size, wanted in zip(sizes, shape, strict=False):
        fits = fits and (size == wanted or isinstance(wanted, str))
    if not fits:
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name} must be non-empty, with shape ({expected}), but has shape {tuple(tensor.shape)}")
    if tensor.dtype not in (torch.float32, torch.float64) or (like is not None and tensor.dtype != like.dtype):
        wanted = "float32 or float64" if like is None else f"{like.dtype}, like x"
        raise TypeError(f"{name} must have the dtype {wanted}, not {tensor.dtype}")
    if like is not None:
        check_device(tensor, name, like)


def check_device(tensor: Tensor, name: str, x: Tensor) -> None:
    if tensor.device != x.device:
        raise ValueError(f"{name} is on the device {tensor.device}, but x is on {x.device}")


def check_weights(weights: Tensor, x: Tensor, name: str = "weights", *, signed: bool = False) -> None:
    check_tensor(weights, name, tuple(x.shape[:2]))
    check_device(weights, name, x)
    check_finite(weights, name)
    if not signed and ever(weights < 0):
        raise ValueError(f"{name} must not be negative, but row {int((weights < 0).nonzero()[0, 1])} is")


def is_concrete(tensor: Tensor) -> bool:
    """Whether Python can look at its values: not under torch.compile or vmap, where only an op can."""
    if torch.compiler.is_compiling():
        return False
    try:
        tensor[(0,) * tensor.ndim].item()
    except RuntimeError:
        return False
    return True
