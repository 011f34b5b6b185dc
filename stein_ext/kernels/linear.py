"""The linear kernel."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from stein_ext import _ops
from stein_ext._util.checks import is_concrete, is_finite
from stein_ext._util.inputs import as_batch, as_number, as_real_tensor
from stein_ext.kernels.bandwidth import Bandwidth
from stein_ext.kernels.base import Kernel, Reference, describe_array


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Linear(Kernel):
    """k = c² + (x - centre)ᵀ(y - centre) / h². It tests the Stein equations of the first two moments alone.

    `centre` is a number, a `(d,)` point, or `"mean"`, which is a constant to autograd. Sums take O(nd²) time.

    `bandwidth` is h, as in `Kernel`, and `c` is a number, zero or more.

    >>> ksd_squared([-1.0, 1.0], torch.neg, Linear(1.0), statistic="v")
    tensor(0., dtype=torch.float64)
    """

    c: float
    centre: Tensor | Literal["mean"]

    def __init__(self, bandwidth: Bandwidth = "median", *, c: float = 1.0, centre: Any = "mean") -> None:
        super().__init__(bandwidth)
        if (c := as_number(c, "c")) < 0:
            raise ValueError(f"c must not be negative, but is {c}")
        if isinstance(centre, str):
            if centre != "mean":
                raise ValueError(f"centre must be a point or 'mean', not {centre!r}")
        elif (centre := as_real_tensor(centre, "centre")).numel() and is_concrete(centre) and not is_finite(centre):
            raise ValueError("centre must be finite")
        self._set(c=c, centre=centre)

    def _is_open(self) -> bool:
        return isinstance(self.centre, str) or super()._is_open()

    def _is_stationary(self) -> bool:
        return False

    def _centres(self, reference: Reference) -> Tensor:
        """(..., 1, d), in float64."""
        x = reference.x
        if isinstance(self.centre, str):
            return reference.mean()
        if self.centre.shape not in ((), x.shape[-1:], (*x.shape[:-2], x.shape[-1])):
            raise ValueError(f"centre has shape {tuple(self.centre.shape)}, but x has shape {tuple(x.shape)}")
        return self.centre.to(x.device, torch.float64).expand(*x.shape[:-2], x.shape[-1]).unsqueeze(-2)

    def _arguments(self, reference: Reference) -> _ops.KernelArguments:
        backend, centres = reference.run.backend, as_batch(self._centres(reference))
        profile = _ops.LinearProfile(self.c, centres, lambda a, b: _ops.product(a, b, backend))
        return _ops.KernelArguments(self._bandwidths(reference), None, profile)

    def _resolved(self, reference: Reference) -> Kernel:
        kernel = super()._resolved(reference)
        return kernel._with(centre=reference.mean().squeeze(-2)) if isinstance(self.centre, str) else kernel

    def _shown(self) -> list[str]:
        is_number = isinstance(self.centre, Tensor) and self.centre.ndim == 0
        centre = f"{self.centre:g}" if is_number else describe_array(self.centre)
        return [*super()._shown(), f"c={self.c:g}", f"centre={centre}"]
