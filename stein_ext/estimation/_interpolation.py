"""Semi-exact control functionals (South et al. 2022): polynomials and the Stein kernel, through every distinct row."""

from collections.abc import Iterator

import torch
from torch import Tensor

from stein_ext.estimation._fits import FOLDS, Fit, Rows, sway_of

_RIDGES = 0.0, 1e-10, 1e-8, 1e-6, 1e-4  # of each row's own u, so that a burn-in cannot set it
_LEAST_PIVOT = 1e-11


def _inverse(gram: Tensor) -> Tensor:
    """Of a matrix with a unit diagonal, with the least ridge that its rounding errors allow."""
    for ridge in _RIDGES:
        gram.diagonal().fill_(1 + ridge)
        root, failed = torch.linalg.cholesky_ex(gram)
        if not failed and (inverse := torch.cholesky_inverse(root)).diagonal().max() < 1 / _LEAST_PIVOT:
            return inverse
    raise ValueError("the Stein kernel's matrix is not positive definite: is the kernel's profile?")


def interpolations(
    gram: Tensor, polynomials: Tensor, sizes: dict[str, int], values: Tensor, rows: Rows
) -> Iterator[Fit]:
    """`gram` and `polynomials` are of the distinct rows. `sizes` names each number of polynomials to fit with."""
    scale = gram.diagonal().rsqrt()[:, None]
    inverse, f = _inverse(gram.mul_(scale).mul_(scale.T)), values[rows.distinct] * scale
    folds, places = rows.folds[rows.distinct], torch.searchsorted(rows.distinct, rows.first_copies)
    for name, size in sizes.items():
        design = polynomials[:, :size] * scale
        pulled = inverse @ design
        unit = (design * pulled).sum(0).clamp_(min=1e-300).rsqrt_()[:, None]
        solver = (
            unit
            * torch.linalg.pinv(unit * (design.T @ pulled) * unit.T, rtol=1e-13, hermitian=True)
            @ (unit * pulled.T)
        )
        coefficients = solver @ f
        kernel_part, held_out = inverse @ f - pulled @ coefficients, torch.empty_like(f)
        outermost, changes = torch.searchsorted(rows.distinct, rows.outermost), []
        for fold, own in enumerate([*((folds == fold).nonzero()[:, 0] for fold in range(FOLDS)), outermost]):
            # A fit without these rows is the whole fit with their values replaced by its own predictions.
            block = inverse[own[:, None], own] - pulled[own] @ solver[:, own]
            change = solver[0, own] @ (misses := torch.linalg.solve_ex(block, kernel_part[own]).result)
            changes.append(change)
            if fold < FOLDS:
                held_out[own] = coefficients[0] - change + misses / scale[own]
        held_out, levels = (
            held_out[places] + (values - values[rows.first_copies]),
            coefficients[1 : 1 + rows.modes.shape[1]],
        )
        yield Fit(name, coefficients[0], held_out, levels, changes[-1], sway_of(torch.stack(changes[:-1])))
