"""Bounded summaries of the rows, in which dependence shows, and a few outliers prove nothing."""

import numpy as np
import torch
from torch import Tensor

_SCALE_ROWS, _LIMIT = 101, 1.5  # the latter in interquartile ranges


class Features:
    """The points, their scores and the points' sizes, in some evenly spaced columns."""

    def __init__(self, x: Tensor, scores: Tensor, most_columns: int) -> None:
        self.step = -(-x.shape[1] // most_columns)
        self._values = x[:, :: self.step], scores[:, :: self.step]
        some = torch.stack([values[:: len(x) // _SCALE_ROWS | 1].T for values in self._values]).cpu().numpy()
        some.sort()
        least, low, middle, high, most = (some[..., (some.shape[2] - 1) * k // 4, None] for k in range(5))
        spread = np.where(high > low, high - low, np.where(most > least, most - least, 1))
        self._centre, self._spread = (torch.from_numpy(each).to(x.device) for each in (middle, spread))

    def of(self, rows: slice, columns: slice = slice(None)) -> Tensor:
        """(3, columns, rows), in float32."""
        x = self._values[0][rows, columns].T
        features = x.new_empty(3, *x.shape)
        for kind, values in enumerate(self._values):
            torch.sub(values[rows, columns].T, self._centre[kind, columns], out=features[kind])
        features[:2].div_(self._spread[:, columns]).clamp_(-_LIMIT, _LIMIT)
        torch.abs(features[0], out=features[2])
        return features.float()

    @property
    def columns(self) -> int:
        return self._values[0].shape[1]
