"""The bootstrap's multipliers, in the packed forms that `quadratic_forms` takes.

Each is a counter-based function of (seed, row, draw), so it is the same on every device, backend
and thread count. Draw 0 is all ones. It gives the statistic by the same arithmetic as the other
draws, without which rounding would break the ties between them.
"""

import torch
from torch import Tensor

from stein_ext._backends.problem import WORD_ROWS


def _signed(value: int) -> int:
    return value - 2**64


_GOLDEN = _signed(0x9E3779B97F4A7C15)


def _splitmix(keys: Tensor | int, counters: Tensor) -> Tensor:
    """Output `counters` of the SplitMix64 streams that start at `keys`. int64 wraps as uint64 does."""
    z = keys + (counters + 1) * _GOLDEN
    for shift, factor in (30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB)), (31, 1):
        z ^= (z >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        z *= factor
    return z


def _chunk(device: torch.device) -> int:
    """How many values to hash at once: within cache on a CPU, and past the launch overhead on a GPU."""
    return 2**17 if device.type == "cpu" else 2**22


def rademacher_signs(seed: int, n: int, draws: int, device: torch.device) -> Tensor:
    """int32 `(words, 1 + draws)`: bit i of word w is set where row 32 w + i has the sign -1."""
    words = -(-n // WORD_ROWS)
    keys = _splitmix(seed, torch.arange(draws, device=device))
    signs = torch.zeros(words, 1 + draws, dtype=torch.int32, device=device)
    step = max(1, _chunk(device) // draws)
    for first in range(0, words, step):
        counters = torch.arange(first, min(first + step, words), device=device)
        signs[first : first + step, 1:] = _splitmix(keys, counters[:, None]) >> 32
    # w and -w give the same form. With row 0 always positive, they give the same bits as well.
    return signs.bitwise_xor_(-(signs[0] & 1))


def multinomial_counts(seed: int, n: int, draws: int, device: torch.device) -> Tensor:
    """int8 `(words, 1 + draws, 32)`: how often each row is among n drawn with replacement, less one."""
    words = -(-n // WORD_ROWS)
    keys = _splitmix(seed, torch.arange(draws, device=device))
    counts = torch.ones(words, 1 + draws, WORD_ROWS, dtype=torch.int8, device=device)
    rows = torch.arange(n, device=device)
    step = max(1, _chunk(device) // n)
    for first in range(0, draws, step):
        picks = _splitmix(keys[first : first + step, None], rows).bitwise_and_(2**63 - 1).remainder_(n)
        tally = torch.full((len(picks), words * WORD_ROWS), -1, dtype=torch.int32, device=device)
        tally.scatter_add_(1, picks, tally.new_ones(()).expand_as(picks))
        counts[:, 1 + first : 1 + first + step] = tally.view(-1, words, WORD_ROWS).transpose(0, 1)
    return counts
