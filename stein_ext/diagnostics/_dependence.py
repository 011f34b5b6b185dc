"""The blocks of rows that the check gives a sign each."""

import math

import torch
from torch import Tensor

from stein_ext.dependence.memory import MOST_CENTRED_CHAINS, Memory
from stein_ext.diagnostics._equations import Equations, block_sums
from stein_ext.draws import Draws

_MOST_STRETCHES = 2048
_FEWEST_BLOCKS, _MOST_BLOCKS = 40, 512
_MISSED_SHARE = 0.05


def stretch_for(n: int) -> int:
    """The shortest block."""
    return 1 if n < 200 else max(2, -(-n // _MOST_STRETCHES))


def _within_chains(equations: Equations, run: Draws, stretch: int) -> Tensor:
    """Less each chain's own mean, so that a wrong chain is evidence and not memory. Not where chains are many."""
    n, sums = len(run.rows), equations.sums
    if len(run.lengths) > MOST_CENTRED_CHAINS:
        return (sums - sums.sum(0) * (stretch / n))[: n // stretch]
    members = torch.nn.functional.one_hot(torch.repeat_interleave(torch.tensor(run.lengths)))
    shares = block_sums(members, stretch).double() / torch.tensor(run.lengths)
    return (sums - (shares @ equations.by_chain.flatten(1)).view_as(sums))[: n // stretch]


def memory_of(equations: Equations, run: Draws, stretch: int) -> Tensor:
    """(kinds, d), in rows: the larger of a series' own and that of its kind."""
    blocks, floor = _within_chains(equations, run, stretch), 1e-20 * equations.sums.square().mean(0)
    if len(run.lengths) == 1 and len(blocks) > 4:  # each half has borrowed estimates, and so an offset of its own
        for half in blocks.tensor_split(2):
            half -= half.mean(0)
    sizes = (blocks.square().mean(0) + floor).sqrt().clamp(min=1e-300)
    found = Memory.of_sums(
        (blocks / sizes).permute(1, 2, 0).contiguous().numpy(), stretch, (floor / sizes / sizes).numpy()
    )
    memory = torch.from_numpy(found.own).maximum(torch.from_numpy(found.pooled)[:, None])
    # The equations of shape have less memory than the location's, but it is harder to see, and they borrow estimates.
    memory[1:] = memory.amax(0)
    return memory


def block_size(memory: float, n: int, d: int, stretch: int) -> int:
    """A multiple of `stretch`."""
    unseen = 2 * stretch / math.sqrt(d * n / stretch)  # the memory that noise could hide
    wanted = max(n / _MOST_BLOCKS, max(memory, unseen) / _MISSED_SHARE)
    return stretch * max(1, min(math.ceil(wanted / stretch), n // _FEWEST_BLOCKS // stretch))
