"""A user's radial profile: its derivatives by autograd, and what a few probes show of it."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from stein_ext._backends.jets import Scaled, by_chain_rule
from stein_ext._backends.profiles import Derivatives, Factors, Profile
from stein_ext._util.autograd import leaves_of

_PROBES = [0.0, 1e-100, 1e-50, *(10 ** (power / 2) for power in range(-24, 17))]
_SMOOTHNESS = (
    "the profile must be smooth at r = 0, where r is the squared distance, but {}. "
    "A square root of r is the usual cause; Matern52 is built in"
)


def _derivative(values: Tensor, r: Tensor, keep_graph: bool) -> Tensor:
    if not values.requires_grad:
        return torch.zeros_like(r)
    return torch.autograd.grad(values.sum(), r, create_graph=keep_graph, materialize_grads=True)[0]


def _products_are_exact(device: torch.device) -> bool:
    """False where torch may cut the operands of a float32 product to TF32 or bfloat16."""
    matrix = torch.full((64, 64), 1 + 2**-16, dtype=torch.float32, device=device)
    with torch.autocast(device.type, enabled=False):
        return bool((matrix @ matrix)[0, 0] > 64)


class UserProfile(Profile):
    def __init__(self, function: Callable[[Tensor], Tensor], device: torch.device) -> None:
        self._function = function
        with torch.inference_mode(False), torch.enable_grad():
            r = torch.tensor(_PROBES, dtype=torch.float64, device=device)
            try:
                r.clone().requires_grad_()
            except RuntimeError as error:
                raise NotImplementedError(
                    "Radial does not run under torch.func or vmap: use backward(), and give ksd a batch"
                ) from error
            try:
                values = self._checked(r)
            except RuntimeError:  # as from a product with float32 weights, which takes no float64
                self._function = lambda r: function(r.float()).to(r.dtype)
                values = self._checked(r)
            self.parameters = leaves_of(values)
        with torch.no_grad():
            self._values = torch.stack(self.by_autograd(r))
            # Such as 1 / exp(r) overflows on its way to nothing, so it is held where it has become negligible.
            last = int(self._values.isfinite().all(0).cumprod(0).sum()) - 1
            if 0 < last < len(r) - 1 and self._values[0, last].abs() < 1e-16 * self._values[0, 0]:
                unheld = self._function
                self._function = lambda r: unheld(r.clamp(max=_PROBES[last]))
                self._values = torch.stack(self.by_autograd(r))
        value, first, second = self._values.cpu().numpy()
        self._check(value, first, second)
        self.sensitivity = float(max(np.abs(first).max() / value[0], np.abs(second).max() / np.abs(first).max()))
        self._knows_chain_rule = True
        try:
            self._knows_chain_rule = self._agrees(r, 1e-12)
        except Exception:  # the profile has run on a tensor, so it only asks more of a jet than one can do
            self._knows_chain_rule = False
        self.holds_in_float32 = 1e-6 < value[0] < 1e6 and _products_are_exact(device) and self._agrees(r.float(), 1e-6)

    def derivatives(self, r: Tensor) -> Derivatives:
        value, first, second = self._scaled(r)
        return Derivatives(value.whole(), first.times(Scaled(-2.0)).whole(), second.times(Scaled(-4.0)).whole())

    def factored(self, r: Tensor) -> tuple[Derivatives, Factors]:
        value, first, second = self._scaled(r)
        tensors = (Scaled(1.0, each.tensor).whole() for each in (first, second))
        return Derivatives(value.whole(), *tensors), (-2 * first.number, -4 * second.number)

    def by_autograd(self, r: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """φ, φ′ and φ″. They are differentiable where gradients are on."""
        differentiable = torch.is_grad_enabled() and (r.requires_grad or bool(self.parameters))
        with torch.inference_mode(False), torch.enable_grad():
            if not (differentiable and r.requires_grad):
                r = (r.clone() if r.is_inference() else r.detach()).requires_grad_()
            value = self._function(r)
            first = _derivative(value, r, True)
            second = _derivative(first, r, differentiable)
        return (value, first, second) if differentiable else (value.detach(), first.detach(), second)

    def _scaled(self, r: Tensor) -> Sequence[Scaled]:
        """φ, φ′ and φ″ in the fewest passes, where no gradient is wanted."""
        if self._knows_chain_rule and not torch.is_grad_enabled():
            return by_chain_rule(self._function, r)
        return [Scaled(1.0, values) for values in self.by_autograd(r)]

    @torch.no_grad()
    def _agrees(self, r: Tensor, tolerance: float) -> bool:
        values = torch.stack([each.whole() for each in self._scaled(r)])
        errors = (values - self._values).abs().amax(1) / self._values.abs().amax(1)
        return values.dtype == r.dtype and bool(errors.max() < tolerance)

    def _checked(self, r: Tensor) -> Tensor:
        values = self._function(r)
        if not isinstance(values, Tensor) or values.shape != r.shape:
            got = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise ValueError(
                f"the profile must be an elementwise torch function, but gave {got} for r of shape {tuple(r.shape)}"
            )
        if not torch.allclose(self._function(r[-20:-14].reshape(2, 3)).flatten(), values[-20:-14], 1e-4, 1e-7, True):
            raise ValueError("the profile must be elementwise, but its value at one r depends on the others")
        return values

    @staticmethod
    def _check(value: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
        for name, values in {"value": value, "first derivative": first, "second derivative": second}.items():
            if not np.isfinite(values[0]):
                raise ValueError(_SMOOTHNESS.format(f"autograd gives {values[0]} for its {name} there"))
            if not np.isfinite(values).all():
                raise ValueError(f"the profile's {name} is not finite at r = {_PROBES[np.isfinite(values).argmin()]:g}")
        if not first.any():
            raise ValueError("the profile must vary with r, by differentiable torch operations")
        if not np.allclose(first[1:3], first[0], 1e-6, 1e-30) or (first[0] == 0 and np.abs(first[:5]).max() > 1):
            raise ValueError(_SMOOTHNESS.format(f"its derivative jumps from {first[0]:g} there"))
        if not (first[0] < 0 and np.abs(value).max() <= value[0] * (1 + 1e-6)):
            raise ValueError(
                "the profile is not positive definite: it must be largest at r = 0, with a negative slope there"
            )
