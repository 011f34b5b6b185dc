"""A discrepancy is quadratic in the scores. So its gradient there is a witness, and its Hessian is the base kernel."""

from typing import Any

import torch
from torch import Tensor

from stein_ext._ops.base_kernel import kernel_matvec
from stein_ext._ops.compact import compactly
from stein_ext._ops.library import CHECK, KERNEL, OPTIONS, KernelArguments, define
from stein_ext._ops.pullbacks import sample_gradients
from stein_ext._ops.weights import largest_of
from stein_ext._util.run import Run
from stein_ext._util.sums import pair_mass


def _times_hessian(
    v: Tensor, x: Tensor, _: Tensor, weights: Tensor | None, kernel: KernelArguments, statistic: str, run: Run
) -> Tensor:
    w = torch.ones_like(x[..., 0], dtype=torch.float64) if weights is None else weights / largest_of(weights)
    each = (w * (2 / pair_mass(w, statistic)).sqrt()[:, None]).to(x.dtype)[..., None]
    product = kernel_matvec(v := each * v, x, None, kernel, run)
    return each * (product - kernel.gain() * v if statistic == "u" else product)


@define(
    f"_score_gradient(Tensor x, Tensor score, Tensor? weights, {KERNEL}, str statistic, {OPTIONS}, {CHECK})",
    fake=lambda x, *_: x.new_empty(x.shape),
    backward=lambda wanted, *given: {"score": _times_hessian(*given)} if "score" in wanted else {},
    tangents={"score": _times_hessian},
)
def _of_square(
    x: Tensor, score: Tensor, weights: Tensor | None, kernel: KernelArguments, statistic: str, run: Run
) -> Tensor:
    if weights is None and (field := compactly("witness", x, score, kernel, run, statistic)) is not None:
        return field.mul_(2 / (x.shape[1] - (statistic == "u")))
    return sample_gradients(x.new_ones(len(x)), x, score, weights, kernel, statistic, run)[:, 1].contiguous()


def score_gradient(x: Tensor, score: Tensor, weights: Tensor | None, kernel: Any, statistic: str, run: Run) -> Tensor:
    """(batch, n, d). It is differentiable in the scores, as often as one likes."""
    gradient = _of_square(x, score, weights, kernel, "u" if statistic == "u" else "v", run)
    if statistic != "root":
        return gradient
    root = torch.ops.stein_ext.discrepancy(x, score, weights, *kernel, statistic, *run)[:, None, None]
    return gradient * (root > 0) / (2 * root + (root == 0))
