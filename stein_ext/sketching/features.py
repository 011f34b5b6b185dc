"""A whole kernel's features, their sums over the rows, and the estimate that those give."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._pairs.features import Moments, PartFeatures, Scaled, State, Waves
from stein_ext._pairs.parts import Part, View, parts_of
from stein_ext._util.checks import narrowed
from stein_ext._util.run import BackendName, Run
from stein_ext._util.spacing import robust_centre
from stein_ext._util.sums import finished
from stein_ext.kernels import Kernel, Radial, as_kernel
from stein_ext.kernels.base import Reference

PILOT_ROWS = 2000
_ERRORS = 2.3  # standard errors, which are themselves estimates
_CPU_VALUES, _GPU_VALUES, _FEWEST_ROWS = 2**19, 2**25, 2048  # of a chunk
_ROUNDINGS = 0.25  # that each row is taken to add to a sum, all with one sign, in units of its dtype's epsilon


@dataclass(frozen=True, eq=False)
class Estimate:
    """The exact KSD lies within `error` of `value` at least 19 times in 20. Both are tensors. An exact one's is 0."""

    value: Tensor
    error: Tensor

    def __str__(self) -> str:
        pairs = zip(self.value.flatten().tolist(), self.error.flatten().tolist(), strict=True)
        return "\n".join(f"{value:.6g} ± {error:.2g}" for value, error in pairs)


class Rows(NamedTuple):
    x: Tensor
    scores: Tensor
    weights: Tensor | None  # in float64

    def at(self, rows: Any) -> "Rows":
        return Rows(self.x[rows], self.scores[rows], None if self.weights is None else self.weights[rows])

    def to(self, device: torch.device) -> "Rows":
        return Rows(
            self.x.to(device), self.scores.to(device), None if self.weights is None else self.weights.to(device)
        )

    def chunks(self) -> Iterator["Rows"]:
        """By `split`, whose backward pass takes linear time, as that of slices does not."""
        step = chunk_rows(self.x.shape[1], self.x.device)
        x, scores = self.x.split(step), self.scores.split(step)
        return map(Rows, x, scores, [None] * len(x) if self.weights is None else self.weights.split(step))

    @staticmethod
    def joined(parts: list["Rows"]) -> "Rows":
        x, scores, weights = zip(*parts, strict=True)
        return Rows(torch.cat(x), torch.cat(scores), None if weights[0] is None else torch.cat(weights))


def chunk_rows(d: int, device: torch.device) -> int:
    return max(
        _FEWEST_ROWS, (_CPU_VALUES if device.type == "cpu" else _GPU_VALUES) // (d + 6) // _FEWEST_ROWS * _FEWEST_ROWS
    )


def is_sketchable(kernel: Kernel) -> bool:
    return not any(isinstance(each, Radial) for each in kernel._tree())


def sketchable(kernel: Any) -> Kernel:
    if not is_sketchable(kernel := as_kernel(kernel)):
        raise TypeError(
            "Radial cannot be sketched, since its profile's spectrum is not known: use ksd, or a built-in kernel"
        )
    return kernel


def _parts(kernel: Kernel, x: Tensor, backend: BackendName) -> list[Part]:
    return parts_of(kernel, View(x[None], None), Reference(x, x.dtype, Run(backend)))


