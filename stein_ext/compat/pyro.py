"""Stands in for `pyro.infer.SVGD`, in its multivariate mode with the RBF kernel. It needs pyro-ppl."""

import math
from typing import Any

import pyro
import torch
from pyro.infer import SVGD as PyroSVGD
from pyro.infer import RBFSteinKernel
from torch import Tensor

from stein_ext._util.checks import check_finite
from stein_ext._util.inputs import BackendName, check_run_options
from stein_ext.discrepancies import witness
from stein_ext.kernels import RBF

__all__ = ["SVGD", "RBFSteinKernel"]


def _median_gaps(x: Tensor) -> Tensor:
    """Per column, the lower median of |xᵢ - xⱼ| over i < j. By bisection on its bits, in O(nd) memory."""
    n, columns = len(x), x.T.double().contiguous().sort().values
    pairs = n * (n - 1) // 2
    # The search also counts each point itself, and all those before it.
    wanted = (pairs + 1) // 2 + pairs + n
    high = (2 * (columns[:, -1:] - columns[:, :1])).view(torch.int64)
    low = torch.zeros_like(high)
    for _ in range(63):
        middle = low + (high - low) // 2
        counts = torch.searchsorted(columns, columns + middle.view(torch.float64), right=True)
        enough = counts.sum(1, keepdim=True) >= wanted
        low, high = torch.where(enough, low, middle + 1), torch.where(enough, middle, high)
    return high.view(torch.float64)[:, 0]


def direction(particles: Tensor, scores: Tensor, bandwidth_factor: float | None, backend: BackendName) -> Tensor:
    """The witness for the kernel exp(-Σₐ (xₐ - yₐ)² / hₐ), with Pyro's bandwidths h."""
    check_finite(particles[None], "the particles")
    gaps = _median_gaps(particles)
    if (gaps == 0).any():
        raise ValueError(f"most particles share their coordinate {int(gaps.argmin())}, so its bandwidth is zero")
    variances = (bandwidth_factor or 1) * gaps**2 / (2 * math.log(len(particles) + 1))
    return witness(particles, scores, RBF(1.0, preconditioner=variances), backend=backend, progress=False)


class SVGD(PyroSVGD):
    """Pyro's SVGD without its n × n × d tensors. Pass `mode="multivariate"`: the default is Pyro's, and refused."""

    def __init__(
        self,
        model: Any,
        kernel: Any,
        optim: Any,
        num_particles: int,
        max_plate_nesting: int,
        mode: str = "univariate",
        *,
        backend: BackendName = "auto",
    ) -> None:
        check_run_options(backend)
        if mode != "multivariate":
            raise ValueError(f"mode={mode!r} is not supported: pass mode='multivariate', or use pyro.infer.SVGD")
        if type(kernel) is not RBFSteinKernel:
            raise ValueError(f"the kernel {type(kernel).__name__} is not supported: pass an RBFSteinKernel")
        super().__init__(model, kernel, optim, num_particles, max_plate_nesting, mode)
        self.backend = backend

    def step(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Moves the particles once, and returns each latent variable's mean squared gradient."""
        differentiate = torch.enable_grad()(lambda: self.loss(self.model, self.guide, *args, **kwargs).backward())
        sites: Any = pyro.poutine.trace(differentiate, param_only=True).get_trace().nodes.values()
        parameters = {site["value"].unconstrained() for site in sites if site["type"] == "param"}
        stored: Any = pyro.param("svgd_particles")
        leaf = stored.unconstrained()
        with torch.no_grad():
            particles, descent = (values.reshape(self.num_particles, -1) for values in (leaf, leaf.grad))
            leaf.grad = -direction(particles, -descent, self.kernel.bandwidth_factor, self.backend).view_as(leaf)
            sizes = {site["name"]: part.square().mean().item() for site, part in self.guide._unpack_latent(leaf.grad)}
            self.optim(parameters)
        pyro.infer.util.zero_grads(parameters)
        return sizes
