"""The RBM's score, as an op."""

from functools import partial
from typing import Any

from torch import Tensor

from stein_ext._backends.planning import plan
from stein_ext._backends.problem import Call
from stein_ext._ops.library import Gradients, define
from stein_ext._util.checks import check_tensor


def _backward(
    wanted: set[str], upstream: Tensor, x: Tensor, B: Tensor, b: Tensor, c: Tensor, coupling: float, *_: Any
) -> Gradients:
    """In differentiable float64 operations, so that higher derivatives are right, whatever TF32 or autocast say."""
    pull, points, weight = upstream.double(), x.double(), coupling * B.double()
    hidden = (points @ weight + c[:, None]).tanh()
    to_inputs = (pull @ weight) * (1 - hidden * hidden)
    to_weight = coupling * (pull.mT @ hidden + points.mT @ to_inputs)
    gradients = to_inputs @ weight.mT - pull, to_weight, pull.sum(1), to_inputs.sum(1)
    return {name: gradient.to(x.dtype) for name, gradient in zip("xBbc", gradients, strict=True)}


def _tangent(
    name: str, tangent: Tensor, x: Tensor, B: Tensor, b: Tensor, c: Tensor, coupling: float, *_: Any
) -> Tensor:
    step, points, weight = tangent.double(), x.double(), coupling * B.double()
    if name == "b":
        return tangent[:, None].expand_as(x).contiguous()
    hidden = (points @ weight + c[:, None]).tanh()
    if name == "B":
        direct, inputs = coupling * hidden @ step.mT, coupling * points @ step
    else:
        direct, inputs = (-step, step @ weight) if name == "x" else (step.new_zeros(()), step[:, None])
    return (direct + (inputs * (1 - hidden * hidden)) @ weight.mT).to(x.dtype)


@define(
    "rbm_score(Tensor x, Tensor B, Tensor b, Tensor c, float coupling, str backend='auto')",
    fake=lambda x, *_: x.new_empty(x.shape),
    backward=_backward,
    tangents={name: partial(_tangent, name) for name in "xBbc"},
    defers=False,
)
def rbm_score(x: Tensor, B: Tensor, b: Tensor, c: Tensor, coupling: float, backend: str) -> Tensor:
    """(batch, n, d): b - x + κB tanh(κBᵀx + c). Like any torch layer, it passes a NaN on."""
    check_tensor(x, "x", ("batch", "n", "d"))
    check_tensor(B, "B", (len(x), x.shape[2], "hidden"), x)
    check_tensor(b, "b", (len(x), x.shape[2]), x)
    check_tensor(c, "c", (len(x), B.shape[2]), x)
    return plan(Call("RBM score", x, backend)).rbm_score(x, B, b, c, coupling)
