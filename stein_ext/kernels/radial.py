"""The base kernels, as functions of r = (x - y)ᵀ P⁻¹ (x - y) / h²."""

import copy
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from stein_ext import _ops
from stein_ext._util.checks import check_imq
from stein_ext._util.inputs import BackendName, as_number, as_real_tensor
from stein_ext._util.metric import factorise
from stein_ext.kernels.bandwidth import Bandwidth, as_bandwidth, bandwidths_for, median_bandwidth


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Kernel:
    """What the kernels share: the bandwidth h and the preconditioner P.

    `bandwidth` is a positive number, a tensor with one per problem of a batch, or `"median"`.
    `preconditioner` is a positive definite `(d, d)` matrix, its `(d,)` diagonal, or `None`.
    """

    bandwidth: Bandwidth
    preconditioner: Tensor | None
    _profile: ClassVar[str]

    def __init__(self, bandwidth: Bandwidth = "median", *, preconditioner: Any = None) -> None:
        if preconditioner is not None:
            preconditioner = as_real_tensor(preconditioner, "preconditioner")
            if not torch.compiler.is_compiling():
                factorise(preconditioner)
        # The class is frozen, and torch 2.6 cannot compile a write through vars().
        object.__setattr__(self, "bandwidth", as_bandwidth(bandwidth))
        object.__setattr__(self, "preconditioner", preconditioner)

    def with_bandwidth(self, bandwidth: Bandwidth) -> "Kernel":
        """The same kernel at another bandwidth."""
        kernel = copy.copy(self)
        object.__setattr__(kernel, "bandwidth", as_bandwidth(bandwidth))
        return kernel

    def resolved(self, x: Any, *, backend: BackendName = "auto") -> "Kernel":
        """The same kernel, with `"median"` replaced by its value on `x`."""
        if not isinstance(self.bandwidth, str):
            return self
        median = median_bandwidth(x, preconditioner=self.preconditioner, backend=backend)
        return self.with_bandwidth(median if median.ndim else median.item())

    def _shape(self) -> tuple[float, float]:
        return 1.0, -0.5

    def _shown(self) -> list[str]:
        shown = [
            f"bandwidth={self.bandwidth:.6g}" if isinstance(self.bandwidth, float) else f"bandwidth={self.bandwidth!r}"
        ]
        if self.preconditioner is not None:
            shown.append(f"preconditioner=<shape {tuple(self.preconditioner.shape)}>")
        return shown

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._shown())})"


class RBF(Kernel):
    """k = exp(-r / 2)."""

    _profile = "rbf"


class Matern52(Kernel):
    """k = (1 + √(5r) + 5r / 3) exp(-√(5r))."""

    _profile = "matern52"


@dataclass(frozen=True, eq=False, init=False, repr=False)
class IMQ(Kernel):
    """k = (c² + r)^beta, with beta < 0. Its KSD detects non-convergence for beta in (-1, 0)."""

    c: float
    beta: float
    _profile = "imq"

    def __init__(
        self, bandwidth: Bandwidth = "median", *, c: float = 1.0, beta: float = -0.5, preconditioner: Any = None
    ) -> None:
        super().__init__(bandwidth, preconditioner=preconditioner)
        object.__setattr__(self, "c", as_number(c, "c"))
        object.__setattr__(self, "beta", as_number(beta, "beta"))
        check_imq(self.c, self.beta)

    def _shape(self) -> tuple[float, float]:
        return self.c, self.beta

    def _shown(self) -> list[str]:
        bandwidth, *rest = super()._shown()
        return [bandwidth, f"c={self.c:g}", f"beta={self.beta:g}", *rest]


_DEFAULT = IMQ()


def as_kernel(kernel: Any) -> Kernel:
    if kernel is None:
        return _DEFAULT
    if not isinstance(kernel, Kernel) or type(kernel) is Kernel:
        raise TypeError(f"kernel must be an instance of RBF, IMQ or Matern52, such as IMQ(), not {kernel!r}")
    return kernel


def kernel_arguments(kernel: Any, x: Tensor, backend: BackendName) -> _ops.KernelArguments:
    """The kernel as the ops take it, for the points `x`, which are (..., n, d)."""
    kernel = as_kernel(kernel)
    bandwidth = bandwidths_for(kernel.bandwidth, kernel.preconditioner, x, backend)
    return _ops.KernelArguments(bandwidth, kernel.preconditioner, kernel._profile, *kernel._shape())
