"""Each op's derivative, in terms of the backward ops. Those have none, so a second derivative raises."""

from typing import Any

import torch
from torch import Tensor

from stein_ext._ops.library import Gradients
from stein_ext._ops.pullbacks import discrepancy_backward, matrix_backward, witness_backward


def _unpacked(packed: Tensor, bandwidth: Tensor, position: str = "x", score: str = "score") -> Gradients:
    d = packed.shape[2] // 2 - 1
    to_bandwidth = (packed[..., -1].double().sum(1).to(bandwidth.device) / bandwidth).to(bandwidth.dtype)
    return {position: packed[..., :d], score: packed[..., d:-2], "bandwidth": to_bandwidth}


def discrepancy_gradients(
    wanted: set[str], upstream: Tensor, x: Tensor, score: Tensor, weights: Tensor | None, *rest: Any
) -> Gradients:
    packed = discrepancy_backward(upstream, x, score, weights, *rest)
    gradients = _unpacked(packed, rest[0])
    if weights is not None:
        gradients["weights"] = (packed[..., -2] / weights.amax(1, keepdim=True)).to(weights.dtype)
    return gradients


def _matrix_gradients(wanted: set[str], upstream: Tensor, v: Tensor | None, *arguments: Any) -> Gradients:
    x, score, y, score_y, *rest = arguments
    gradients: Gradients = {}
    if wanted & {"y", "score_y"}:
        transposed = (upstream.mT, None) if v is None else (v, upstream)
        gradients = _unpacked(matrix_backward(*transposed, y, score_y, x, score, *rest), rest[0], "y", "score_y")
    if (wanted & {"x", "score", "bandwidth"}) - gradients.keys():
        gradients |= _unpacked(matrix_backward(upstream, v, *arguments), rest[0])
    return gradients


def gram_gradients(wanted: set[str], upstream: Tensor, *arguments: Any) -> Gradients:
    return _matrix_gradients(wanted, upstream, None, *arguments)


def matvec_gradients(wanted: set[str], upstream: Tensor, v: Tensor, *arguments: Any) -> Gradients:
    gradients = _matrix_gradients(wanted, upstream, v, *arguments)
    if "v" in wanted:
        x, score, y, score_y, *rest = arguments
        samples = (x, score, None, None) if y is None else (y, score_y, x, score)
        gradients["v"] = torch.ops.stein_ext.stein_matvec(upstream, *samples, *rest)
    return gradients


def witness_gradients(wanted: set[str], upstream: Tensor, *arguments: Any) -> Gradients:
    def part(in_at: bool, *names: str) -> Gradients:
        return _unpacked(witness_backward(upstream, *arguments[:-2], in_at, *arguments[-2:]), arguments[3], *names)

    gradients = part(True, "at", "") if "at" in wanted else {}
    return gradients | part(False) if wanted - gradients.keys() else gradients
