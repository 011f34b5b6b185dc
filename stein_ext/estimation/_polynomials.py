"""The control variates of polynomials: ΔP + s·∇P has mean zero under the model, for each monomial P."""

import math
from itertools import combinations_with_replacement

import torch
from torch import Tensor


def count(d: int, order: int) -> int:
    """With the constant."""
    return math.comb(d + order, order)


class Polynomials:
    """The columns are a constant, and then those of each degree in turn."""

    def __init__(self, d: int, order: int, device: torch.device) -> None:
        self._steps = []
        places: dict[tuple[int, ...], int] = {(): 0}
        for degree in range(1, order + 1):
            monomials = list(combinations_with_replacement(range(d), degree))
            # Each is an earlier monomial Q times xₗ, and ∂ₗQ is a power times a lower one.
            rows = [(places[m[:-1]], m[-1], m.count(m[-1]) - 1, places[m[:-2]]) for m in monomials]
            self._steps.append(torch.tensor(rows, device=device).unbind(1))
            places |= {m: len(places) + k for k, m in enumerate(monomials)}

    def __call__(self, x: Tensor, scores: Tensor) -> Tensor:
        """By the product rule, L(Q xₗ) = xₗ LQ + Q sₗ + 2 ∂ₗQ."""
        x, scores = x.T.contiguous(), scores.T.contiguous()
        values, operated = torch.ones_like(x[:1]), torch.zeros_like(x[:1])
        for step, (earlier, coordinate, power, lower) in enumerate(self._steps, 1):
            q, factor = values[earlier], x[coordinate]
            new = (
                (factor * operated[earlier])
                .addcmul_(q, scores[coordinate])
                .addcmul_(power[:, None], values[lower], value=2)
            )
            operated = torch.cat([operated, new])
            values = torch.cat([values, q * factor]) if step < len(self._steps) else values
        operated[0] = 1
        return operated.T


class Squares:
    """The control variates of the squares alone: along the rows of `axes`, or along the columns if it is a diagonal.

    For a row a, it is (a·x)(aᵀΣs) + aᵀΣa, which is exact for a normal model. Each half of the sample takes Σ from the
    other, since its own would give the variate a mean of d / n.
    """

    def __init__(self, x: Tensor, scores: Tensor, axes: Tensor) -> None:
        self._x, self._scores, self._axes, self._pulls = x, scores, axes, []
        self.count = x.shape[1] if axes.ndim == 1 else len(axes)
        for points, forces in zip(x.tensor_split(2), scores.tensor_split(2), strict=True) if axes.ndim == 2 else ():
            gram = (forces := forces - forces.mean(0)).T @ forces
            gram.diagonal().mul_(1 + 1e-10).clamp_(min=1e-300)
            is_determined = len(points) > x.shape[1] + 1
            self._pulls.append(-torch.linalg.solve(gram, forces.T @ points @ axes.T).T if is_determined else axes)

    def __call__(self, rows: Tensor) -> Tensor:
        x, scores = self._x[rows], self._scores[rows]
        if not self._pulls:
            return x * scores + 1
        along = x @ self._axes.T
        first, second = (along * (scores @ each.T) + (self._axes * each).sum(1) for each in self._pulls)
        return second.where(2 * rows[:, None] < len(self._x), first)
