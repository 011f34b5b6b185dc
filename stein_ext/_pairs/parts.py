"""Any kernel as a sum of parts: plain kernels, each on its own view of the points."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stein_ext import _ops
from stein_ext._util.checks import is_concrete
from stein_ext._util.inputs import as_positive
from stein_ext.kernels import Kernel, Multiple, Sum, Tilted, Whitened
from stein_ext.kernels.base import Reference
from stein_ext.kernels.whitened import Frame

Step = Frame | Tilted


class View(NamedTuple):
    """Points in a part's units, as (batch, n, d). Its Stein kernel is factorᵢ factorⱼ u, on the tilted scores."""

    x: Tensor
    score: Any  # of the model alone, or None for points that have none
    factor: Tensor | None = None  # (batch, n), float64
    tilt: Tensor | None = None  # ∇ log factor

    def points(self) -> tuple[Tensor, Tensor]:  # no property: torch 2.6 cannot compile one of a named tuple
        return self.x, self.score if self.tilt is None else self.score + self.tilt

    def stepped(self, step: Step, dtype: torch.dtype) -> "View":
        if isinstance(step, Frame):
            score, tilt = (None if values is None else step.scores(values) for values in (self.score, self.tilt))
            return View(step.points(self.x), score, self.factor, tilt)
        factor, tilt = step._tilt(self.x.to(dtype))
        if self.factor is not None and self.tilt is not None:
            factor, tilt = factor * self.factor, tilt + self.tilt
        return View(self.x, self.score, factor, tilt)


class Part(NamedTuple):
    kernel: _ops.KernelArguments
    rows: View
    gain: float | Tensor
    steps: tuple[Step, ...]  # from the user's points to `rows`
    dtype: torch.dtype  # of the user's points
    precision: torch.dtype  # in which the ops take them

    def cast(self, values: Tensor) -> Tensor:
        return values if values.dtype == self.precision else values.to(self.precision)

    def points(self, view: View) -> tuple[Any, Any]:
        """As the ops take them."""
        x, score = view.points()
        return self.cast(x), self.cast(score)

    def view(self, x: Tensor, score: Tensor | None = None) -> View:
        """Of other points."""
        view = View(x, score)
        for step in self.steps:
            view = view.stepped(step, self.dtype)
        return view

    def frames(self) -> list[Frame]:
        """The innermost first."""
        return [step for step in self.steps[::-1] if isinstance(step, Frame)]


def parts_of(
    kernel: Kernel, rows: View, reference: Reference, gain: float | Tensor = 1.0, steps: tuple[Step, ...] = ()
) -> list[Part]:
    """`reference` has the points of `rows`, in the user's batch shape."""
    if isinstance(kernel, Sum):
        return [part for term in kernel.kernels for part in parts_of(term, rows, reference, gain, steps)]
    if isinstance(kernel, Multiple):
        factor = kernel.factor
        if isinstance(factor, Tensor):
            factor = factor.reshape(()).to(rows.x.device, torch.float64)
            if is_concrete(factor):  # an optimiser may have moved it
                as_positive(factor.detach(), "a kernel's multiple")
        return parts_of(kernel.kernel, rows, reference, gain * factor, steps)
    if isinstance(kernel, (Whitened, Tilted)):
        step = kernel._frame(reference) if isinstance(kernel, Whitened) else kernel
        rows = rows.stepped(step, reference.dtype)
        x = rows.x.detach().reshape(*reference.x.shape[:-1], -1)
        return parts_of(kernel.kernel, rows, reference._replace(x=x, whole_mean=None), gain, (*steps, step))
    arguments, precision = kernel._arguments(reference), reference.precision()
    if rows.x.dtype != precision and not _may_be_rounded(rows.x, arguments):
        precision = rows.x.dtype
    return [Part(arguments, rows, gain, steps, reference.dtype, precision)]


def _may_be_rounded(x: Tensor, kernel: _ops.KernelArguments) -> bool:
    """Whether whitened points, which are computed in float64, can go back to float32."""
    bandwidth, (profile, stretch, _) = torch.as_tensor(kernel.bandwidth), _ops.shape_of(*kernel[2:])
    if kernel.preconditioner is not None or not (is_concrete(x) and is_concrete(bandwidth)):
        return False
    reach = profile.trusted_norm(_ops.FLOAT32_POINTS, 1) ** 0.5 * stretch * bandwidth.min().item()
    return 1e-12 < reach < 1e12 and max(abs(end.item()) for end in x.detach().aminmax()) <= reach
