"""Any kernel as a sum of parts: plain kernels, each on its own view of the points."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stein_ext._pairs.builtin import BuiltInEngine
from stein_ext._pairs.engine import Engine, Points
from stein_ext._pairs.linear import LinearEngine
from stein_ext._pairs.radial import RadialEngine
from stein_ext._util.checks import is_concrete
from stein_ext._util.inputs import as_positive
from stein_ext.kernels import Kernel, Linear, Multiple, Radial, Sum, Tilted, Whitened
from stein_ext.kernels.base import Reference
from stein_ext.kernels.radial import BuiltIn
from stein_ext.kernels.whitened import Frame


class View(NamedTuple):
    """Points in a part's units, as (batch, n, d). Its Stein kernel is factorᵢ factorⱼ u, on the tilted scores."""

    x: Tensor
    score: Tensor | None  # of the model alone
    factor: Tensor | None = None  # (batch, n), float64
    tilt: Tensor | None = None  # ∇ log factor

    def points(self) -> Points:  # no property: torch 2.6 cannot compile one of a named tuple
        assert self.score is not None
        return self.x, self.score if self.tilt is None else self.score + self.tilt


Step = Frame | Tilted
_ENGINES: list[tuple[type, Any]] = [(BuiltIn, BuiltInEngine), (Radial, RadialEngine), (Linear, LinearEngine)]


def _stepped(view: View, step: Step, dtype: torch.dtype) -> View:
    if isinstance(step, Frame):
        score, tilt = (None if values is None else step.scores(values) for values in (view.score, view.tilt))
        return View(step.points(view.x), score, view.factor, tilt)
    factor, tilt = step._tilt(view.x.to(dtype))
    if view.factor is not None and view.tilt is not None:
        factor, tilt = factor * view.factor, tilt + view.tilt
    return View(view.x, view.score, factor, tilt)


class Part(NamedTuple):
    engine: Engine
    rows: View
    gain: float | Tensor
    steps: tuple[Step, ...]  # from the user's points to `rows`
    dtype: torch.dtype  # of the user's points
    engine_for: Callable[[Points], Engine]  # the same kernel, with other scores at these rows

    def view(self, x: Tensor, score: Tensor | None = None) -> View:
        """Of other points."""
        view = View(x, score)
        for step in self.steps:
            view = _stepped(view, step, self.dtype)
        return view

    def frames(self) -> list[Frame]:
        """The innermost first."""
        return [step for step in self.steps[::-1] if isinstance(step, Frame)]


def parts_of(
    kernel: Kernel,
    rows: View,
    reference: Reference,
    progress: bool | None,
    gain: float | Tensor = 1.0,
    steps: tuple[Step, ...] = (),
) -> list[Part]:
    """`reference` has the points of `rows`, in the user's batch shape."""
    for kind, engine in _ENGINES:
        if isinstance(kernel, kind):
            engine_for = partial(engine, kernel, reference=reference, progress=progress)
            return [Part(engine_for(rows.points()), rows, gain, steps, reference.dtype, engine_for)]
    if isinstance(kernel, Sum):
        return [part for term in kernel.kernels for part in parts_of(term, rows, reference, progress, gain, steps)]
    if isinstance(kernel, Multiple):
        factor = kernel.factor
        if isinstance(factor, Tensor):
            factor = factor.reshape(()).to(rows.x.device, torch.float64)
            if is_concrete(factor):  # an optimiser may have moved it
                as_positive(factor, "a kernel's multiple")
        return parts_of(kernel.kernel, rows, reference, progress, gain * factor, steps)
    if not isinstance(kernel, (Whitened, Tilted)):
        raise TypeError(
            f"{type(kernel).__name__} is not a kernel that stein_ext knows: Radial takes a formula of your own"
        )
    step = kernel._frame(reference) if isinstance(kernel, Whitened) else kernel
    rows = _stepped(rows, step, reference.dtype)
    x = rows.x.detach().reshape(*reference.x.shape[:-1], -1)
    return parts_of(
        kernel.kernel,
        rows,
        reference._replace(x=x, whole_mean=None),
        progress,
        gain,
        (*steps, step),
    )
