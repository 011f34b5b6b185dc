"""How the user holds a point, so that a function gets its points as they came."""

import importlib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stein_ext._util import trees
from stein_ext._util.inputs import as_companion


class Form(NamedTuple):
    library: str | None = None  # the module of the arrays that the points came in, unless they were tensors
    shapes: dict[str, tuple[int, ...]] | None = None  # of one point's variables, unless it is a plain row
    skeleton: Any = ""  # in which the variables are nested

    @property
    def is_tree(self) -> bool:
        return not isinstance(self.skeleton, str)

    def variables(self, rows: Tensor) -> dict[str, Tensor]:
        """Views of (..., d) rows, by name."""
        if self.shapes is None:
            return {"": rows}
        ends = itertools.accumulate(map(math.prod, self.shapes.values()))
        return {
            name: rows[..., end - math.prod(shape) : end].reshape((*rows.shape[:-1], *shape))
            for (name, shape), end in zip(self.shapes.items(), ends, strict=True)
        }

    def points(self, rows: Tensor) -> Any:
        return rows if self.shapes is None else trees.filled(self.skeleton, self.variables(rows))

    def arrays(self, rows: Tensor) -> Any:
        """Copies, in the library's own kind."""
        convert, parts = importlib.import_module(self.library or "numpy").asarray, self.variables(rows.detach().cpu())
        return trees.filled(self.skeleton, {name: convert(part.numpy().copy()) for name, part in parts.items()})

    def rows_like(self, rows: Tensor, values: Any, name: str) -> Tensor:
        """Values such as scores, which have the form of these (..., d) rows' points, as such rows."""
        if self.shapes is None:
            return _shaped_like(rows, values, name)
        leaves, parts = trees.leaves_like(self.skeleton, values, name), []
        for key, like in self.variables(rows).items():
            part = _shaped_like(like, leaves[key], f"{name}[{key!r}]" if key else name)
            parts.append(part.reshape(*rows.shape[:-1], -1))
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def names(self) -> tuple[str, ...] | None:
        if not (self.is_tree and self.shapes):
            return None
        return tuple(each for name, shape in self.shapes.items() for each in entry_names(name, map(range, shape)))


def entry_names(name: str, labels: Iterable[Sequence[Any]]) -> list[str]:
    """For a variable that has these labels along each of its dimensions."""
    return [f"{name}[{', '.join(map(str, index))}]" if index else name for index in itertools.product(*labels)]


def library_of(array: Any) -> str | None:
    if isinstance(array, Tensor):
        return None
    return array.__array_namespace__().__name__ if hasattr(array, "__array_namespace__") else "numpy"


def _shaped_like(points: Tensor, values: Any, name: str) -> Tensor:
    values = as_companion(values, name, points)
    if values.shape == points.shape:
        return values
    if (*values.shape, 1) == tuple(points.shape):
        return values[..., None]
    is_one_each = values.numel() * points.shape[-1] == points.numel()
    advice = "; if that is a log density, use score_from_log_prob" if is_one_each else ""
    raise ValueError(f"{name} has shape {tuple(values.shape)}, but its points have shape {tuple(points.shape)}{advice}")
