"""The short way through a small problem: one native routine from the inputs to the result.

It serves problems without a preconditioner. It declines any input that is wrong or not finite, and on a CPU a large
sample that is too spread out for its products; the tiles then take over, with their checks.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stein_ext._backends.problem import Call
from stein_ext._backends.profiles import RBF, Profile
from stein_ext._backends.streams import Streams
from stein_ext._util.progress import Progress
from stein_ext._util.waits import is_finite

_FEWEST_POINTS = 16  # among fewer pairs, one cancelling value can be the whole sum


class Task(NamedTuple):
    """The arrays are contiguous, (batch, rows, d), and of one dtype."""

    goal: str  # "value", "gradient", "witness" or the squared "distances" over j < i: on a CPU, in the order of j
    x: Tensor
    score: Tensor
    profile: Profile = RBF
    gain: float = 1.0
    length: float = 1.0
    bandwidths: Tensor | None = None  # which multiply the length
    statistic: str = "v"
    upstream: Tensor | None = None  # (batch,)
    at: Tensor | None = None  # unless the witness is wanted at x
    weights: Tensor | None = None  # (batch, n), float64
    value: Tensor | None = None  # (batch,). On a CPU, the gradient's pass fills it


class Compact:
    def __init__(self, module: Any, kernels: Any, streams: Streams) -> None:
        self._module, self._kernels, self._streams = module, kernels, streams
        self._goals, self._statistics = module.Goal.__members__, module.Statistic.__members__
        self._profiles = module.Profile.__members__

    def serves(self, call: Call) -> bool:
        return not (call.is_preconditioned or call.profile.is_steep(call.x.dtype)) and self._is_faster(call)

    def _is_faster(self, call: Call) -> bool:
        """Than the tiles."""
        raise NotImplementedError

    def run(self, task: Task, progress: bool | None) -> Tensor | None:
        """None if it declines. A gradient is (batch, 2, n, d): in the points, and in the scores."""
        raise NotImplementedError

    def _job(self, task: Task, out: Tensor, length: float, upstream: float = 1.0) -> Any:
        goal, x, score, profile, gain, _, _, statistic, _, at, weights, value = task
        _, n, d = x.shape
        kinds, is_double = (self._goals[goal], self._statistics[statistic]), x.dtype == torch.float64
        kernel, arrays = (self._profiles[profile.name], profile.beta, gain, length), (x.data_ptr(), score.data_ptr())
        job = self._module.CompactJob(*kinds, n, d, is_double, *kernel, upstream, *arrays, out.data_ptr())
        if at is not None:
            job.at, job.m = at.data_ptr(), at.shape[1]
        if weights is not None:
            job.weights = weights.data_ptr()
        if value is not None:
            job.value = value.data_ptr()
        return job


def _output(task: Task) -> Tensor:
    if task.goal == "witness":
        return torch.empty_like(task.x if task.at is None else task.at)
    batch, n, d = task.x.shape
    if task.goal == "gradient":
        return task.x.new_empty((batch, 2, n, d))
    return task.x.new_empty((batch if task.goal == "value" else batch * n * (n - 1) // 2,))


def _bar(task: Task, progress: bool | None, total: int) -> Progress:
    return Progress(task.goal if task.goal == "witness" else f"KSD {task.goal}", progress, total)


class CpuCompact(Compact):
    """In products, one problem at a time."""

    _SMALL = 768  # points, up to which the tiles' set-up costs more than their speed saves
    _WIDE, _MOST_WIDE_POINTS = 128, 1536  # from so many columns, their float64 staging does too
    _FEWEST_GRADIENT_COLUMNS = 6  # below this, vectors along d are mostly padding
    _FEWEST_BATCH_COLUMNS = 128  # below this, the tiles take many problems faster than a loop does
    _MOST_STEP_WORK = 3e10  # a block's pairs times d, or one step would keep Ctrl-C waiting
    _MOST_VALUES_AT_ONCE = 8192  # of x, up to which Python's share of the steps would show
    _FEWEST_DISTANCE_ROWS, _FEWEST_DISTANCE_COLUMNS = 8, 24  # at which products beat direct differences

    def _is_faster(self, call: Call) -> bool:
        (batch, n, d), m = call.x.shape, call.others
        if call.operation == "small distances":
            return batch == 1 and n >= self._FEWEST_DISTANCE_ROWS and d >= self._FEWEST_DISTANCE_COLUMNS
        if not call.is_short_cut or n < _FEWEST_POINTS:
            return False
        if batch > 1 and (d < self._FEWEST_BATCH_COLUMNS or n > self._SMALL):
            return False
        if m is not None and (n := n + m) > (self._MOST_WIDE_POINTS if d >= self._WIDE else self._SMALL):
            return False
        if min(n, self._module.COMPACT_BLOCK) ** 2 * d > self._MOST_STEP_WORK:
            return False
        if call.operation == "small value":
            return n <= self._SMALL or (d >= self._WIDE and n <= self._MOST_WIDE_POINTS)
        return n <= self._SMALL or d >= self._FEWEST_GRADIENT_COLUMNS

    def run(self, task: Task, progress: bool | None) -> Tensor | None:
        if len(task.x) > 1:
            return self._run_each(task, progress)
        module, kernels = self._module, self._kernels
        length = task.length if task.bandwidths is None else task.length * task.bandwidths.item()
        upstream = 1.0 if task.upstream is None else task.upstream.item()
        if not (1e-15 < length < 1e15 and math.isfinite(upstream)):
            return None
        out, context = _output(task), self._streams.context()
        job = self._job(task, out, length, upstream)
        if not progress and task.at is None and task.x.numel() <= self._MOST_VALUES_AT_ONCE:
            return out if kernels.compact_at_once(job, context) else None
        scratch = out.new_empty(size := kernels.compact_bytes(job, context), dtype=torch.uint8)
        job.scratch = scratch.data_ptr()
        if size > 2**22:
            module.prefer_huge_pages(job.scratch, size)
            module.prefer_huge_pages(job.out, out.nbytes)
        step = kernels.compact(job, 0, context)
        if step > 0 or (progress and step == module.DONE):
            total, done = math.ceil((job.n + job.m) / module.COMPACT_BLOCK) ** 2, 0
            with _bar(task, progress, total) as bar:
                while step > 0:
                    bar.advance(step - done)
                    done, step = step, kernels.compact(job, step, context)
                bar.advance(total - done)
        return out if step == module.DONE else None

    def _run_each(self, task: Task, progress: bool | None) -> Tensor | None:
        out = _output(task)
        with _bar(task, progress, len(out)) as bar:
            for item in range(len(out)):
                one = Task._make(each[item : item + 1] if isinstance(each, Tensor) else each for each in task)
                if (result := self.run(one, False)) is None:
                    return None
                out[item] = result[0]
                bar.advance(1)
        return out


class GpuCompact(Compact):
    """An unweighted batch, by differences."""

    _TILE = 32  # rows, to which a sample is padded
    _MOST_PAIRS = 2**23  # whose sums and coefficients are held in memory
    _MOST_WORK = 2e9  # pairs times d, beyond which the tensor cores repay their set-up
    _MOST_DISTANCE_WORK = 3e10  # the same for distances, where it bounds the memory of the partial sums

    def _is_faster(self, call: Call) -> bool:
        if call.operation not in ("small value", "small gradient", "small witness", "distances"):
            return False
        batch, n, d = call.x.shape
        pairs = batch * (n + self._TILE) * ((call.others or n) + self._TILE)
        most_work = self._MOST_DISTANCE_WORK if call.operation == "distances" else self._MOST_WORK
        return not call.is_weighted and n >= _FEWEST_POINTS and pairs <= self._MOST_PAIRS and pairs * d <= most_work

    def squared_distances(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        squares: Any = self.run(Task("distances", x := x.contiguous(), x), False)
        return squares.view(len(x), -1).to(dtype)

    def run(self, task: Task, progress: bool | None) -> Tensor | None:
        if task.bandwidths is None and not 1e-15 < task.length < 1e15:
            return None
        out, context = _output(task), self._streams.context()
        job = self._job(task, out, task.length)
        job.batch = len(task.x)
        if task.bandwidths is not None:
            bandwidths = task.bandwidths.double().contiguous()
            job.bandwidths = bandwidths.data_ptr()
        if task.upstream is not None:
            job.upstreams = task.upstream.data_ptr()
        scratch = out.new_empty((self._kernels.compact_bytes(job, context) // out.element_size(),))
        job.scratch = scratch.data_ptr()
        with self._streams.on_device():
            self._kernels.compact(job, 0, context)
        if progress:
            with _bar(task, progress, 1) as bar:
                bar.advance(1)
        return out if task.goal == "distances" or is_finite(scratch[0]) else None
