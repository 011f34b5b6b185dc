"""The bootstrap's multipliers, stored by words of rows: int32 sign bits, or int8 counts."""

import torch
from torch import Tensor

WORD_ROWS = 32


def unpack(multipliers: Tensor, n: int, dtype: torch.dtype) -> Tensor:
    """`(n, draws)` from either packed form."""
    if multipliers.dtype == torch.int8:
        return multipliers.mT.flatten(0, 1)[:n].to(dtype)
    places = torch.arange(WORD_ROWS, dtype=torch.int32, device=multipliers.device)[:, None]
    return (multipliers[:, None] >> places).bitwise_and_(1).flatten(0, 1)[:n].to(dtype).mul_(-2).add_(1)


def unpack_block(multipliers: Tensor, rows: slice, draws: slice) -> Tensor:
    """In float64. `rows` begin at a word's first row."""
    words = multipliers[rows.start // WORD_ROWS : -(-rows.stop // WORD_ROWS), draws]
    return unpack(words, rows.stop - rows.start, torch.float64)


def pack_signs(negative: Tensor) -> Tensor:
    """int32 `(words, draws)` from bool `(n, draws)`."""
    padded = torch.nn.functional.pad(negative, (0, 0, 0, -len(negative) % WORD_ROWS)).unflatten(0, (-1, WORD_ROWS))
    places = torch.arange(WORD_ROWS, dtype=torch.int32, device=negative.device)[:, None]
    return (padded.int() << places).sum(1, dtype=torch.int32)
