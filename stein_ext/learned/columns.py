"""Critics for a sample in which only some of the columns move."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class OnColumns(nn.Module):
    """A critic of whole rows, as one of the `kept` columns. The others are those of `row`."""

    row: Tensor

    def __init__(self, critic: Callable[[Tensor], Tensor], row: Tensor, kept: list[int]) -> None:
        super().__init__()
        self.critic, self.kept = critic, kept
        self.register_buffer("row", row.clone())

    def forward(self, x: Tensor) -> Tensor:
        columns = torch.tensor(self.kept, device=x.device)
        return self.critic(self.row.expand(len(x), -1).index_copy(1, columns, x))[:, self.kept]


class AmongColumns(nn.Module):
    """The reverse: a critic of the `kept` columns, which is zero in the others."""

    def __init__(self, critic: nn.Module, kept: list[int]) -> None:
        super().__init__()
        self.critic, self.kept = critic, kept

    def forward(self, x: Tensor) -> Tensor:
        columns = torch.tensor(self.kept, device=x.device)
        return torch.zeros_like(x).index_copy(-1, columns, self.critic(x[..., self.kept]))
