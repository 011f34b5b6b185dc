"""SVGD's default moves, which take their sizes from the particles, so that no unit or distance matters."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from stein_ext._util import frames
from stein_ext._util.checks import is_finite
from stein_ext._util.run import BackendName
from stein_ext._util.spacing import lower_median
from stein_ext.discrepancies import witness
from stein_ext.kernels import Kernel, Whitened

State = tuple[Tensor, Tensor]  # the particles and their scores, in float64
Scorer = Callable[[Tensor], Tensor]
_RATE, _MOMENTUM, _NEWTON_SHARE = 0.1, 0.5, 0.5
_LEAST_REACH, _GROWTH = 0.3, 1.5  # of the centre's move: in the particles' spread, and from one step to the next
_STRANDED, _MOST_TAIL_POWER = 8, 50  # the first in median deviations
_MOST_HALVINGS, _STEPS_A_FRAME = 40, 5


def moved(state: State, move: Tensor, score: Scorer) -> State:
    """A particle goes only so far as its score stays finite."""
    for _ in range(_MOST_HALVINGS):
        if is_finite(scores := score(x := state[0] + move)):
            return x, scores
        move = torch.where(scores.isfinite().all(1, keepdim=True), move, move / 2)
    raise ValueError(
        "score must be finite, but is not beside the particles. If the model has bounds, pass it as a Distribution"
    )


class Centre:
    """Takes Newton's steps, within a reach that grows while they agree."""

    def __init__(self, x: Tensor) -> None:
        self._heading = self._reach = torch.zeros_like(x[0])

    def move(self, pull: Tensor, model: frames.Frame, spread: Tensor) -> Tensor:
        step = _NEWTON_SHARE * model.moves(model.scores(pull[None]))[0]
        is_held_back = (step.abs() > self._reach) & (step * self._heading > 0)
        self._reach = torch.where(is_held_back, _GROWTH * self._reach, self._reach / 2).maximum(_LEAST_REACH * spread)
        self._heading = step.sign()
        return step.clamp(-self._reach, self._reach)


def homeward(x: Tensor, scores: Tensor) -> Tensor:
    """For the entries far out in a heavy tail, whose own scores would take ages to bring them back."""
    offsets = x - lower_median(x, 0)
    depths = -offsets * scores
    is_stranded = (
        (offsets.abs() > _STRANDED * lower_median(offsets.abs(), 0)) & (depths > 1) & (depths < _MOST_TAIL_POWER)
    )
    return offsets * is_stranded * -_RATE


def flow(
    state: State,
    score: Scorer,
    kernel: Kernel | None,
    steps: int,
    dtype: torch.dtype,
    backend: BackendName,
    is_alone: bool,
) -> Iterator[State]:
    """The centre follows the mean score, and the rest follows the witness. It `is_alone` if no other moves follow."""
    velocity, centre = torch.zeros_like(state[0]), Centre(state[0])
    for step in range(steps):
        (x, scores), rate = state, min(1, 3 * (steps - step) / steps)
        # Until each column has about its own scale, the stiffest would swamp the others on turned axes.
        turns, pull = is_alone and frames.can_turn(x) and 4 * step >= steps, scores.mean(0)
        if not turns or step % _STEPS_A_FRAME == 0:
            cloud, model = frames.of_the_cloud(x, turns), frames.of_the_model(x, scores, turns)
        centred, forces = x - x.mean(0), scores - pull
        if kernel is None:
            z, forces = cloud.points(centred), cloud.scores(forces).clamp_(-1e15, 1e15)
            field = witness(z.to(dtype), forces.to(dtype), backend=backend, progress=False).double()
        else:
            field = witness(x.to(dtype), forces.to(dtype), kernel, backend=backend, progress=False).detach().double()
            field = cloud.points(field) if isinstance(kernel, Whitened) else cloud.scores(field)
        field -= field.mean(0)
        velocity = _MOMENTUM * velocity + (1 - _MOMENTUM) * _RATE * rate * cloud.moves(field / frames.spread_of(field))
        # On a saddle between modes, a step of the centre would tip the particles into one of them.
        is_astride = ((centred * scores).mean(0) > 0) & (pull.abs() < frames.spread_of(scores))
        move = velocity + rate * centre.move(pull * ~is_astride, model, cloud.scale)
        keeps_tails = is_alone and 2 * step >= steps
        state = moved(state, move if keeps_tails else move + homeward(x, scores), score)
        yield state
