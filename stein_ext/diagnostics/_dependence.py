"""How long blocks of rows must be for their sums to be nearly independent.

The variance of a sum over L rows, times the number of blocks, misses a share of about memory / L of the whole sum's
variance. For an AR(1) series, the memory is half of the autocorrelation time. It is read from the correlation of
neighbouring blocks at every scale, which oscillating and interleaved chains cannot hide.
"""

import math
from typing import Any

import torch
from torch import Tensor

from stein_ext.diagnostics._equations import Equations, block_sums
from stein_ext.draws import Draws

_MOST_STRETCHES = 2048
_FEWEST_BLOCKS, _MOST_BLOCKS = 40, 512
_MISSED_SHARE = 0.05
_FEWEST_CORRELATED_BLOCKS = 24
MOST_CENTRED_CHAINS = 16
# In standard errors: for a pooled correlation at the first scale, at a later one, and after one at the scale before.
_AT_FIRST, _AFRESH, _CONTINUED = 2.7, 4.0, 1.8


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
    blocks, size = _within_chains(equations, run, stretch), stretch
    memory, floor = blocks.new_zeros(blocks.shape[1:]), 1e-20 * equations.sums.square().mean(0) + 1e-300
    own_bar = math.sqrt(2 * math.log(8 * memory.numel())) + 1.2
    bars: list[Any] = [own_bar, _AT_FIRST]
    while len(blocks) >= _FEWEST_CORRELATED_BLOCKS:
        products = (blocks[1:] * blocks[:-1]).div_(blocks.square().mean(0) + floor)
        for index, terms in enumerate([products, products.mean(2, keepdim=True)]):
            total = terms.sum(0)
            found = total > bars[index] * terms.square().sum(0).sqrt()
            memory = memory.maximum(torch.where(found, 2 * size * total / len(terms), 0))
            bars[index] = torch.where(found, _CONTINUED, _AFRESH if index else own_bar)
        blocks, size = blocks[: len(blocks) // 2 * 2].unflatten(0, (-1, 2)).sum(1), 2 * size
    # The equations of shape have less memory than the location's, but it is harder to see, and they borrow estimates.
    memory[1:] = memory.amax(0)
    return memory


def block_size(memory: float, n: int, d: int, stretch: int) -> int:
    """A multiple of `stretch`."""
    unseen = 2 * stretch / math.sqrt(d * n / stretch)  # the memory that noise could hide
    wanted = max(n / _MOST_BLOCKS, max(memory, unseen) / _MISSED_SHARE)
    return stretch * max(1, min(math.ceil(wanted / stretch), n // _FEWEST_BLOCKS // stretch))
