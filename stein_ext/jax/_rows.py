"""Arrays and pytrees as (n, d) rows. Only shapes are read, so every check here is made when a call is traced."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from torch import Tensor

from stein_ext.kernels import Kernel, Whitened, as_kernel


def as_array(value: Any, name: str) -> jax.Array:
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers, not {type(value).__name__}") from error
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must be real, not {array.dtype}")
    return array


def as_tree(value: Any, name: str) -> Any:
    """A list of plain numbers, or of such lists, is an array."""
    is_listed = isinstance(value, list) and all(isinstance(each, (int, float)) for each in jax.tree.leaves(value))
    return as_array(value, name) if is_listed else jax.tree.map(lambda leaf: as_array(leaf, name), value)


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: str(leaf.shape), tree)


class Points:
    def __init__(self, value: Any, name: str = "x", like: "Points | None" = None) -> None:
        self.tree = as_tree(value, name)
        leaves, self._structure = jax.tree.flatten(self.tree)
        if not leaves or any(leaf.ndim == 0 or leaf.size == 0 or len(leaf) != len(leaves[0]) for leaf in leaves):
            raise ValueError(f"{name} must have a row for each point, in every array, but has {_shapes(self.tree)}")
        if leaves[0] is self.tree and self.tree.ndim > 2:
            raise ValueError(f"{name} must be (n,) or (n, d), not {self.tree.shape}: reshape it, or use jax.vmap")
        self._events = [leaf.shape[1:] for leaf in leaves]
        if like and (self._structure, self._events) != (like._structure, like._events):
            raise ValueError(f"{name} has {_shapes(self.tree)}, but x has {_shapes(like.tree)}: their columns differ")
        self.dtype: Any = like.dtype if like else jnp.promote_types(jnp.result_type(*leaves, float), jnp.float32)
        self.rows = self._joined(leaves)

    def _joined(self, leaves: list[jax.Array]) -> jax.Array:
        columns = [leaf if leaf.ndim == 2 else leaf.reshape(len(leaf), -1) for leaf in leaves]
        rows = columns[0] if len(columns) == 1 else jnp.concatenate(columns, 1)
        return rows if rows.dtype == self.dtype else rows.astype(self.dtype)

    def scores(self, score: Any, name: str = "score") -> jax.Array:
        values = as_tree(self._evaluated(score) if callable(score) else score, name)
        if _shapes(values) != _shapes(self.tree):
            raise ValueError(f"{name} has {_shapes(values)}, but its points have {_shapes(self.tree)}")
        return self._joined(jax.tree.leaves(values))

    def _evaluated(self, score: Any) -> Any:
        """Point by point if it can be: given all the rows, a function of one point might return wrong numbers."""
        points = jax.tree.map(lambda leaf: leaf.astype(jnp.result_type(leaf, float)), self.tree)
        try:
            if _shapes(values := jax.vmap(score)(points)) == _shapes(points):
                return values
        except (TypeError, ValueError, IndexError, AttributeError, AssertionError):
            pass
        return score(points)

    def shaped(self, rows: jax.Array) -> Any:
        """In the form of these points."""
        parts = jnp.split(rows, np.cumsum([math.prod(event) for event in self._events[:-1]], dtype=int), 1)
        leaves = [part.reshape(len(rows), *event) for part, event in zip(parts, self._events, strict=True)]
        return jax.tree.unflatten(self._structure, leaves)

    def checked(self, kernel: Any) -> Kernel:
        """The kernel, if it suits these points."""
        kernel, d = as_kernel(kernel), self.rows.shape[1]
        for each in kernel._tree():
            if isinstance(each, Whitened) and each.constant_columns:
                break  # the kernels within it see fewer
            for name in "preconditioner", "covariance", "centre":
                if isinstance(value := vars(each).get(name), Tensor) and value.shape[-1:] not in ((), (d,)):
                    raise ValueError(f"{name} has shape {tuple(value.shape)}, but x has {d} columns")
            if isinstance(value := vars(each).get("bandwidth"), Tensor) and value.numel() > 1:
                raise ValueError(f"bandwidth must be one number, but has shape {tuple(value.shape)}")
        return kernel
