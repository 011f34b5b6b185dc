"""A kernel times a weight at each of its two points."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from stein_ext._util.autograd import with_autograd
from stein_ext._util.checks import check_finite, is_concrete
from stein_ext.kernels.base import Kernel, Wrapper, describe_function
from stein_ext.kernels.radial import as_kernel


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Tilted(Wrapper):
    """w(x) k(x, y) w(y), for any `kernel` and a differentiable `weight` from `(n, d)` points to positive `(n,)`.

    A weight that falls in the tails tames outliers, and one that vanishes on a boundary suits a bounded model.

    >>> ksd([[0.0]], [[0.0]], Tilted(RBF(0.5), lambda x: 3 / (1 + x.square().sum(-1))))
    tensor(6., dtype=torch.float64)
    """

    weight: Callable[[Tensor], Tensor]

    def __init__(self, kernel: Kernel | None, weight: Callable[[Tensor], Tensor]) -> None:
        if not callable(weight):
            raise TypeError(
                f"weight must be a function from (n, d) points to (n,) values, not a {type(weight).__name__}"
            )
        self._wrap(as_kernel(kernel))
        self._set(weight=weight)

    def _is_stationary(self) -> bool:
        return False

    def _tilt(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """w and ∇ log w at `x`, which is (batch, n, d)."""

        def total(points: Tensor) -> tuple[Tensor, Tensor]:
            values = self.weight(points.clone())
            if not isinstance(values, Tensor) or values.shape not in (points.shape[:1], (len(points), 1)):
                got = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
                raise ValueError(f"weight must return a tensor of shape ({len(points)},), but returned {got}")
            if not values.requires_grad and is_concrete(values) and (values != values[0]).any():
                raise ValueError("weight must be computed from x by differentiable torch operations")
            return values.log().sum(), values

        # A network takes only its own dtype.
        layers = list(self.weight.parameters()) if isinstance(self.weight, torch.nn.Module) else []
        points = x.flatten(0, 1).to(layers[0].dtype if layers else x.dtype)
        gradient, values = with_autograd(torch.func.grad(total, has_aux=True), points)
        values, gradient = values.reshape(x.shape[:2]).double(), gradient.reshape(x.shape).to(x.dtype)
        if is_concrete(values):
            check_finite(values, "weight")
            if values.min() <= 0:
                item, row = (values <= 0).nonzero()[0].tolist()
                raise ValueError(f"weight must be positive, but is {values[item, row].item():g} in row {row}")
            check_finite(gradient, "the gradient of weight")
        return values, gradient

    def _shown(self) -> list[str]:
        return [repr(self.kernel), describe_function(self.weight)]
