"""The ops on the base kernel k, which take no scores."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stein_ext._backends.planning import plan
from stein_ext._backends.problem import Problem, Sample
from stein_ext._ops.checks import checked_product, make_problem, without_overflow
from stein_ext._ops.library import KERNEL, OPTIONS, Gradients, KernelArguments, define
from stein_ext._ops.pullbacks import matrix_backward
from stein_ext._util.checks import check_finite, check_tensor
from stein_ext._util.run import Run
from stein_ext._util.spacing import robust_centre
from stein_ext._util.sums import pair_total, total

_POINTS = f"Tensor x, Tensor? y, {KERNEL}, {OPTIONS}"


def _problem(x: Tensor, y: Tensor | None, kernel: KernelArguments, run: Run) -> Problem:
    """The points stand in for the scores, which no engine reads. A built-in kernel's are whitened beforehand."""
    problem = replace(make_problem(x, x, kernel, run, y, y), is_base=True)
    if (metric := problem.metric) is None or not problem.profile.name:
        return problem
    centre = robust_centre(x)[:, None].double()
    rows, *others = (
        Sample(*[metric.apply_in_order(metric.whitener, each - centre).contiguous()] * 2)
        for each in ([x] if y is None else [x, y])
    )
    return replace(problem, rows=rows, columns=others[0] if others else rows, metric=None)


@define(f"_kernel_pull(Tensor a, Tensor v, {_POINTS})", fake=lambda a, v, x, *_: x.new_empty(x.shape), defers=False)
def _pull(a: Tensor, v: Tensor, x: Tensor, y: Tensor | None, kernel: KernelArguments, run: Run) -> Tensor:
    """Σⱼ aᵢᵀvⱼ ∇ₓk(xᵢ, yⱼ). It is minus the witness of zero scores, or the gradient of u in a score that is zero."""
    others = x if y is None else y
    zeros = torch.zeros_like(others)
    if v.shape[2] > 1:
        return -matrix_backward(a, v, x, torch.zeros_like(x), others, zeros, kernel, run)[..., x.shape[2] : -2]
    check_finite(a, "the upstream gradient")
    pull, arguments = torch.zeros_like(x, memory_format=torch.contiguous_format), (*kernel, *run[:2])
    for sign in 1, -1:  # the witness takes no negative weights
        if (weights := (sign * v[..., 0]).clamp(min=0)).any():
            pull -= sign * len(others[0]) * a * torch.ops.stein_ext.witness(others, zeros, x, *arguments, weights)
    return pull


def _in_points(
    wanted: set[str], pulls: tuple[Callable[[], Tensor], ...], x: Tensor, y: Tensor | None, kernel: KernelArguments
) -> Gradients:
    """`pulls` give the gradients in x and in y. Only x / h matters, which gives that in the bandwidth."""
    points = {"x": x} if y is None else {"x": x, "y": y}
    gradients = {name: pull() for name, pull in zip(points, pulls, strict=False) if wanted & {name, "bandwidth"}}
    if "bandwidth" in wanted:
        centre, bandwidth = robust_centre(x)[:, None].double(), torch.as_tensor(kernel.bandwidth)
        stretch: Any = sum(((each - centre) * gradients[name]).sum((1, 2)) for name, each in points.items())
        gradients["bandwidth"] = (-stretch.to(bandwidth.device) / bandwidth).to(bandwidth.dtype)
    return gradients


def _matvec_gradients(
    wanted: set[str], upstream: Tensor, v: Tensor, x: Tensor, y: Tensor | None, kernel: KernelArguments, run: Run
) -> Gradients:
    transposed = (x, None) if y is None else (y, x)
    in_rows, in_columns = (
        partial(_pull, upstream, v, x, y, kernel, run),
        partial(_pull, v, upstream, *transposed, kernel, run),
    )
    gradients = _in_points(
        wanted, (lambda: in_rows() + in_columns(),) if y is None else (in_rows, in_columns), x, y, kernel
    )
    return gradients | ({"v": kernel_matvec(upstream, *transposed, kernel, run)} if "v" in wanted else {})


@define(
    f"kernel_matvec(Tensor v, {_POINTS})",
    fake=lambda v, x, *_: x.new_empty(*x.shape[:2], v.shape[2]),
    backward=_matvec_gradients,
    tangents={"v": lambda tangent, _, *others: kernel_matvec(tangent, *others)},
)
def kernel_matvec(v: Tensor, x: Tensor, y: Tensor | None, kernel: KernelArguments, run: Run) -> Tensor:
    """(batch, n, b): K v, for v of (batch, m, b)."""
    return checked_product(_problem(x, y, kernel, run), v, x, "kernel_matvec", run)


def _total_gradients(
    wanted: set[str],
    upstream: Tensor,
    weights: Tensor,
    weights_y: Tensor | None,
    with_diagonal: bool,
    x: Tensor,
    y: Tensor | None,
    kernel: KernelArguments,
    run: Run,
) -> Gradients:
    scale = (upstream * (2 if y is None else 1)).to(x.dtype)[:, None, None]
    a, b = (each[..., None].to(x.dtype) for each in (weights, weights if weights_y is None else weights_y))
    pulls = partial(_pull, scale * a, b, x, y, kernel, run), partial(_pull, scale * b, a, y, x, kernel, run)
    gradients = _in_points(wanted, pulls, x, y, kernel)
    if "weights" in wanted:
        own = 0 if with_diagonal or y is not None else kernel.gain() * a
        gradients["weights"] = (scale * (kernel_matvec(b, x, y, kernel, run) - own))[..., 0].double()
    if "weights_y" in wanted:
        gradients["weights_y"] = (scale * kernel_matvec(a, y, x, kernel, run))[..., 0].double()
    return gradients


@define(
    f"_kernel_total(Tensor weights, Tensor? weights_y, bool with_diagonal, {_POINTS})",
    fake=lambda weights, *_: weights.new_empty(len(weights)),
    backward=_total_gradients,
)
def kernel_total(
    weights: Tensor,
    weights_y: Tensor | None,
    with_diagonal: bool,
    x: Tensor,
    y: Tensor | None,
    kernel: KernelArguments,
    run: Run,
) -> Tensor:
    """(batch,): Σ wᵢwⱼkᵢⱼ, from one triangle if there is no `y`. It and the weights are float64."""
    problem = _problem(x, y, kernel, run)
    check_tensor(weights, "weights", x.shape[:2])
    check_tensor(others := weights if weights_y is None else weights_y, "weights_y", problem.columns.x.shape[:2])

    def compute(problem: Problem) -> Tensor:
        with run.bar("kernel sums") as bar:
            engine = plan(problem.call("row sums", run.backend))
            if y is not None:
                return total(weights * engine.matvec(problem, others[..., None], bar)[..., 0])
            lower, diagonal = engine.row_sums(problem, weights, bar)
        return pair_total(lower, diagonal, weights, "v" if with_diagonal else "u")

    return without_overflow(compute, problem, torch.float64)
