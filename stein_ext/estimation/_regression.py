"""Least squares on control variates, a block of rows at a time. The intercept is the estimate."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stein_ext._util.progress import Progress
from stein_ext.estimation._fits import FOLDS, Fit, Rows, sway_of

_BLOCK_VALUES = 2**22
_MOST_QR_WORK = 2e10  # rows times columns², beyond which the normal equations are worth their lost digits


class Model(NamedTuple):
    name: str
    columns: int  # the first so many of the design
    ridge: float = 0.0  # on standardised columns


def _blocks(
    design: Callable[[Tensor], Tensor], width: int, rows: Rows, bar: Progress
) -> Iterator[tuple[int, Tensor, Tensor]]:
    bar.total += len(rows.folds)
    for fold in range(FOLDS):
        for block in (rows.folds == fold).nonzero()[:, 0].split(max(2 * width, _BLOCK_VALUES // width)):
            if len(block):
                yield fold, block, design(block)
                bar.advance(len(block))


def _root(gram: Tensor) -> Tensor:
    scale = gram.diagonal().sqrt().clamp_(min=1e-300)
    values, vectors = torch.linalg.eigh(gram / scale / scale[:, None])
    return (vectors * values.clamp(min=0).sqrt()).T * scale


def _triangle(*parts: Tensor) -> Tensor:
    """A square R with RᵀR = AᵀA, for the parts one above the other."""
    root = torch.linalg.qr(torch.cat(parts), mode="r").R
    return torch.nn.functional.pad(root, (0, 0, 0, root.shape[1] - len(root)))


def _solve(root: Tensor, models: Sequence[Model], width: int, resolution: float) -> Tensor:
    """(width, models, k), from the triangular root of [design, values]. Past its first row, that is centred."""
    coefficients, factors = root.new_zeros(width, len(models), root.shape[1] - width), {}
    for index, (_, p, ridge) in enumerate(models):
        if p not in factors:
            size = root[:p, 1:p].norm(dim=0)
            spread = root[1:p, 1:p].norm(dim=0)
            scale = torch.where(spread > 1e-9 * size, spread, torch.inf)  # a constant column explains nothing
            left, values, right = torch.linalg.svd(root[1:p, 1:p] / scale)
            factors[p] = left.T @ root[1:p, width:], values, right.T / scale[:, None]
        projected, values, basis = factors[p]
        gains = torch.where(values > resolution, values / (values.square() + ridge), 0)
        coefficients[1:p, index] = slopes = basis @ (gains[:, None] * projected)
        coefficients[0, index] = (root[0, width:] - root[0, 1:p] @ slopes) / root[0, 0]
    return coefficients


def regressions(
    design: Callable[[Tensor], Tensor],
    values: Tensor,
    models: Sequence[Model],
    rows: Rows,
    bar: Progress,
    penalty: Tensor | None = None,
) -> Iterator[Fit]:
    """`design` gives some rows' columns, from ones and the modes' on. `penalty` has more rows, whose values are 0."""
    (n, k), width = values.shape, max(model.columns for model in models)
    by_qr = n * (width + k) ** 2 <= _MOST_QR_WORK
    summaries = list(values.new_zeros(FOLDS, width + k, width + k))
    is_outer, outer = torch.isin(rows.first_copies, rows.outermost), list(values.new_zeros(FOLDS, 0, width + k))
    for fold, block, columns in _blocks(design, width + k, rows, bar):
        both = torch.cat([columns, values[block]], 1).mul_(rows.weights[block].sqrt())
        outer[fold] = torch.cat([outer[fold], both[is_outer[block]]])
        both[is_outer[block]] = 0
        summaries[fold] = _triangle(summaries[fold], both) if by_qr else summaries[fold].addmm_(both.T, both)
    roots = summaries if by_qr else list(map(_root, summaries))
    fixed = [] if penalty is None else [torch.nn.functional.pad(penalty, (0, k))]
    without, inner = (
        [[*roots[:f], *roots[f + 1 :], *outer[:f], *outer[f + 1 :]] for f in range(FOLDS)],
        _triangle(*roots),
    )
    *fits, trimmed, whole = (
        _solve(_triangle(*parts, *fixed), models, width, 1e-11 if by_qr else 1e-6)
        for parts in [*without, [inner], [inner, *outer]]
    )
    held_out = values.new_empty(n, len(models), k)
    for fold, block, columns in _blocks(design, width + k, rows, bar):
        held_out[block] = values[block, None] - (columns[:, 1:] @ fits[fold][1:].flatten(1)).view(len(block), -1, k)
    levels, reaches = whole[1 : 1 + rows.modes.shape[1]], whole[0] - trimmed[0]
    sways = sway_of(torch.stack([each[0] for each in fits]))
    for index, model in enumerate(models):
        yield Fit(model.name, whole[0, index], held_out[:, index], levels[:, index], reaches[index], sways[index])
