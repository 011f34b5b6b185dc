"""Sums of waves, as an op."""

import math
from typing import Any

import torch
from torch import Tensor

from stein_ext._backends.planning import plan
from stein_ext._backends.problem import Call
from stein_ext._ops.library import Gradients, define
from stein_ext._util.checks import check_tensor


def _backward(wanted: set[str], upstream: Tensor, x: Tensor, values: Tensor, frequencies: Tensor, *_: Any) -> Gradients:
    """A few rows at a time, in float64, whatever TF32 or autocast say. The frequencies get none."""
    rates, (of_cosines, of_sines) = 2 * math.pi * frequencies.double(), upstream.unbind(1)
    step, parts = max(1, 2 ** (24 if x.is_cuda else 17) // (len(x) * rates.shape[1])), []
    for points, own in zip(x.split(step, 1), values.split(step, 1), strict=True):
        angles, own = points.double() @ rates.mT, own.double()
        cosines, sines = angles.cos(), angles.sin()
        found = {"values": (cosines @ of_cosines + sines @ of_sines).to(x.dtype)} if "values" in wanted else {}
        if "x" in wanted:
            found["x"] = ((cosines * (own @ of_sines.mT) - sines * (own @ of_cosines.mT)) @ rates).to(x.dtype)
        parts.append(found)
    return {name: torch.cat([part[name] for part in parts], 1) for name in parts[0]}


@define(
    "fourier_sums(Tensor x, Tensor values, Tensor frequencies, str backend='auto')",
    fake=lambda x, values, frequencies, *_: x.new_empty(
        x.shape[0], 2, frequencies.shape[1], values.shape[2], dtype=torch.float64
    ),
    backward=_backward,
    defers=False,
)
def fourier_sums(x: Tensor, values: Tensor, frequencies: Tensor, backend: str) -> Tensor:
    """(batch, 2, frequencies, columns), in float64: Σᵢ valuesᵢ cos 2πfᵀxᵢ, and the same with sines. A NaN passes."""
    check_tensor(x, "x", ("batch", "n", "d"))
    check_tensor(values, "values", (*x.shape[:2], "columns"), x)
    check_tensor(frequencies, "frequencies", (len(x), "count", x.shape[2]), x)
    return plan(Call("Fourier sums", x, backend)).fourier_sums(x, values, frequencies)
