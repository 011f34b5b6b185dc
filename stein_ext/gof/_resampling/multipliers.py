"""The bootstrap's multipliers, in the packed forms that `quadratic_forms` takes.

Each is a counter-based function of (seed, row, draw), so it is the same on every device, backend,
thread count and number of ranks. Draw 0 is all ones. It gives the statistic by the same arithmetic as the other
draws, without which rounding would break the ties between them.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from stein_ext._util.packing import WORD_ROWS
from stein_ext._util.ranges import cut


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


def _words_of(rows: range) -> range:
    """`rows` begin at a word's first row."""
    return range(rows.start // WORD_ROWS, -(-rows.stop // WORD_ROWS))


def rademacher_signs(seed: int, rows: range, draws: int, device: torch.device) -> Tensor:
    """int32 `(words, 1 + draws)`: bit i of word w is set where row 32 w + i has the sign -1."""
    words = _words_of(rows)
    keys = _splitmix(seed, torch.arange(draws, device=device))
    # w and -w give the same form. With row 0 always positive, they give the same bits as well.
    flips = -(_splitmix(keys, keys.new_zeros(())) >> 32 & 1).int()
    signs = torch.zeros(len(words), 1 + draws, dtype=torch.int32, device=device)
    for part in cut(len(words), max(1, _chunk(device) // draws)):
        counters = torch.arange(part.start, part.stop, device=device) + words.start
        signs[part.start : part.stop, 1:] = _splitmix(keys, counters[:, None]).bitwise_right_shift_(32)
    signs[:, 1:] ^= flips
    return signs


def markov_signs(
    seed: int, rows: range, draws: int, device: torch.device, flip_probability: float, lengths: Sequence[int]
) -> Tensor:
    """Packed likewise. A sign differs from the one before with `flip_probability`; each chain starts afresh."""
    keys = _splitmix(seed, torch.arange(2 * draws, device=device)).view(draws, 2)
    signs = torch.zeros(len(_words_of(rows)), 1 + draws, dtype=torch.int32, device=device)
    first_rows = torch.tensor(lengths[:-1], dtype=torch.int64, device=device).cumsum(0)
    starts = torch.arange(1, len(lengths), device=device)
    expected = flip_probability * rows.stop
    gaps_at_once = min(_chunk(device), int(expected + 4 * math.sqrt(expected)) + 4)
    for part in cut(draws, max(1, _chunk(device) // max(gaps_at_once, len(signs), len(starts)))):
        gap_keys, start_keys = keys[part.start : part.stop].split(1, 1)
        toggles = _toggles(torch.where(_splitmix(start_keys, starts) < 0, first_rows, rows.stop), rows)
        last, counters = torch.zeros_like(gap_keys), torch.arange(gaps_at_once, device=device)
        while last.min() < rows.stop:
            uniform = _splitmix(gap_keys, counters).bitwise_and_(2**53 - 1).add_(1).double().mul_(2.0**-53)
            gaps = uniform.log_().div_(math.log1p(-flip_probability)).clamp_(max=2**40).long().add_(1)
            flips = gaps.cumsum_(1).add_(last)
            toggles ^= _toggles(flips, rows)
            last, counters = flips[:, -1:], counters + gaps_at_once
        earlier, words = toggles[:, :1], toggles[:, 1:-1]
        for shift in 1, 2, 4, 8, 16:  # each bit becomes the parity of those up to it
            words ^= words << shift
        parities = words >> 31 & 1
        words ^= -((parities.cumsum(1) - parities + earlier) & 1)
        signs[:, 1 + part.start : 1 + part.stop] = words.T
    return signs


def _toggles(flips: Tensor, rows: range) -> Tensor:
    """For distinct flips per draw: a count of those before `rows`, a bit for each within, and a column to discard."""
    words = _words_of(rows)
    slots = torch.where(flips < rows.stop, ((flips >> 5) - words.start + 1).clamp_(min=0), len(words) + 1)
    bits = torch.where(slots > 0, 1 << (flips & 31), 1)
    return flips.new_zeros(len(flips), len(words) + 2).scatter_add_(1, slots, bits)


def multinomial_counts(seed: int, rows: range, draws: int, device: torch.device, n: int) -> Tensor:
    """int8 `(words, 1 + draws, 32)`: how often each row is among n drawn from n with replacement, less one."""
    words = len(_words_of(rows))
    keys = _splitmix(seed, torch.arange(draws, device=device))
    counts = torch.ones(words, 1 + draws, WORD_ROWS, dtype=torch.int8, device=device)
    for part in cut(draws, max(1, _chunk(device) // n)):
        tally = torch.full((len(part), words * WORD_ROWS + 2), -1, dtype=torch.int32, device=device)
        for turns in cut(n, _chunk(device)):
            picks = _splitmix(keys[part.start : part.stop, None], torch.arange(turns.start, turns.stop, device=device))
            slots = picks.bitwise_and_(2**63 - 1).remainder_(n).sub_(rows.start - 1).clamp_(0, tally.shape[1] - 1)
            tally.scatter_add_(1, slots, tally.new_ones(()).expand_as(slots))
        counts[:, 1 + part.start : 1 + part.stop] = tally[:, 1:-1].unflatten(1, (words, WORD_ROWS)).transpose(0, 1)
    return counts
