"""The short way through a compact problem: one native routine from the inputs to the result.

It serves one unweighted problem without a preconditioner, on a CPU. It declines anything else, and any input that is
wrong, not finite or too spread out for its products; the tiles then take over, with their checks.
"""

import math
from typing import Any

import torch
from torch import Tensor

from stein_ext._backends.profiles import native_name
from stein_ext._util.progress import Progress

_BLOCK = 384  # points, as in csrc/cpu/compact_rows.h. It only scales the progress bar
_FEWEST_POINTS = 16  # among fewer pairs, one cancelling value can be the whole sum
_SMALL = 2 * _BLOCK  # points, up to which the tiles' set-up costs more than their speed saves
_WIDE = 128  # columns, from which their float64 staging does too, up to a few blocks of points
_MOST_WIDE_POINTS = 4 * _BLOCK
_FEWEST_GRADIENT_COLUMNS = 6  # below this, vectors along d are mostly padding
_MOST_STEP_WORK = 3e10  # a block's pairs times d, or one step would keep Ctrl-C waiting
_SHAPES = {
    "value": lambda n, d: (1,),
    "gradient": lambda n, d: (1, 2, n, d),  # in the points, and in the scores
    "witness": lambda n, d: (1, n, d),
    "distances": lambda n, d: (n * (n - 1) // 2,),  # squared, over j < i in the order of j
}


def serves(goal: str, n: int, d: int) -> bool:
    """Whether it is the faster."""
    if n < _FEWEST_POINTS or min(n, _BLOCK) ** 2 * d > _MOST_STEP_WORK:
        return False
    if goal == "value":
        return n <= _SMALL or (d >= _WIDE and n <= _MOST_WIDE_POINTS)
    return n <= _SMALL or d >= _FEWEST_GRADIENT_COLUMNS


class Compact:
    def __init__(self, module: Any, kernels: Any) -> None:
        self._module, self._kernels = module, kernels
        self._goals, self._statistics = module.Goal.__members__, module.Statistic.__members__
        self._profiles = module.Profile.__members__

    def run(
        self,
        goal: str,
        x: Tensor,
        score: Tensor,
        profile: str,
        beta: float,
        gain: float,
        length: float,
        progress: bool | None,
        statistic: str = "v",
        upstream: float = 1.0,
    ) -> Tensor | None:
        """For contiguous (1, n, d) arrays of one dtype. None if it declines."""
        module, kernels, (_, n, d) = self._module, self._kernels, x.shape
        out = x.new_empty(_SHAPES[goal](n, d))
        job = module.CompactJob(
            goal=self._goals[goal],
            statistic=self._statistics[statistic],
            n=n,
            d=d,
            is_double=x.dtype == torch.float64,
            profile=self._profiles[native_name(profile, beta)],
            beta=beta,
            gain=gain,
            length=length,
            upstream=upstream,
            x=x.data_ptr(),
            score=score.data_ptr(),
            out=out.data_ptr(),
        )
        context = module.Context(threads=torch.get_num_threads())
        scratch = x.new_empty(size := kernels.compact_bytes(job, context), dtype=torch.uint8)
        job.scratch = scratch.data_ptr()
        if size > 2**22:
            module.prefer_huge_pages(job.scratch, size)
            module.prefer_huge_pages(job.out, out.nbytes)
        step = kernels.compact(job, 0, context)
        if step > 0 or (progress and step == module.DONE):
            total, done = math.ceil(n / _BLOCK) ** 2, 0
            with Progress(goal if goal == "witness" else f"KSD {goal}", progress, total) as bar:
                while step > 0:
                    bar.advance(step - done)
                    done, step = step, kernels.compact(job, step, context)
                bar.advance(total - done)
        return out if step == module.DONE else None
