"""What all kernels share, and their sums and multiples."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from stein_ext import _ops
from stein_ext._util.checks import is_concrete
from stein_ext._util.inputs import as_batch, as_positive, as_real_tensor
from stein_ext._util.run import BackendName, Run
from stein_ext._util.spacing import MEDIAN_POINTS, evenly_spaced, reference_rows
from stein_ext._util.warn import warn
from stein_ext.intake import points_of
from stein_ext.kernels.bandwidth import Bandwidth, as_bandwidth, bandwidths_for
from stein_ext.types import Sample

_Self = TypeVar("_Self", bound="Kernel")
_FORMULAS = ("__call__", "forward", "evaluate", "eval", "k", "kernel", "phi", "profile", "_profile")


class Reference(NamedTuple):
    """The sample from which a kernel's open parts are taken."""

    x: Tensor  # (..., n, d), detached. Once whitened, it is float64
    dtype: torch.dtype  # of the user's points
    run: Run
    whole_mean: Tensor | None = None  # (1, d), where `x` is only some of the rows
    wide: bool = False  # whether to work in float64 whatever `dtype` is

    def precision(self) -> torch.dtype:
        return torch.float64 if self.wide else self.dtype

    def mean(self) -> Tensor:
        """(..., 1, d), in float64."""
        if self.whole_mean is not None:
            return self.whole_mean
        x = as_batch(self.x).double()
        sums = _ops.product(x.new_ones(1, 1, 1).expand(len(x), 1, x.shape[1]), x, self.run.backend)
        return sums.view(*self.x.shape[:-2], 1, -1) / x.shape[1]


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Kernel:
    """What the kernels share: the bandwidth h and the preconditioner P, which give r = (x - y)ᵀ P⁻¹ (x - y) / h².

    `bandwidth` is a positive number, a tensor with one per problem of a batch, or `"median"`.
    `preconditioner` is a positive definite `(d, d)` matrix, its `(d,)` diagonal, or `None`.
    Kernels add, and take positive multiples.

    >>> RBF(1.0) + 2 * Matern52()
    RBF(bandwidth=1) + 2 * Matern52(bandwidth='median')
    """

    bandwidth: Bandwidth
    preconditioner: Tensor | None
    __array_ufunc__ = None  # or a NumPy number would take the kernel for an array
    _own_methods: ClassVar[tuple[str, ...]] = ()  # of a user's subclass, which the kernels would never call

    def __init_subclass__(cls) -> None:
        if cls.__module__.partition(".")[0] == "stein_ext":
            return
        methods = {name: value for name, value in vars(cls).items() if inspect.isfunction(value)}
        cls._own_methods += tuple(
            name
            for name, method in methods.items()
            if name in _FORMULAS or (name[0] != "_" and not hasattr(Kernel, name) and method.__code__.co_argcount > 1)
        )
        if all(base is Kernel or base.__module__.partition(".")[0] != "stein_ext" for base in cls.__mro__):
            cls._own_methods += ("__call__",)  # it can have no formula but its own

    def __init__(self, bandwidth: Bandwidth = "median", *, preconditioner: Any = None) -> None:
        if preconditioner is not None:
            preconditioner = as_real_tensor(preconditioner, "preconditioner")
            if not torch.compiler.is_compiling():
                _ops.factorise(preconditioner.detach(), torch.device("cpu"), "torch")
        self._set(bandwidth=as_bandwidth(bandwidth), preconditioner=preconditioner)

    def with_bandwidth(self, bandwidth: Bandwidth) -> "Kernel":
        """The same kernel at another bandwidth. Each term of a sum gets it."""
        return self._mapped(lambda leaf: leaf._with(bandwidth=as_bandwidth(bandwidth)))

    def resolved(self, x: Sample, *, backend: BackendName = "auto") -> "Kernel":
        """The same kernel, with whatever it takes from a sample, such as `"median"`, replaced by its value on `x`."""
        if not self._is_open():
            return self
        x = points_of(x)
        return self._resolved(Reference(x, x.dtype, Run.of(backend)))

    def __add__(self, other: Any) -> "Kernel":
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __radd__(self, other: Any) -> "Kernel":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # for `sum`

    def __mul__(self, factor: Any) -> "Kernel":
        if isinstance(factor, Kernel):
            raise TypeError("kernels cannot be multiplied by each other: write the product as one profile for Radial")
        return Multiple(factor, self)

    def __rmul__(self, factor: Any) -> "Kernel":
        return Multiple(factor, self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._shown())})"

    def _set(self, **values: Any) -> None:
        # The class is frozen, and torch 2.6 cannot compile a write through vars().
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _with(self: _Self, **changes: Any) -> _Self:
        kernel = copy.copy(self)
        kernel._set(**changes)
        return kernel

    def _inner(self) -> tuple["Kernel", ...]:
        return ()

    def _tree(self) -> list["Kernel"]:
        """This kernel, and all those within it."""
        return [self, *(kernel for inner in self._inner() for kernel in inner._tree())]

    def _mapped(self, change: Callable[["Kernel"], "Kernel"]) -> "Kernel":
        """With `change` applied to each kernel that has a bandwidth of its own."""
        return change(self)

    def _is_open(self) -> bool:
        return isinstance(self.bandwidth, str) or any(inner._is_open() for inner in self._inner())

    def _is_stationary(self) -> bool:
        """Whether it depends on x - y alone."""
        return all(inner._is_stationary() for inner in self._inner())

    def _arguments(self, reference: Reference) -> _ops.KernelArguments:
        """Of a kernel that is made from no other."""
        raise TypeError(
            f"{type(self).__name__} is not a kernel that stein_ext knows: Radial takes a formula of your own"
        )

    def _bandwidths(self, reference: Reference) -> Tensor | float:
        x = reference.x.to(reference.dtype) if isinstance(self.bandwidth, str) else reference.x
        return bandwidths_for(self.bandwidth, self.preconditioner, x, reference.run)

    def _resolved(self, reference: Reference) -> "Kernel":
        if not isinstance(self.bandwidth, str):
            return self
        median = torch.as_tensor(self._bandwidths(reference)).view(reference.x.shape[:-2])
        return self.with_bandwidth(median if median.ndim else median.item())

    def _shown(self) -> list[str]:
        shown = [f"bandwidth={describe_number(self.bandwidth)}"]
        if self.preconditioner is not None:
            shown.append(f"preconditioner={describe_array(self.preconditioner)}")
        return shown


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Wrapper(Kernel):
    """A kernel made from one other, whose bandwidth and preconditioner it shows."""

    kernel: Kernel

    def _wrap(self, kernel: Kernel) -> None:
        self._set(kernel=kernel, bandwidth=kernel.bandwidth, preconditioner=kernel.preconditioner)

    def _around(self, kernel: Kernel) -> "Wrapper":
        wrapper = copy.copy(self)
        wrapper._wrap(kernel)
        return wrapper

    def _inner(self) -> tuple[Kernel, ...]:
        return (self.kernel,)

    def _mapped(self, change: Callable[[Kernel], Kernel]) -> Kernel:
        return self._around(self.kernel._mapped(change))

    def _resolved(self, reference: Reference) -> Kernel:
        return self._around(self.kernel._resolved(reference))


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Multiple(Wrapper):
    """`factor * kernel`, for a positive number, or a tensor of one that then gets a gradient."""

    factor: float | Tensor

    def __init__(self, factor: Any, kernel: Kernel) -> None:
        name = "a kernel's multiple"
        if isinstance(factor, Tensor) and factor.numel() == 1:
            if is_concrete(factor):
                as_positive(factor.item(), name)
            self._set(factor=as_real_tensor(factor, name))
        else:
            self._set(factor=as_positive(factor, name))
        self._wrap(checked_kernel(kernel))

    def __repr__(self) -> str:
        inner = f"({self.kernel})" if isinstance(self.kernel, Sum) else repr(self.kernel)
        return f"{describe_number(self.factor)} * {inner}"


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Sum(Kernel):
    """`k1 + k2`. Its `bandwidth` is the tuple of its `kernels`' own."""

    kernels: tuple[Kernel, ...]

    def __init__(self, *kernels: Kernel) -> None:
        terms = tuple(
            term for each in kernels for term in (each.kernels if isinstance(each, Sum) else [checked_kernel(each)])
        )
        self._set(kernels=terms, bandwidth=tuple(term.bandwidth for term in terms), preconditioner=None)

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.kernels))

    def _inner(self) -> tuple[Kernel, ...]:
        return self.kernels

    def _mapped(self, change: Callable[[Kernel], Kernel]) -> Kernel:
        return Sum(*(term._mapped(change) for term in self.kernels))

    def _resolved(self, reference: Reference) -> Kernel:
        return Sum(*(term._resolved(reference) for term in self.kernels))


