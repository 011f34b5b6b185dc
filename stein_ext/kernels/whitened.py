"""A kernel in the sample's own units."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from stein_ext import _ops
from stein_ext._util.checks import check_finite, is_concrete, is_finite
from stein_ext._util.inputs import as_batch, as_real_tensor
from stein_ext._util.run import BackendName
from stein_ext._util.spacing import robust_centre
from stein_ext.kernels.base import Kernel, Reference, Wrapper, describe_array
from stein_ext.kernels.radial import as_kernel


class Frame(NamedTuple):
    """The change of units z = L⁻¹(x - centre). Its arguments are (batch, n, d), and its results float64."""

    root: Tensor  # L, as (batch, d, d) or its (batch, d) diagonal
    inverse: Tensor
    centre: Tensor | None  # (batch, 1, d)
    kept: list[int] | None  # the columns of z, where it leaves some out
    backend: BackendName

    def points(self, x: Tensor) -> Tensor:
        return self.within(self._times(x.double() if self.centre is None else x - self.centre, self.inverse, True))

    def scores(self, scores: Tensor) -> Tensor:
        return self.within(self._times(scores.double(), self.root, False))

    def moves(self, field: Tensor) -> Tensor:
        """Displacements in z, as displacements in x."""
        return self._times(self.filled(field.double()), self.root, True)

    def gradients(self, field: Tensor) -> Tensor:
        """Gradients in z, as gradients in x."""
        return self._times(self.filled(field.double()), self.inverse, False)

    def filled(self, field: Tensor) -> Tensor:
        """With zeros in the columns that were left out."""
        if self.kept is None:
            return field
        columns = torch.tensor(self.kept, device=field.device)
        return field.new_zeros(*field.shape[:-1], self.root.shape[1]).index_copy(-1, columns, field)

    def within(self, rows: Tensor) -> Tensor:
        """Without the columns that are left out."""
        return rows if self.kept is None else rows[..., self.kept]

    def _times(self, rows: Tensor, matrix: Tensor, transposed: bool) -> Tensor:
        if matrix.ndim == 2:
            return rows * matrix[:, None]
        return _ops.product(rows, (matrix.mT if transposed else matrix).expand(len(rows), -1, -1), self.backend)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Whitened(Wrapper):
    """`kernel` on z = L⁻¹x, with the scores Lᵀs, where LLᵀ is the `covariance`: the matrix-valued kernel Σk.

    `covariance` is a `(d, d)` matrix, its `(d,)` diagonal, or estimated from the points: `"sample"` or `"diagonal"`.
    An estimate makes the results independent of the coordinates' units. It is robust to a burn-in, is a constant to
    autograd, and leaves out any `constant_columns`. Witnesses come back in the units of x.

    >>> ksd([[0.0]], [[0.0]], Whitened(RBF(0.5), covariance=[100.0]))
    tensor(2., dtype=torch.float64)
    """

    covariance: Tensor | Literal["sample", "diagonal"]
    constant_columns: tuple[int, ...]
    _is_diagonal: bool  # a batch of diagonals has the shape of a matrix

    def __init__(self, kernel: Kernel | None = None, *, covariance: Any = "sample") -> None:
        self._wrap(as_kernel(kernel))
        if isinstance(covariance, str):
            if covariance not in ("sample", "diagonal"):
                raise ValueError(
                    f"covariance must be a matrix, its diagonal, 'sample' or 'diagonal', not {covariance!r}"
                )
            is_diagonal = covariance == "diagonal"
        else:
            covariance = as_real_tensor(covariance, "covariance")
            _check_covariance(covariance)
            is_diagonal = covariance.ndim == 1
        self._set(covariance=covariance, constant_columns=(), _is_diagonal=is_diagonal)

    def _is_open(self) -> bool:
        return isinstance(self.covariance, str) or super()._is_open()

    def _estimated(self, reference: Reference) -> tuple[Tensor, bool, tuple[int, ...]]:
        """The covariance with one batch dimension, whether it is a diagonal, and the constant columns."""
        x, covariance = reference.x, self.covariance
        if isinstance(covariance, Tensor):
            own = 1 if self._is_diagonal else 2
            if covariance.shape[-1] != x.shape[-1] or covariance.shape[:-own] not in ((), x.shape[:-2]):
                raise ValueError(f"covariance has shape {tuple(covariance.shape)}, but x has shape {tuple(x.shape)}")
            return as_batch(covariance.to(x.device, torch.float64), own), self._is_diagonal, self.constant_columns
        concrete = is_concrete(x)
        estimate = _ops.covariance(as_batch(x), self._is_diagonal, concrete, reference.run.backend)
        variances = estimate if estimate.ndim == 2 else estimate.diagonal(0, 1, 2)
        constant = tuple((variances[0] == 0).nonzero()[:, 0].tolist()) if concrete else ()
        if constant:
            variances[:, list(constant)] = 1
        return estimate, estimate.ndim == 2, constant

    def _frame(self, reference: Reference) -> Frame:
        covariance, is_diagonal, constant = self._estimated(reference)
        if is_diagonal:
            root, inverse = covariance.sqrt(), covariance.rsqrt()
        else:
            root, inverse = _ops.cholesky(covariance, reference.run.backend).unbind(1)
        centre = robust_centre(as_batch(reference.x))[:, None].double() if self._is_stationary() else None
        kept = sorted(set(range(root.shape[1])) - set(constant)) if constant else None
        return Frame(root, inverse, centre, kept, reference.run.backend)

    def _resolved(self, reference: Reference) -> Kernel:
        kernel, batch = self, reference.x.shape[:-2]
        if isinstance(self.covariance, str):
            covariance, is_diagonal, constant = self._estimated(reference)
            covariance = covariance.view(*batch, *covariance.shape[1:])
            kernel = self._with(covariance=covariance, _is_diagonal=is_diagonal, constant_columns=constant)
        if not self.kernel._is_open():
            return kernel
        check_finite(as_batch(reference.x), "x")
        with torch.no_grad():
            frame, mean = kernel._frame(reference), reference.whole_mean
            z = frame.points(as_batch(reference.x))
            mean = None if mean is None else frame.points(mean[None])[0]
        return kernel._around(
            self.kernel._resolved(reference._replace(x=z.reshape(*batch, *z.shape[1:]), whole_mean=mean))
        )

    def _shown(self) -> list[str]:
        left_out = [f"constant_columns={list(self.constant_columns)}"] if self.constant_columns else []
        return [repr(self.kernel), f"covariance={describe_array(self.covariance)}", *left_out]


def _check_covariance(covariance: Tensor) -> None:
    shape = tuple(covariance.shape)
    if not shape or 0 in shape or (len(shape) > 1 and shape[-1] != shape[-2]):
        raise ValueError(f"covariance must have shape (d, d) or (d,), not {shape}")
    if not is_concrete(covariance):
        return
    if not is_finite(covariance):
        raise ValueError("covariance must be finite, but has a NaN or an infinite entry")
    least = (covariance if len(shape) == 1 else covariance.diagonal(0, -2, -1)).min().item()
    if least <= 0:
        raise ValueError(f"covariance must be positive definite, but has {least} on its diagonal")
    if len(shape) > 1:
        _ops.cholesky(as_batch(covariance.detach().double()), "torch")
