"""Stands in for `pyro.infer.SVGD`, in both of its modes and with both of its kernels. It needs pyro-ppl."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer import SVGD as PyroSVGD
from pyro.infer import IMQSteinKernel, RBFSteinKernel
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util.checks import ResultOverflowError, check_finite, is_finite
from stein_ext._util.ranges import slices
from stein_ext._util.run import BackendName, Run
from stein_ext.kernels import IMQ, RBF

__all__ = ["SVGD", "IMQSteinKernel", "RBFSteinKernel"]


Shape = tuple[float, float] | None  # IMQ's α and β, or None for RBF

_FEW = 400  # particles, up to which listing their gaps beats a search
_VALUES_AT_ONCE = 2**18
_SMALL = 2**20  # n²d, up to which setting up the kernels costs more than dense arithmetic


def _median_gaps(columns: Tensor) -> Tensor:
    """For each row of (d, n), the lower median of |xᵢ - xⱼ| over i < j."""
    n = columns.shape[1]
    if n > _FEW:
        return _searched_median_gaps(columns.double().sort().values)
    pairs, medians = n * (n - 1) // 2, []
    for part in columns.split(max(1, _VALUES_AT_ONCE // pairs)):
        # Around a circle, the lags up to n / 2 meet every pair. The last meets them twice if n is even.
        later = torch.cat([part, part], 1)[:, 1:].unfold(1, n, 1)[:, : n // 2]
        gaps, rank = (later - part[:, None]).abs_().flatten(1)[:, :pairs], (pairs - 1) // 2
        if gaps.is_cpu:  # NumPy selects several times faster
            gaps.numpy().partition(rank)
        medians.append((gaps if gaps.is_cpu else gaps.sort().values)[:, rank].to(torch.float64, copy=True))
    return torch.cat(medians)


def _searched_median_gaps(columns: Tensor) -> Tensor:
    """The same for sorted rows, by bisection on the median's bits, in O(nd) memory."""
    n = columns.shape[1]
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


