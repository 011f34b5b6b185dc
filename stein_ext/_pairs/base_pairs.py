"""The base kernel k between points that have no scores."""

from typing import Any

import torch
from torch import Tensor

from stein_ext import _ops
from stein_ext._pairs.parts import Part, View, parts_of
from stein_ext._util.checks import check_finite, check_tensor, is_concrete, narrowed
from stein_ext._util.run import Run
from stein_ext.kernels import Kernel, as_kernel
from stein_ext.kernels.base import Reference


def _tilted(values: Tensor, view: View) -> Tensor:
    """(1, n) or (1, n, b) values, times the view's factor."""
    return values if view.factor is None else values * view.factor.view(1, -1, *[1] * (values.ndim - 2))


def _check(**tensors: Tensor | None) -> None:
    for name, values in tensors.items():
        if values is not None and is_concrete(values):
            check_finite(values.detach()[None], name)


class BasePairs:
    """(n, d) points `x` and a kernel, with whatever it leaves open taken from `x`."""

    def __init__(self, x: Tensor, kernel: Kernel | None, run: Run, *, wide: bool = False) -> None:
        _check(x=x)
        self.x, self._run = x.double() if wide else x, run
        self._parts = parts_of(
            as_kernel(kernel), View(self.x[None], None), Reference(x.detach(), x.dtype, run, None, wide)
        )

    def on(self, x: Tensor, name: str) -> "BasePairs":
        """The same kernel on other points."""
        other = object.__new__(BasePairs)
        other.x, other._run = x.to(self.x.dtype), self._run
        other._parts = [part._replace(rows=view) for part, view, _ in self._against(x, name)]
        return other

    def _against(self, y: Tensor | None, name: str = "y") -> list[tuple[Part, View, Any]]:
        """Each part, its view of `y`, and that as the ops take it."""
        _check(**{name: y})
        views = [(part, part.rows if y is None else part.view(y.to(self.x.dtype)[None])) for part in self._parts]
        return [(part, view, None if y is None else part.cast(view.x)) for part, view in views]

    def _narrowed(self, terms: list[Tensor], dtype: torch.dtype) -> Tensor:
        values = sum(terms[1:], terms[0])[0]
        return narrowed(values, dtype) if is_concrete(values) else values.to(dtype)

    def matvec(self, v: Tensor, y: Tensor | None = None) -> Tensor:
        """k(x, y) v, for `v` of (m, b)."""
        if len(v) != (m := len(self.x if y is None else y)):
            raise ValueError(f"v has {len(v)} rows, but the matrix has {m} columns")
        check_tensor(v, "v", (m, "b"))
        _check(v=v)

        def product(part: Part, others: View, columns: Tensor | None) -> Tensor:
            tilted = part.cast(_tilted(v[None], others))
            values = _ops.kernel_matvec(tilted, part.cast(part.rows.x), columns, part.kernel, self._run)
            return _tilted(values, part.rows) * part.gain

        return self._narrowed([product(*each) for each in self._against(y)], self.x.dtype)

    def total(
        self, weights: Tensor, with_diagonal: bool = True, y: Tensor | None = None, weights_y: Any = None
    ) -> Tensor:
        """Σ wᵢwⱼkᵢⱼ. It and the weights are float64."""

        def of(part: Part, others: View, columns: Tensor | None) -> Tensor:
            both = _tilted(weights[None], part.rows), None if y is None else _tilted(weights_y[None], others)
            return (
                _ops.kernel_total(*both, with_diagonal, part.cast(part.rows.x), columns, part.kernel, self._run)
                * part.gain
            )

        return self._narrowed([of(*each) for each in self._against(y)], torch.float64)

    def repulsion(self, at: Tensor | None = None) -> Tensor:
        """Σⱼ ∇k(xⱼ, z), with the gradient in xⱼ, at each row z. In float64."""

        def field(part: Part, places: View, columns: Tensor | None) -> Tensor:
            x, tilt = part.cast(part.rows.x), part.rows.tilt
            scores, z = torch.zeros_like(x) if tilt is None else part.cast(tilt), x if columns is None else columns
            values = _tilted(_ops.witness(x, scores, z, part.kernel, self._run, part.rows.factor).double(), places)
            for frame in part.frames():
                values = frame.gradients(values)
            return values * (len(self.x) * part.gain)

        return self._narrowed([field(*each) for each in self._against(at, "at")], torch.float64)
