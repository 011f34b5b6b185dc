"""The short way through a small problem: one native routine from the inputs to the result.

It declines any input that is wrong or not finite, and on a CPU a large sample that is too spread out for its products.
The tiles then take over, with their checks.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stein_ext._backends.problem import Call
from stein_ext._backends.profiles import RBF, Profile
from stein_ext._backends.streams import Streams
from stein_ext._util.metric import Metric
from stein_ext._util.progress import Progress
from stein_ext._util.waits import is_finite

_FEWEST_POINTS = 16  # among fewer pairs, one cancelling value can be the whole sum
_LABELS = {"value": "KSD value", "gradient": "KSD gradient", "scores": "KSD gradient", "witness": "witness"}
_LABELS |= {"distances": "median", "gram": "stein_gram", "matvec": "stein_matvec"}


class Task(NamedTuple):
    """The arrays are contiguous, of one dtype, and (rows, d) or (batch, rows, d)."""

    goal: str  # as csrc/common/backend.h lists them
    x: Tensor
    score: Tensor
    profile: Profile = RBF
    gain: float = 1.0
    length: float = 1.0
    bandwidths: Tensor | None = None  # which multiply the length
    statistic: str = "v"
    upstream: Tensor | None = None  # (batch,)
    at: Tensor | None = None  # the matrix's columns, or where the witness is wanted unless at x
    # The rest is for a CPU.
    weights: Tensor | None = None  # (batch, n), float64
    value: Tensor | None = None  # (batch,), which a gradient's pass fills
    metric: Metric | None = None
    at_score: Tensor | None = None
    operand: Tensor | None = None  # with the rows of `at`

    def output(self) -> Tensor:
        goal, x = self.goal, self.x
        if goal in ("witness", "scores"):
            return torch.empty_like(x if self.at is None else self.at)
        if goal == "value":
            return x.new_empty(x.shape[:-2])
        *batch, n, d = x.shape
        if goal == "gradient":
            return x.new_empty((*batch, 2, n, d))
        if goal == "distances":
            return x.new_empty(math.prod(batch) * n * (n - 1) // 2)
        others: Any = self.at
        return x.new_empty(
            (*batch, n, *(others.shape[-2:-1] if self.operand is None else self.operand.shape[x.ndim - 1 :]))
        )

    def bar(self, progress: bool | None, total: int) -> Progress:
        return Progress(_LABELS[self.goal], progress, total)


class Compact:
    def __init__(self, module: Any, kernels: Any, streams: Streams) -> None:
        self._module, self._kernels, self._streams = module, kernels, streams
        self._goals, self._statistics = module.Goal.__members__, module.Statistic.__members__
        self._profiles = module.Profile.__members__

    def serves(self, call: Call) -> bool:
        """Whether it is faster than the tiles."""
        raise NotImplementedError

    def run(self, task: Task, progress: bool | None) -> Tensor | None:
        """None if it declines. A gradient is (..., 2, n, d): in the points, and in the scores."""
        raise NotImplementedError

    def _job(self, task: Task, out: Tensor, length: float, upstream: float = 1.0) -> Any:
        goal, x, score, profile, gain, _, _, statistic, _, at, weights, value, metric, at_score, operand = task
        shape = x.shape
        job = self._module.CompactJob(
            self._goals[goal],
            self._statistics[statistic],
            shape[-2],
            shape[-1],
            x.dtype is torch.float64,
            self._profiles[profile.name],
            profile.beta,
            gain,
            length,
            upstream,
            x.data_ptr(),
            score.data_ptr(),
            out.data_ptr(),
        )
        if at is not None:
            job.at, job.m = at.data_ptr(), at.shape[-2]
        if weights is not None:
            job.weights = weights.data_ptr()
        if value is not None:
            job.value = value.data_ptr()
        if metric is not None:
            job.metric = self._module.Metric.dense if metric.precision.ndim == 2 else self._module.Metric.diagonal
            job.precision, job.whitener = metric.precision.data_ptr(), metric.whitener.data_ptr()
        if at_score is not None:
            job.at_score = at_score.data_ptr()
        if operand is not None:
            job.operand, job.columns = operand.data_ptr(), operand.shape[-1] if operand.ndim > 1 else 1
        return job


class CpuCompact(Compact):
    """One problem at a time."""

    _SMALL = 4096  # points, up to which the tiles' set-up costs more than their speed saves
    _MOST_BATCH_POINTS, _FEWEST_BATCH_COLUMNS = 768, 128  # otherwise the tiles take many problems faster than a loop
    _MOST_TALL_COLUMNS = 300_000  # or a step over two blocks of points would keep Ctrl-C waiting
    _MOST_VALUES_AT_ONCE = 2**15  # of the points, up to which Python's share of the steps would show
    _FEWEST_DISTANCE_ROWS, _FEWEST_DISTANCE_COLUMNS = 8, 24  # at which products beat direct differences

    def serves(self, call: Call) -> bool:
        operation, x, _, profile, preconditioner, _, m = call
        *batch, n, d = x.shape
        is_alone = not batch or batch[0] == 1
        if operation == "small distances":
            return is_alone and n >= self._FEWEST_DISTANCE_ROWS and d >= self._FEWEST_DISTANCE_COLUMNS
        if operation in ("small gram", "small matvec"):
            return is_alone and preconditioner < 2 and min(n, m or n) <= self._module.FEW_ROWS
        if not call.is_short_cut or n < _FEWEST_POINTS or profile.is_steep(x.dtype):
            return False
        if not is_alone and (d < self._FEWEST_BATCH_COLUMNS or n > self._MOST_BATCH_POINTS):
            return False
        if n + (m or 0) > self._module.MOST_WIDE_POINTS and (m or d > self._MOST_TALL_COLUMNS):
            return False
        return n <= self._SMALL or operation != "small value"

    def run(self, task: Task, progress: bool | None) -> Tensor | None:
        x, module, kernels = task.x, self._module, self._kernels
        if x.ndim == 3 and len(x) > 1:
            return self._run_each(task, progress)
        length = task.length if task.bandwidths is None else task.length * task.bandwidths.item()
        upstream = 1.0 if task.upstream is None else task.upstream.item()
        if not (1e-15 < length < 1e15 and math.isfinite(upstream)):
            return None
        out, context = task.output(), self._streams.context()
        job = self._job(task, out, length, upstream)
        values = x.numel() if task.at is None else x.numel() + task.at.numel() + out.numel()
        if not progress and values <= self._MOST_VALUES_AT_ONCE and x.shape[-2] <= self._SMALL:
            return out if kernels.compact_at_once(job, context) else None
        scratch = out.new_empty(size := kernels.compact_bytes(job, context), dtype=torch.uint8)
        job.scratch = scratch.data_ptr()
        if size + out.nbytes > 2**22:
            module.prefer_huge_pages(job.scratch, size)
            module.prefer_huge_pages(job.out, out.nbytes)
        step = kernels.compact(job, 0, context)
        if step > 0 or (progress and step == module.DONE):
            done = 0
            with task.bar(progress, module.COMPACT_STEPS) as bar:
                while step > 0:
                    bar.advance(max(0, step - done))
                    done, step = max(done, step), kernels.compact(job, step, context)
                bar.advance(module.COMPACT_STEPS - done)
        return out if step == module.DONE else None

    def _run_each(self, task: Task, progress: bool | None) -> Tensor | None:
        out = task.output()
        with task.bar(progress, len(out)) as bar:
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

    def serves(self, call: Call) -> bool:
        if call.operation not in ("small value", "small gradient", "small witness", "distances"):
            return False
        if call.preconditioner_axes or call.profile.is_steep(call.x.dtype):
            return False
        batch, (n, d) = math.prod(call.x.shape[:-2]), call.x.shape[-2:]
        pairs = batch * (n + self._TILE) * ((call.others or n) + self._TILE)
        most_work = self._MOST_DISTANCE_WORK if call.operation == "distances" else self._MOST_WORK
        return not call.is_weighted and n >= _FEWEST_POINTS and pairs <= self._MOST_PAIRS and pairs * d <= most_work

    def squared_distances(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        squares: Any = self.run(Task("distances", x := x.contiguous(), x), False)
        return squares.view(len(x), -1).to(dtype)

    def run(self, task: Task, progress: bool | None) -> Tensor | None:
        if task.bandwidths is None and not 1e-15 < task.length < 1e15:
            return None
        out, context = task.output(), self._streams.context()
        job = self._job(task, out, task.length)
        job.batch = math.prod(task.x.shape[:-2])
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
            with task.bar(progress, 1) as bar:
                bar.advance(1)
        return out if task.goal == "distances" or is_finite(scratch[0]) else None