def _product_imq_witness(x: Tensor, scores: Tensor, lengths: Tensor, alpha: float, beta: float) -> Tensor:
    """For Πₐ (α + (xₐ - yₐ)² / hₐ)^β, which is no function of one distance, so the tiles cannot serve."""
    (n, d), units, one = x.shape, (lengths * math.sqrt(alpha)).to(x.dtype), x.new_ones(())
    field = torch.empty_like(x)
    for rows in slices(n, max(1, _VALUES_AT_ONCE // (n * d))):
        gaps = (x[rows, None] - x).div_(units)
        bases = torch.addcmul(one, gaps, gaps)
        slopes, k = gaps.div_(bases), bases.log_().sum(2).add_(d * math.log(alpha)).mul_(beta).exp_()
        field[rows] = torch.addcdiv(k @ scores, (k[:, None] @ slopes)[:, 0], units, value=-2 * beta)
    if not is_finite(field):
        raise ResultOverflowError(f"k(x, x) = alpha^(beta d) overflows {x.dtype} with d = {d}: pass alpha=1")
    return field.div_(n)


def _small_witness(x: Tensor, scores: Tensor, factor: float, mode: str, imq: Shape) -> Tensor | None:
    """Dense, and in NumPy, whose calls cost a fraction of torch's. None if anything is not finite."""
    n, (columns, pulls) = len(x), (np.ascontiguousarray(values.detach().numpy().T) for values in (x, scores))
    with np.errstate(all="ignore"):
        gaps = columns[:, :, None] - columns[:, None]
        r, places = (gaps * gaps).reshape(-1, n * n), _upper_triangle(n)
        squares, rank = r.take(places, 1), (len(places) - 1) // 2
        squares.partition(rank)
        inverse = 1 / (factor * squares[:, rank, None])
        if imq:
            r *= inverse
            r += imq[0]
            gaps /= r.reshape(gaps.shape)
            logs = imq[1] * (np.log(r) if mode == "univariate" else np.log(r).sum(0))
        else:
            logs = r * -inverse if mode == "univariate" else -inverse.T @ r
        k = np.exp(logs).reshape(-1, n, n)
        attraction = (k @ pulls[..., None])[..., 0] if mode == "univariate" else pulls @ k[0]
        field = (attraction + np.einsum("...j,...j", k, gaps) * (inverse * (-2 * imq[1] if imq else 2))) / n
    return torch.from_numpy(field.T) if np.isfinite(field).all() else None


@lru_cache(maxsize=4)
def _upper_triangle(n: int) -> np.ndarray:
    return np.flatnonzero(np.triu(np.ones((n, n), bool), 1))


def direction(
    particles: Tensor,
    scores: Tensor,
    bandwidth_factor: float | None,
    backend: BackendName,
    mode: str = "multivariate",
    imq: Shape = None,
) -> Tensor:
    """The witness for exp(-δ² / hₐ) in each coordinate, or with `imq` = (α, β) for (α + δ² / hₐ)^β, at Pyro's h.

    The multivariate mode multiplies those kernels. The univariate one is a batch of one-dimensional problems.
    """
    (n, d), factor = particles.shape, (bandwidth_factor or 1) / math.log(len(particles) + 1)
    is_small = backend == "auto" and particles.is_cpu and n * n * d <= _SMALL
    if is_small and (field := _small_witness(particles, scores, factor, mode, imq)) is not None:
        return field
    check_finite(particles[None], "the particles")
    check_finite(scores[None], "the gradient of the model's log density")
    gaps = _median_gaps(columns := particles.T.contiguous())
    if gaps.min() == 0:
        raise ValueError(f"most particles share their coordinate {int(gaps.argmin())}, so its bandwidth is zero")
    lengths = gaps * math.sqrt(factor / (1 if imq else 2))
    if mode == "univariate":
        kernel = IMQ(lengths, c=math.sqrt(imq[0]), beta=imq[1]) if imq else RBF(lengths)
        return Pairs(columns[..., None], scores.T[..., None], kernel, Run(backend)).witness()[..., 0].T
    if imq:
        return _product_imq_witness(particles, scores, lengths, *imq)
    return Pairs(particles, scores, RBF(1.0, preconditioner=lengths.square()), Run(backend)).witness()


class SVGD(PyroSVGD):
    """Pyro's SVGD without its n × n × d tensors. A kernel class of your own runs as it does in Pyro.

    `model`, `kernel`, `optim`, `num_particles`, `max_plate_nesting` and `mode` are Pyro's. `backend` is as in
    `se.svgd`.

    >>> import pyro
    >>> from stein_ext.compat.pyro import SVGD, RBFSteinKernel
    >>> pyro.clear_param_store()
    >>> model = lambda: pyro.sample("z", pyro.distributions.Normal(0.0, 1.0))
    >>> stein = SVGD(model, RBFSteinKernel(), pyro.optim.Adam({"lr": 0.1}), 20, 0)
    >>> list(stein.step())
    ['z']
    """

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
        Run.of(backend)
        super().__init__(model, kernel, optim, num_particles, max_plate_nesting, mode)
        self.backend = backend

    def step(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Moves the particles once, and returns each latent variable's mean squared gradient."""
        if type(self.kernel) not in (RBFSteinKernel, IMQSteinKernel):
            return super().step(*args, **kwargs)
        shape = (self.kernel.alpha, self.kernel.beta) if type(self.kernel) is IMQSteinKernel else None
        differentiate = torch.enable_grad()(lambda: self.loss(self.model, self.guide, *args, **kwargs).backward())
        sites: Any = pyro.poutine.trace(differentiate, param_only=True).get_trace().nodes.values()
        parameters = {site["value"].unconstrained() for site in sites if site["type"] == "param"}
        stored: Any = pyro.param("svgd_particles")
        leaf = stored.unconstrained()
        with torch.no_grad():
            particles, descent = (values.reshape(self.num_particles, -1) for values in (leaf, leaf.grad))
            field = direction(particles, -descent, self.kernel.bandwidth_factor, self.backend, self.mode, shape)
            leaf.grad = field.neg_().reshape(leaf.shape).contiguous()
            sizes = {site["name"]: part.mean().item() for site, part in self.guide._unpack_latent(leaf.grad.square())}
            self.optim(parameters)
        pyro.infer.util.zero_grads(parameters)
        return sizes