def checked_kernel(kernel: Any) -> Kernel:
    if not isinstance(kernel, Kernel) or type(kernel) is Kernel:
        raise TypeError(
            f"kernel must be an instance of one of stein_ext's kernels, such as IMQ(), not {kernel!r}. "
            "Radial takes a formula of your own"
        )
    if kernel._own_methods:
        title, remedy = type(kernel).__name__, "Radial takes a formula of your own"
        if any(name in _FORMULAS for name in kernel._own_methods):
            raise TypeError(f"{title} is a subclass with its own formula, which the kernels cannot call. {remedy}")
        warn(f"{title}.{kernel._own_methods[0]} is never called: only the base class's formula is used. {remedy}.")
    return kernel


def widened(kernel: Kernel, factor: float | Tensor, x: Tensor) -> Kernel:
    """A kernel that is resolved on the (n, d) points `x`, with each bandwidth times `factor`."""

    def wider(leaf: Kernel) -> Kernel:
        bandwidth = bandwidths_for(leaf.bandwidth, None, x, Run())
        return leaf.with_bandwidth(factor * (bandwidth.item() if isinstance(bandwidth, Tensor) else bandwidth))

    return kernel._mapped(wider)


def rows_to_resolve(kernel: Kernel, n: int, d: int) -> Any:
    """The few rows on which, with the mean, it resolves as on the whole sample."""
    return reference_rows(n, d) if takes_from_sample(kernel, "covariance") else evenly_spaced(n, MEDIAN_POINTS)


def takes_from_sample(kernel: Kernel, name: str) -> bool:
    return any(isinstance(vars(each).get(name), str) for each in kernel._tree())


def follows_the_median(kernel: Kernel) -> bool:
    """Whether every bandwidth in it is "median"."""
    return all(isinstance(each.bandwidth, str) for each in kernel._tree() if not each._inner())


def describe_number(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def describe_array(value: Tensor | str) -> str:
    return repr(value) if isinstance(value, str) else f"<shape {tuple(value.shape)}>"


def describe_function(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)
