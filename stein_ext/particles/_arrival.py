"""Whether SVGD's particles have arrived, judged by two of Stein's identities over the last steps.

At rest, each coordinate's scores average about 0, and -cov(x, s) is about 1. In many dimensions it is less, since
SVGD understates the variance there, so a small value counts only while the spread is still growing.
"""

from typing import Any

import torch
from torch import Tensor

_FEWEST_STEPS = 20  # that are watched, so that a minibatch's noise does not pass for a trend
_STEADY = 2  # deviations from step to step, by which a sign of travel must hold
_LEAST_STIFFNESS, _MOST_STIFFNESS = 1 / 25, 4  # -cov(x, s), which for a normal model is the ratio of the variances


class NotArrivedError(RuntimeError):
    """`svgd` used up its steps before it reached the model. `particles` are where it stopped, to go on from."""

    def __init__(self, message: str, particles: Any = None) -> None:
        super().__init__(message)
        self.particles = particles


class Arrival:
    def __init__(self, x0: Tensor, steps: int) -> None:
        self._first_watched = max(0, steps - max(_FEWEST_STEPS, steps // 10))
        self._first_spread = self._watched_spread = _spread(x0)
        self._reach = self._watched_reach = 0.0
        self._count, self._sums, self._squares, self._last = 0, *x0.new_zeros(3, 4, x0.shape[1], dtype=torch.float64)

    def watch(self, step: int, x: Tensor, scores: Tensor, rate: float) -> None:
        """`rate` is the size of the step that follows, beside the others."""
        self._reach += rate
        if step < self._first_watched:
            return
        if not self._count:
            self._watched_spread = _spread(x)
        x, scores = x.double(), scores.double()
        pull, width = scores.mean(0), _spread(scores)
        stiffness = ((x.mean(0) - x) * scores).mean(0)
        # Each is positive while the particles lie a spread below the model, a spread above, too wide or too narrow.
        signs = pull - width, -pull - width, stiffness - _MOST_STIFFNESS, _LEAST_STIFFNESS - stiffness.abs()
        self._last = torch.stack(signs)
        self._sums, self._squares = self._sums + self._last, self._squares + self._last.square()
        self._count, self._watched_reach = self._count + 1, self._watched_reach + rate

    def shortfall(self, x: Tensor) -> tuple[int, str] | None:
        """A column that has not arrived, and how that shows."""
        if not self._count or len(x) < 2:
            return None
        mean = self._sums / self._count
        deviation = (self._squares / self._count - mean.square()).clamp(min=0).sqrt()
        below, above, wide, narrow = (mean > _STEADY * deviation) & (self._last > 0)
        spread = _spread(x)
        pace = (spread - self._watched_spread) / self._watched_reach
        is_growing = (spread > 2 * self._first_spread) & (pace > (spread - self._first_spread) / self._reach / 2)
        for columns, sign in [
            (below | above, "the scores still pull the particles one way"),
            (wide, "the particles are still far wider than the model"),
            (narrow & is_growing, "the particles are still spreading out"),
        ]:
            if columns.any():
                return int(columns.nonzero()[0]), sign
        return None


def _spread(values: Tensor) -> Tensor:
    return values.double().std(0, correction=0)
