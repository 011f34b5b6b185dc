"""Cutting work into pieces."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
import torch


def cut(stop: int, step: int, start: int = 0) -> list[range]:
    if start < stop <= start + step:
        return [range(start, stop)]
    return [range(first, min(first + step, stop)) for first in range(start, stop, step)]


def slices(stop: int, step: int, start: int = 0) -> list[slice]:
    return [slice(part.start, part.stop) for part in cut(stop, step, start)]


def blocks_of(ends: Sequence[int], rows: range | slice) -> range:
    """The blocks that these rows lie in, where each block's rows stop at its end."""
    return range(bisect_right(ends, rows.start), bisect_right(ends, rows.stop - 1) + 1)


def block_labels(ends: Sequence[int], device: torch.device | str = "cpu") -> torch.Tensor:
    """Each row's block."""
    return torch.from_numpy(np.arange(len(ends)).repeat(np.diff(ends, prepend=0))).to(device)
