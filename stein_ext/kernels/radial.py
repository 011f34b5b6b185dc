"""The kernels that are functions of r = (x - y)ᵀ P⁻¹ (x - y) / h²."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from stein_ext import _ops
from stein_ext._util.checks import check_imq
from stein_ext._util.inputs import as_number
from stein_ext.kernels.bandwidth import Bandwidth
from stein_ext.kernels.base import Kernel, Reference, checked_kernel, describe_function


class BuiltIn(Kernel):
    """A profile that the native tiles know."""

    _profile: ClassVar[str]

    def _shape(self) -> tuple[float, float]:
        """c and beta."""
        return 1.0, -0.5

    def _arguments(self, reference: Reference) -> _ops.KernelArguments:
        return _ops.KernelArguments(self._bandwidths(reference), self.preconditioner, self._profile, *self._shape())


class RBF(BuiltIn):
    """k = exp(-r / 2).

    The Gaussian kernel, which is the fastest. `bandwidth` and `preconditioner` are as in `Kernel`.

    >>> ksd([[0.0]], [[0.0]], RBF(0.5))
    tensor(2., dtype=torch.float64)
    """

    _profile = "rbf"


class Matern52(BuiltIn):
    """k = (1 + √(5r) + 5r / 3) exp(-√(5r)).

    `bandwidth` and `preconditioner` are as in `Kernel`.

    >>> ksd_squared([[0.0]], [[0.0]], Matern52(1.0), statistic="v")
    tensor(1.6667, dtype=torch.float64)
    """

    _profile = "matern52"


@dataclass(frozen=True, eq=False, init=False, repr=False)
class IMQ(BuiltIn):
    """k = (c² + r)^beta, with beta < 0. Its KSD detects non-convergence for beta in (-1, 0).

    The inverse multiquadric, and the default. `c` is positive, and `beta` sets how slowly it falls. `bandwidth` and
    `preconditioner` are as in `Kernel`.

    >>> ksd([[0.0]], [[0.0]], IMQ(0.5))
    tensor(2., dtype=torch.float64)
    """

    c: float
    beta: float
    _profile = "imq"

    def __init__(
        self, bandwidth: Bandwidth = "median", *, c: float = 1.0, beta: float = -0.5, preconditioner: Any = None
    ) -> None:
        super().__init__(bandwidth, preconditioner=preconditioner)
        if any(getattr(each, "requires_grad", False) for each in (c, beta)):
            raise TypeError(
                "IMQ's c and beta get no gradient: to learn them, pass Radial(lambda r: (c**2 + r) ** beta)"
            )
        self._set(c=as_number(c, "c"), beta=as_number(beta, "beta"))
        check_imq(self.c, self.beta)

    def _shape(self) -> tuple[float, float]:
        return self.c, self.beta

    def _shown(self) -> list[str]:
        bandwidth, *rest = super()._shown()
        return [bandwidth, f"c={self.c:g}", f"beta={self.beta:g}", *rest]


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Radial(Kernel):
    """k = profile(r), for an elementwise torch function that is smooth at 0 and makes k positive definite.

    Autograd gives its derivatives, and any tensors that it uses get gradients. It runs on torch operations.

    `profile` takes r, the *squared* distance. `bandwidth` and `preconditioner` are as in `Kernel`.

    >>> ksd([[0.0]], [[0.0]], Radial(lambda r: torch.exp(-r / 2), 0.5))
    tensor(2., dtype=torch.float64)
    """

    profile: Callable[[Tensor], Tensor]

    def __init__(
        self, profile: Callable[[Tensor], Tensor], bandwidth: Bandwidth = "median", *, preconditioner: Any = None
    ) -> None:
        if not callable(profile):
            raise TypeError(f"profile must be a function of the squared distance r, not {profile!r}")
        super().__init__(bandwidth, preconditioner=preconditioner)
        self._set(profile=profile)

    def _arguments(self, reference: Reference) -> _ops.KernelArguments:
        if reference.run.backend == "native":
            raise RuntimeError("backend='native' is not available: Radial runs on torch operations, so pass 'auto'")
        profile = _ops.UserProfile(self.profile, reference.x.device)
        return _ops.KernelArguments(self._bandwidths(reference), self.preconditioner, profile)

    def _shown(self) -> list[str]:
        return [describe_function(self.profile), *super()._shown()]


_DEFAULT = IMQ()


def as_kernel(kernel: Any) -> Kernel:
    return _DEFAULT if kernel is None else checked_kernel(kernel)
