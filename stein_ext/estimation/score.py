"""The score of the data themselves, by Stein's identity."""

from collections.abc import Callable

import torch
from torch import Tensor

from stein_ext._pairs import BasePairs
from stein_ext._util.checks import narrowed
from stein_ext._util.gram import orthonormaliser
from stein_ext._util.inputs import as_positive
from stein_ext._util.run import BackendName, Run
from stein_ext._util.spacing import evenly_spaced
from stein_ext.intake import other_points, refuse_weights, unscored
from stein_ext.kernels import Kernel, as_kernel
from stein_ext.kernels.base import Reference
from stein_ext.kernels.default import choose_kernel
from stein_ext.types import Sample

_MOST_LANDMARKS, _MOST_STEPS, _MOST_FLOAT32_CONDITION = 512, 1000, 3e4
_LEAST_SHARE = 1e-12  # of the largest eigenvalue
_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-9}


@torch.no_grad()
def estimate_score(
    x: Sample,
    kernel: Kernel | None = None,
    *,
    ridge: float | None = None,
    at: Sample | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """The score of the distribution that `x` was drawn from: G = −(K + ridge · I)⁻¹ B, where Bᵢ = Σⱼ ∇k(xⱼ, xᵢ).

    That is Li and Turner's estimate, at the rows of `x`. At the rows z of `at`, it is the same function,
    −(B(z) + k(z, x) G) / ridge. The default `ridge` is 0.4 (n / d)^¼ k(x, x). It never forms K, and is not
    differentiable. The density must vanish at any bounds.

    >>> x = torch.randn(2000, 2, generator=torch.Generator().manual_seed(0))
    >>> estimate_score(x, at=[[1.0, -1.0]]).round()
    tensor([[-1.,  1.]])
    """
    draws, run = unscored(x), Run.of(backend, progress)
    ridge, rows = None if ridge is None else as_positive(ridge, "ridge"), draws.rows
    places = None if at is None else other_points(draws, x, at, "at")
    refuse_weights(draws, "estimate_score")
    draws._check_finite(rows, "x")
    if (rows == rows[0]).all():
        raise ValueError("x needs at least 2 distinct points to have a score")
    reference = Reference(rows, rows.dtype, run.quiet())
    kernel = (choose_kernel(None, reference, rows) if kernel is None else as_kernel(kernel))._resolved(reference)
    values, vectors, diagonal = _leading_part(rows, kernel, run.quiet())
    ridge = ridge or 0.4 * (len(rows) / rows.shape[1]) ** 0.25 * diagonal
    condition = values[-1].item() / ridge
    is_wide = condition > _MOST_FLOAT32_CONDITION or len(rows) <= 4 * _MOST_LANDMARKS
    pairs, floor = BasePairs(rows, kernel, run.quiet(), wide=is_wide), values[0] + ridge
    shrinkage = (floor / (values + ridge) - 1)[:, None]
    scores = _solved(
        lambda v: pairs.matvec(v.to(pairs.x.dtype)).double().add_(v, alpha=ridge),
        lambda v: v.addmm(vectors, shrinkage * (vectors.T @ v)),
        -pairs.repulsion(),
        ridge * max(_TOLERANCE[rows.dtype], 1e-15 * condition),
        run,
    )
    if places is not None:
        others = pairs.on(places, "at").matvec(scores.to(pairs.x.dtype), rows)
        scores = (pairs.repulsion(places) + others) / -ridge
    return narrowed(scores, rows.dtype)


def _leading_part(x: Tensor, kernel: Kernel, run: Run) -> tuple[Tensor, Tensor, float]:
    """K's largest eigenvalues, ascending, and their vectors, by Nyström's method. Also the mean of its diagonal."""
    rows = torch.from_numpy(evenly_spaced(len(x), _MOST_LANDMARKS)).to(x.device)
    identity = torch.eye(len(rows), dtype=torch.float64, device=x.device)
    columns = BasePairs(x, kernel, run, wide=True).matvec(identity, x[rows])
    among = columns[rows]
    columns = columns @ orthonormaliser(among, _LEAST_SHARE)[1]
    values, mixing = orthonormaliser(columns.T @ columns, _LEAST_SHARE)
    return values, columns @ mixing, among.diagonal().mean().item()


def _solved(
    times: Callable[[Tensor], Tensor],
    precondition: Callable[[Tensor], Tensor],
    residual: Tensor,
    limit: float,
    run: Run,
) -> Tensor:
    """By conjugate gradients, each column on its own, until its residual is `limit` times its solution's norm."""
    solution, direction, before = torch.zeros_like(residual), torch.zeros_like(residual), residual.new_ones(())
    with run.bar("estimate_score", _MOST_STEPS) as bar:
        for _ in range(_MOST_STEPS):
            is_open = residual.norm(dim=0) > limit * solution.norm(dim=0)
            if not is_open.any():
                return solution
            energy = ((step := precondition(residual)) * residual).sum(0)
            direction, before = step.addcmul_(direction, (energy / before).where(is_open, 0)), energy
            length = (energy / ((image := times(direction)) * direction).sum(0)).where(is_open, 0)
            solution.addcmul_(direction, length)
            residual.addcmul_(image, -length)
            bar.advance(1)
    raise ValueError(f"the solve did not converge in {_MOST_STEPS:,} steps: raise the ridge")