class Features:
    """Their sums are one vector: Σw, then each part's rounding, and then each part's own."""

    def __init__(self, kernel: Kernel, anchor: Tensor, states: list[State], backend: BackendName) -> None:
        """For a resolved kernel. `anchor` is one (1, d) point, about which it whitens."""
        self.kernel, self.anchor, self._backend = kernel, anchor, backend
        self._parts: list[PartFeatures] = [
            Waves(part, **state | {"centre": state["centre"].to(anchor.device)}) if len(state) > 1 else Moments(part)
            for part, state in zip(_parts(kernel, anchor, backend), states, strict=False)
        ]

    @classmethod
    def drawn(
        cls,
        kernel: Kernel,
        pilot: Tensor,
        weights: Tensor | None,
        count: int,
        rng: np.random.Generator,
        backend: BackendName,
    ) -> "Features":
        """`count` of them for each part."""
        features = cls(kernel, robust_centre(pilot[None]), [], backend)
        importance = None if weights is None or not weights.any() else (weights / weights.abs().max()).square()
        for part in _parts(kernel, features.anchor, backend):
            part = part._replace(rows=part.view(pilot[None]))
            is_radial = isinstance(part.kernel.profile, str)
            features._parts.append(Waves.drawn(part, importance, count, rng) if is_radial else Moments(part))
        return features

    def states(self) -> list[State]:
        return [{name: value.detach().cpu() for name, value in part.state().items()} for part in self._parts]

    def zeros(self) -> Tensor:
        return self.anchor.new_zeros(1 + sum(1 + part.size for part in self._parts), dtype=torch.float64)

    def _scaled(self, rows: Rows) -> list[Scaled]:
        return [
            each.scaled(each.part.view(rows.x[None], rows.scores[None]), rows.weights, rows.x.dtype)
            for each in self._parts
        ]

    @torch.no_grad()
    def sizes(self, rows: Rows) -> Tensor:
        """About each row's |w| √u with itself."""
        sizes = [
            each.sizes.double() * part.gain.sqrt().item()
            for part, each in zip(self._parts, self._scaled(rows), strict=True)
        ]
        return torch.stack(sizes).sum(0)

    def sums(self, rows: Rows) -> Tensor:
        """Of a chunk."""
        with torch.autocast(rows.x.device.type, enabled=False):
            scaled = self._scaled(rows)
            mass = (
                self.anchor.new_tensor(len(rows.x), dtype=torch.float64) if rows.weights is None else rows.weights.sum()
            )
            roundings = [each.sizes.sum().double() * (_ROUNDINGS * torch.finfo(each.x.dtype).eps) for each in scaled]
            sums = [part.sums(each, self._backend) for part, each in zip(self._parts, scaled, strict=True)]
        return torch.cat([torch.stack([mass, *roundings]), *sums])

    def without(self, sums: Tensor, rows: Rows) -> Tensor:
        """Some rows' own parts are taken out again. Their weights and their rounding stay."""
        return sums - self.sums(rows) * (torch.arange(len(sums), device=sums.device) > len(self._parts))

    def estimate(self, sums: Tensor, dtype: torch.dtype, known: Tensor | float = 0.0) -> Estimate:
        """`known` is an exact addition to Σ wᵢwⱼuᵢⱼ."""
        mass, count = sums[0].cpu(), len(self._parts)
        if not mass > 0:
            raise ValueError("weights must add up to more than zero")
        roundings, *parts = narrowed(sums[1:].cpu() / mass, torch.float64).split(
            [count, *(part.size for part in self._parts)]
        )
        squares = [part.square(*own) for part, *own in zip(self._parts, parts, roundings.tolist(), strict=True)]
        gains = [part.gain.item() for part in self._parts]
        square = torch.as_tensor(known).cpu() / mass / mass + sum(
            part.gain * each.value for part, each in zip(self._parts, squares, strict=True)
        )
        reach = _ERRORS * math.hypot(*(gain * each.variance**0.5 for gain, each in zip(gains, squares, strict=True)))
        reach += sum(gain * each.slack for gain, each in zip(gains, squares, strict=True))
        root, whole = (value := finished(square, "root")).item(), max(0.0, square.item())
        error = (
            max(root - math.sqrt(max(0, whole - reach)), math.sqrt(whole + reach) - root)
            + torch.finfo(dtype).eps * root
        )
        return Estimate(narrowed(value, dtype).to(sums.device), torch.tensor(error, dtype=dtype, device=sums.device))
