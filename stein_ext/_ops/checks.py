"""The checks that stand between the ops' arguments and the kernels."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stein_ext._backends.problem import PROFILES, Metric, Problem, Sample, check_bandwidth, check_imq, factorise


class ResultOverflowError(OverflowError, ValueError):
    """The input is finite, but the result does not fit its dtype."""


def is_finite(tensor: Tensor) -> bool:
    # One pass and no temporary. A sum is finite only if every term is, but may overflow when they all are.
    total = tensor if tensor.numel() == 1 else tensor.sum()
    return math.isfinite(total.item()) or all(math.isfinite(end.item()) for end in tensor.aminmax())


def check_finite(tensor: Tensor, name: str, first_row: int = 0) -> None:
    """`tensor` is (batch, rows, ...)."""
    if is_finite(tensor):
        return
    bad = tensor.isfinite().logical_not_().reshape(*tensor.shape[:2], -1).any(-1)
    item, row = divmod(int(bad.flatten().byte().argmax()), tensor.shape[1])
    kind = "a NaN" if tensor[item, row].isnan().any() else "an infinite value"
    where = f" of problem {item}" if len(tensor) > 1 else ""
    raise ValueError(f"{name} must be finite, but has {kind} in row {first_row + row}{where}")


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


def check_fits(size: int, device: torch.device, what: str, advice: str = "") -> None:
    """Refuse at once what would exhaust a GPU's memory, or half of the machine's."""
    if size < 2**28:
        return
    if device.type == "cuda":
        limit, owner = torch.cuda.get_device_properties(device).total_memory, "the GPU's memory"
    elif hasattr(os, "sysconf"):
        limit, owner = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2, "half of this machine's memory"
    else:
        return
    if size > limit:
        raise ValueError(f"{what} needs {size / 1e9:,.1f} GB, more than {owner} ({limit / 1e9:,.1f} GB){advice}")


def metric_for(preconditioner: Tensor | None, x: Tensor) -> Metric | None:
    if preconditioner is None:
        return None
    d = x.shape[-1]
    if preconditioner.shape not in ((d,), (d, d)):
        raise ValueError(f"preconditioner has shape {tuple(preconditioner.shape)}, but x has {d} columns")
    return factorise(preconditioner, x.device)


def _sample(x: Tensor, score: Tensor, names: tuple[str, str]) -> Sample:
    check_tensor(score, names[1], x.shape, x)
    sample = Sample(x.contiguous(), score.contiguous())
    check_finite(sample.x, names[0])
    check_finite(sample.score, names[1])
    return sample


def make_problem(
    x: Tensor,
    score: Tensor,
    y: Tensor | None,
    score_y: Tensor | None,
    bandwidth: Tensor,
    preconditioner: Tensor | None,
    profile: str,
    c: float,
    beta: float,
) -> Problem:
    check_tensor(x, "x", ("batch", "n", "d"))
    rows = columns = _sample(x, score, ("x", "score"))
    if y is not None and score_y is not None:
        check_tensor(y, "y", (len(x), "m", x.shape[2]), x)
        columns = _sample(y, score_y, ("y", "score_y"))
    elif y is not None or score_y is not None:
        raise ValueError("y and score_y must be given together")
    check_tensor(bandwidth, "bandwidth", x.shape[:1])
    for value in bandwidth.tolist():
        check_bandwidth(value)
    if profile not in PROFILES:
        raise ValueError(f"profile must be one of {', '.join(map(repr, PROFILES))}, not {profile!r}")
    if profile == "imq":
        check_imq(c, beta)
    else:
        c, beta = 1.0, 0.0
    metric = metric_for(preconditioner, x)
    bandwidth = (bandwidth if bandwidth.device == x.device else bandwidth.to(x.device)).double().contiguous()
    stretch = c * (metric.stretch if metric else 1)
    return Problem(rows, columns, bandwidth, profile, beta, c ** (2 * beta), stretch, metric)


def make_witness_problem(x: Tensor, score: Tensor, at: Tensor, *kernel: Any) -> Problem:
    """The rows are the points `at`, with a stand-in for the scores that they lack."""
    problem = make_problem(x, score, None, None, *kernel)
    check_tensor(at, "at", (len(x), "m", x.shape[2]), x)
    check_finite(at, "at")
    at = at.contiguous()
    return replace(problem, rows=Sample(at, at))


def without_overflow(compute: Callable[[Problem], Tensor], problem: Problem, dtype: torch.dtype) -> Tensor:
    """The result as `dtype`. Float32 tiles can overflow where the result does not, so float64 gets a try."""
    result = compute(problem)
    result = result.float() if dtype == torch.float32 else result
    if is_finite(result):
        return result
    if problem.rows.x.dtype == torch.float32:
        del result
        return without_overflow(compute, problem.widened(), dtype)
    raise _overflow(dtype)


def narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    if not is_finite(values := values.to(dtype)):
        raise _overflow(dtype)
    return values


def _overflow(dtype: torch.dtype) -> ResultOverflowError:
    advice = "pass float64, or rescale" if dtype == torch.float32 else "rescale"
    return ResultOverflowError(f"the result overflows {dtype}: {advice} the points and scores")
