"""Minimises wᵀUw over the simplex, given products with U and a few of its columns.

U's spectrum falls so steeply that plain projected gradients would need thousands of products. So each
accelerated step minimises a model of U exactly: its Nyström approximation FFᵀ, plus a ridge that covers the rest.
In the variables v = w √diag(U), U has a unit diagonal, and the constraint reads cᵀv = 1.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from stein_ext._util.gram import orthonormaliser
from stein_ext._util.progress import Progress

_LEAST_RIDGE = 1e-9  # below this, a step loses more to rounding than it gains
_NEWTON_STEPS = 50
_STALL_STEPS, _STALL_SHARE = 30, 1 / 20


class _Model:
    """Solves min gᵀp + ½|Fᵀp|² + ½ ridge |p|² over the feasible y + p, by Newton's method on its small dual."""

    def __init__(self, columns: Tensor, landmarks: Tensor, c: Tensor) -> None:
        self.basis = torch.cat([columns @ orthonormaliser(columns[landmarks], 1e-12)[1], c[:, None]], 1)
        self.factor = self.basis[:, :-1]
        self.curvature = torch.ones_like(self.basis[0])
        self.curvature[-1] = 0  # the constraint's multiplier

    def step(self, y: Tensor, gradient: Tensor, ridge: float) -> Tensor:
        basis, c = self.basis, self.basis[:, -1]
        target, dual = y @ basis, torch.zeros_like(self.curvature)
        target[-1] = 1
        support = y > 0
        free = y - (gradient - c * (gradient[support] @ c[support]) / c[support].square().sum()) / ridge
        for _ in range(_NEWTON_STEPS):
            support = free > 0
            rows, offset = basis[support], target + self.curvature * dual
            hessian = rows.T @ rows / ridge + torch.diag(self.curvature)
            hessian[-1, -1] += 1e-12 * c.max() ** 2 / ridge  # for an empty support
            direction = torch.linalg.solve(hessian, free[support] @ rows - offset)
            change = basis @ direction / ridge
            if torch.equal(free > change, support):
                free = free - change
                break
            size = _line_search(free, change, ridge, offset @ direction, direction.square() @ self.curvature)
            free, dual = free - size * change, dual + size * direction
        v = free.clamp(min=0)
        return v / (c @ v)


def _line_search(free: Tensor, change: Tensor, ridge: float, slope: Tensor, curvature: Tensor) -> float:
    """Where the dual stops falling, at most a whole step away. Its derivative is increasing and piecewise linear."""
    low, high, size = 0.0, 1.0, 1.0
    for _ in range(60):
        derivative = slope + size * curvature - ridge * (free - size * change).clamp_(min=0) @ change
        low, high = (size, high) if derivative <= 0 else (low, size)
        if high - low <= 0.01 * high:
            break
        size = (low + high) / 2
    return low


def minimise(
    times_u: Callable[[Tensor], Tensor],
    diagonal: Tensor,
    columns: Tensor,
    landmarks: Tensor,
    tolerance: float,
    max_steps: int,
    progress: Progress,
) -> tuple[Tensor, float]:
    """The weights, and their excess over the minimum, relative to the scale of `stein_weights`."""
    unit = diagonal.min()
    c = (unit / diagonal).sqrt()
    model = _Model(columns.mul_(c[:, None] / unit).mul_(c[landmarks]), landmarks, c)

    def times(v: Tensor) -> Tensor:
        return c * times_u(c * v) / unit

    y = v = 1 / (len(c) * c)
    at_y = at_v = times(v)
    value = float(v @ at_v)
    # A burn-in inflates the objective of equal weights, but not that of the best weights for the diagonal alone.
    noise = min(value, 1 / float(c @ c))
    if (at_inverse := times(inverse := c / (c @ c))) @ inverse < value:
        y, v, at_y, at_v, value = inverse, inverse, at_inverse, at_inverse, float(at_inverse @ inverse)
    floor, momentum = 0.0, 0  # the best lower bound so far, and the steps since a restart
    ridge = max(1e-2, float((1 - model.factor.square().sum(1)).sum()) / len(landmarks))
    values: list[float] = []

    def excess() -> float:
        """The gap can lag far behind the objective, so the recent gain serves as a second estimate."""
        recent = (values[-_STALL_STEPS] - value) / _STALL_SHARE if len(values) >= _STALL_STEPS else value
        return min(value - floor, recent) / max(value, noise) if value > 0 else 0.0

    for _ in range(max_steps):
        if excess() <= tolerance:
            break
        values.append(value)
        new = model.step(y, at_y, ridge)
        at_new, move = times(new), new - y
        new_value = float(new @ at_new)
        # By Cauchy-Schwarz, the minimum is at least min(Uw)² / wᵀUw, for any w.
        floor = max(floor, max(0.0, float((at_new / c).min())) ** 2 / max(new_value, 1e-300))
        missed = float((move @ (at_new - at_y) - (move @ model.factor).square().sum()) / (move @ move + 1e-300))
        ridge = max(_LEAST_RIDGE, ridge / 3 if missed < ridge / 10 else ridge * 0.9, 1.2 * missed)
        if new_value <= value:
            momentum += 1
            share = (momentum - 1) / (momentum + 2)
            y, at_y = new + share * (new - v), at_new + share * (at_new - at_v)
            v, at_v, value = new, at_new, new_value
        else:
            ridge *= 1 if momentum > 1 else 4
            y, at_y, momentum = v, at_v, 0
        progress.advance(1)
    return c * v, excess()
