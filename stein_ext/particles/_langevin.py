"""Langevin moves, which restore the spread that SVGD loses where its particles are few for their dimension."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from stein_ext._util import frames
from stein_ext._util.spacing import lower_median
from stein_ext.particles._flow import Centre, Scorer, State, homeward, moved

Noise = Callable[[Tensor], Tensor]  # standard normal, like its argument
_STEP, _FRICTION = 0.6, 0.12  # in radians of the stiffest direction's swing; and for each step
_MOST_KICK = 4.0  # in the velocity's standard deviations
_FAR, _SHRINKAGE = 4.0, 0.2  # the first in the model's standard deviations
_REFITS, _PROBES, _PROBE_SIZE, _ROWS_PER_COLUMN = 3, 8, 0.2, 4
_LEAST_TURNED_CORRELATION, _MOST_KEPT_VALUES, _MOST_KEPT_STEPS, _MOST_STRAIN = 0.3, 2**23, 64, 1.3


def langevin(state: State, score: Scorer, steps: int, noise: Noise) -> Iterator[State]:
    """By the BAOAB rule of Leimkuhler and Matthews, which leaves a normal model's spread exact at any stable step.

    The first half of the steps learn the model's shape, and finish the centre's journey.
    """
    half, keep, kept, centre = steps // 2, math.exp(-_FRICTION), list[Tensor](), Centre(state[0])
    frame, velocity = frames.of_the_model(*state, False), noise(state[0])
    every = max(1, (steps - half) // max(2, min(_MOST_KEPT_STEPS, _MOST_KEPT_VALUES // state[0].numel())))
    for step in range(steps):
        if step < half and step % -(-half // _REFITS) == 0:
            frame = _refitted(state, frame, score, noise)
            size = _STEP / math.sqrt(_stiffness(state, frame, score, noise))
        pull = state[1].mean(0) * (4 * step < steps)
        forces = frame.scores(state[1] - pull)
        velocity += (size * forces).clamp(-_MOST_KICK, _MOST_KICK)
        shaken = keep * velocity + math.sqrt(1 - keep**2) * noise(velocity)
        move = frame.moves((velocity + shaken) * (size / 2)) + centre.move(pull, frame, frames.spread_of(state[0]))
        if 4 * step < steps:  # kicks would take too long over what the flow has left far out
            is_far = forces.square().mean(1, keepdim=True) > _FAR**2
            move += homeward(*state) - _SHRINKAGE * is_far * (state[0] - lower_median(state[0], 0))
        state, velocity = moved(state, move, score), shaken
        if step >= half and (steps - 1 - step) % every == 0:
            kept.append(state[0])
        yield state if step < steps - 1 else _evened(state, torch.cat(kept), frame, score)


def _refitted(state: State, frame: frames.Frame, score: Scorer, noise: Noise) -> frames.Frame:
    """From the change of the scores over small random steps. It is turned only if the columns are clearly coupled."""
    n, d = state[0].shape
    count = -(-_ROWS_PER_COLUMN * d // n) if d <= frames.MOST_TURNED_COLUMNS else 1
    probes = [moved(state, frame.moves(_PROBE_SIZE * noise(state[0])), score) for _ in range(count)]
    steps, changes = (torch.cat([probe[k] - state[k] for probe in probes]) for k in (0, 1))
    plain = frames.of_the_model(steps, changes, False)
    if not frames.can_turn(steps):
        return plain
    slopes = torch.linalg.lstsq(steps / plain.scale, changes * plain.scale).solution
    sizes = slopes.diagonal().abs().sqrt().clamp(min=1e-150)
    across = ((slopes + slopes.T) / 2 / sizes / sizes[:, None]).fill_diagonal_(0)
    residual = (changes * plain.scale - steps / plain.scale @ slopes).norm() / (changes * plain.scale).norm()
    is_turned = torch.linalg.matrix_norm(across, 2) > _LEAST_TURNED_CORRELATION + 3 * residual * math.sqrt(
        d / len(steps)
    )
    return frames.of_the_model(steps, changes, True) if is_turned else plain


def _stiffness(state: State, frame: frames.Frame, score: Scorer, noise: Noise) -> float:
    """The largest curvature at most of the particles, by the power method."""
    (x, scores), direction = state, noise(state[0])
    for _ in range(_PROBES):
        unit = direction / direction.norm(dim=1, keepdim=True).clamp(min=1e-150)
        direction = frame.scores(scores - score(x + frame.moves(_PROBE_SIZE * unit))).nan_to_num_(0, 0, 0) / _PROBE_SIZE
    return max(1.0, direction.norm(dim=1).quantile(0.75).item())


def _evened(state: State, kept: Tensor, frame: frames.Frame, score: Scorer) -> State:
    """Each column takes the quantiles of many steps, which have far less noise than one. Not if it leaves a ridge."""
    x, count = state[0], len(kept) // len(state[0])
    quantiles = kept.sort(0).values.unflatten(0, (-1, count)).mean(1)
    quantiles = kept.mean(0) + (quantiles - kept.mean(0)) * (frames.spread_of(kept) / frames.spread_of(quantiles))
    evened = moved(state, quantiles.gather(0, x.argsort(0).argsort(0)) - x, score)
    before, after = (frame.scores(each[1]).square().mean() for each in (state, evened))
    return evened if frame.root is None or after < _MOST_STRAIN * before else state
