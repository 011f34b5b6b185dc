"""Particles as the user holds them, and as the rows of one matrix."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stein_ext._util.checks import check_finite, is_finite
from stein_ext._util.inputs import as_companion, as_points, as_real_tensor
from stein_ext._util.run import BackendName
from stein_ext.models import is_model, scores_at


def check_is_model(score: Any) -> None:
    if not is_model(score):
        raise TypeError("score must be a callable or a model, not an array: the particles move")


class Swarm:
    """Copies of `x0`, which is (n, d), or a dict of (n, ...) arrays."""

    def __init__(self, x0: Any) -> None:
        self._names = list(x0) if isinstance(x0, Mapping) else None
        given = [as_points(x0, "x0")] if self._names is None else _checked_entries(x0)
        self.parameters = [each.detach().clone(memory_format=torch.contiguous_format) for each in given]
        self._widths = [each[0].numel() for each in given]
        self._check_finite(self.parameters, "x0")

    def copy(self) -> Any:
        copies = [each.detach().clone() for each in self.parameters]
        return copies[0] if self._names is None else dict(zip(self._names, copies, strict=True))

    def points(self) -> Tensor:
        return _side_by_side(self.parameters)

    def scores(self, score: Any, backend: BackendName) -> Tensor:
        if self._names is None:
            return scores_at(self.copy(), score, backend).detach()
        function = getattr(score, "score", score)
        if not callable(function):
            raise TypeError(f"for a dict of particles, score must map such a dict to another, not be {score!r}")
        given = function(self.copy())
        if not isinstance(given, Mapping) or set(given) != set(self._names):
            got = f"the keys {list(given)}" if isinstance(given, Mapping) else f"a {type(given).__name__}"
            raise ValueError(f"score must return a dict with the keys {self._names}, but returned {got}")
        parts = []
        for name, like in zip(self._names, self.parameters, strict=True):
            parts.append(part := as_companion(given[name], f"score[{name!r}]", like))
            if part.shape != like.shape:
                raise ValueError(f"score[{name!r}] has shape {tuple(part.shape)}, not {tuple(like.shape)}")
        if not is_finite(scores := _side_by_side(parts)):
            self._check_finite(parts, "score")
        return scores

    def set_gradients(self, rows: Tensor) -> None:
        for each, part in zip(self.parameters, rows.split(self._widths, 1), strict=True):
            each.grad = part.to(each.dtype).contiguous().view(each.shape)

    def describe(self, column: int) -> str:
        if self._names is None:
            return f"coordinate {column}"
        ends = torch.tensor(self._widths, device="cpu").cumsum(0)
        return repr(self._names[int((ends <= column).sum())])

    def _check_finite(self, parts: list[Tensor], title: str) -> None:
        for name, part in zip(self._names or [None], parts, strict=True):
            check_finite(part.detach()[None], title if self._names is None else f"{title}[{name!r}]")


def _side_by_side(parts: list[Tensor]) -> Tensor:
    rows = [part.detach().reshape(len(part), -1) for part in parts]
    return rows[0] if len(rows) == 1 else torch.cat(rows, 1)


def _checked_entries(x0: Mapping[Any, Any]) -> list[Tensor]:
    if not x0:
        raise ValueError("x0 is an empty dict")
    entries = {f"x0[{name!r}]": as_real_tensor(value, f"x0[{name!r}]") for name, value in x0.items()}
    first, like = next(iter(entries.items()))
    for name, value in entries.items():
        if value.ndim == 0 or value.numel() == 0:
            raise ValueError(f"{name} must be non-empty, with a row for each particle, not {tuple(value.shape)}")
        if len(value) != len(like):
            raise ValueError(f"{name} has {len(value)} particles, but {first} has {len(like)}")
        if value.device != like.device:
            raise ValueError(f"{name} is on the device {value.device}, but {first} is on {like.device}")
    return list(entries.values())
