"""Units for the moves of a cloud of points, taken from the points and their scores. All of it is in float64."""

from typing import NamedTuple

import torch
from torch import Tensor

MOST_TURNED_COLUMNS = 600
_RIDGE = 1e-12


class Frame(NamedTuple):
    """x = scale ∘ (root z), where the root is None if the axes are those of x."""

    scale: Tensor
    root: Tensor | None = None

    def moves(self, z: Tensor) -> Tensor:
        return (z if self.root is None else z @ self.root.T) * self.scale

    def points(self, x: Tensor) -> Tensor:
        return x / self.scale if self.root is None else torch.linalg.solve(self.root, (x / self.scale).T).T

    def scores(self, scores: Tensor) -> Tensor:
        return scores * self.scale if self.root is None else (scores * self.scale) @ self.root


def spread_of(values: Tensor) -> Tensor:
    return values.std(0, correction=0).clamp(min=1e-150)


def can_turn(x: Tensor) -> bool:
    return 1 < x.shape[1] <= min(MOST_TURNED_COLUMNS, len(x) / 2)


def of_the_cloud(x: Tensor, turns: bool) -> Frame:
    """In which the particles are round."""
    scale = spread_of(x)
    return Frame(scale, _power(_covariance(x / scale), 0.5) if turns else None)


def of_the_model(x: Tensor, scores: Tensor, turns: bool) -> Frame:
    """In which a normal model is round, wherever the particles are: its covariance is the geometric mean of theirs and
    of the inverse of their scores'."""
    spread = spread_of(x)
    scale = (spread / spread_of(scores)).sqrt().minimum(1e8 * spread)
    if not turns:
        return Frame(scale)
    half = _power(_covariance(x / scale), 0.5)
    return Frame(scale, half @ _power(half @ _covariance(scores * scale) @ half, -0.25))


def _covariance(values: Tensor) -> Tensor:
    centred = values - values.mean(0)
    return centred.T @ centred / len(values)


def _power(matrix: Tensor, power: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return (vectors * values.clamp(min=max(_RIDGE * values[-1].item(), 1e-200)) ** power) @ vectors.T
