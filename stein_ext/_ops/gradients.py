"""Each op's derivative, in terms of the backward ops. Only those in the scores have derivatives of their own."""

from typing import Any

import torch
from torch import Tensor

from stein_ext._ops.base_kernel import kernel_matvec
from stein_ext._ops.in_scores import score_gradient
from stein_ext._ops.library import Gradients, KernelArguments
from stein_ext._ops.pullbacks import discrepancy_backward, matrix_backward, sample_gradients, witness_backward
from stein_ext._ops.weights import largest_of
from stein_ext._util.run import Run


def _unpacked(wanted: set[str], packed: Tensor, bandwidth: Any, position: str = "x", score: str = "score") -> Gradients:
    d = packed.shape[2] // 2 - 1
    gradients = {position: packed[..., :d], score: packed[..., d:-2]}
    if "bandwidth" in wanted:  # it may be on the host, which would then have to wait
        gradients["bandwidth"] = (packed[..., -1].double().sum(1).to(bandwidth.device) / bandwidth).to(bandwidth.dtype)
    return gradients


def discrepancy_gradients(
    wanted: set[str],
    upstream: Tensor,
    x: Tensor,
    score: Tensor,
    weights: Tensor | None,
    kernel: KernelArguments,
    *options: Any,
) -> Gradients:
    # A root's gradient in the scores would need its value again, which is worth it only for a second derivative.
    if wanted == {"score"} and (options[0] != "root" or torch.is_grad_enabled()):
        return {"score": upstream[:, None, None] * score_gradient(x, score, weights, kernel, *options)}
    if wanted <= {"x", "score"}:
        return dict(
            zip(("x", "score"), sample_gradients(upstream, x, score, weights, kernel, *options).unbind(1), strict=True)
        )
    packed = discrepancy_backward(upstream, x, score, weights, kernel, *options)
    gradients = _unpacked(wanted, packed, kernel.bandwidth)
    if weights is not None:
        gradients["weights"] = (packed[..., -2] / largest_of(weights)).to(weights.dtype)
    return gradients


def matvec_gradients(
    wanted: set[str],
    upstream: Tensor,
    v: Tensor | None,
    x: Tensor,
    score: Tensor,
    y: Tensor | None,
    score_y: Tensor | None,
    kernel: KernelArguments,
    *options: Any,
) -> Gradients:
    """Without `v`, those of the matrix itself."""
    gradients: Gradients = {}
    if wanted & {"y", "score_y"}:
        transposed = (upstream.mT, None) if v is None else (v, upstream)
        packed = matrix_backward(*transposed, y, score_y, x, score, kernel, *options)
        gradients = _unpacked(wanted, packed, kernel.bandwidth, "y", "score_y")
    if (wanted & {"x", "score", "bandwidth"}) - gradients.keys():
        gradients |= _unpacked(
            wanted, matrix_backward(upstream, v, x, score, y, score_y, kernel, *options), kernel.bandwidth
        )
    if "v" in wanted:
        samples = (x, score, None, None) if y is None else (y, score_y, x, score)
        gradients["v"] = torch.ops.stein_ext.stein_matvec(upstream, *samples, *kernel, *options[0][:2])
    return gradients


def gram_gradients(wanted: set[str], upstream: Tensor, *arguments: Any) -> Gradients:
    return matvec_gradients(wanted, upstream, None, *arguments)


def witness_gradients(
    wanted: set[str],
    upstream: Tensor,
    x: Tensor,
    score: Tensor,
    at: Tensor,
    kernel: KernelArguments,
    run: Run,
    weights: Tensor | None,
) -> Gradients:
    if wanted == {"score"}:
        pull = kernel_matvec(upstream, x, at, kernel, run) / x.shape[1]
        return {"score": pull if weights is None else (pull * weights[..., None]).to(x.dtype)}

    def pulled(in_at: bool) -> Tensor:
        return witness_backward(upstream, x, score, at, kernel, in_at, run, weights)

    gradients = _unpacked(wanted, pulled(True), kernel.bandwidth, "at", "") if "at" in wanted else {}
    if wanted - gradients.keys():
        packed = pulled(False)
        gradients |= _unpacked(wanted, packed, kernel.bandwidth) | {
            "weights": packed[..., -2].to((x if weights is None else weights).dtype)
        }
    return gradients


def discrepancy_tangent(tangent: Tensor, *arguments: Any) -> Tensor:
    """In the scores."""
    return (score_gradient(*arguments) * tangent).sum((1, 2))


def witness_tangent(
    tangent: Tensor, x: Tensor, _: Tensor, at: Tensor, kernel: KernelArguments, run: Run, weights: Tensor | None
) -> Tensor:
    """In the scores."""
    tangent = tangent if weights is None else (tangent * weights[..., None]).to(x.dtype)
    return kernel_matvec(tangent, at, x, kernel, run) / x.shape[1]
