"""Arrays nested in dicts, tuples and lists, or in any node that JAX knows."""

import sys
from collections.abc import Mapping
from typing import Any

_LONGEST_LIST_OF_VARIABLES = 16


def _holds_variables(items: list[Any] | tuple[Any, ...]) -> bool:
    """Rather than the rows of one array."""
    if not items or not all(getattr(each, "ndim", 0) for each in items):
        return bool(items) and is_tree(items[0])
    return len(items) <= _LONGEST_LIST_OF_VARIABLES or len({each.shape for each in items}) > 1


def _children(node: Any) -> dict[Any, Any] | None:
    """None for a leaf."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, (list, tuple)):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if hasattr(node, "shape") or (jax := sys.modules.get("jax")) is None or jax.tree_util.all_leaves([node]):
        return None
    return {jax.tree_util.keystr(path).lstrip("."): leaf for path, leaf in jax.tree.flatten_with_path(node)[0]}


def _rebuilt(node: Any, children: dict[Any, Any]) -> Any:
    if isinstance(node, Mapping):
        return children
    if isinstance(node, (list, tuple)):
        return getattr(node, "_make", type(node))(children.values())
    return sys.modules["jax"].tree.structure(node).unflatten(children.values())


def is_tree(value: Any) -> bool:
    """A plain list or tuple counts only if it holds variables."""
    if isinstance(value, (list, tuple)) and not hasattr(value, "_fields"):
        return _holds_variables(value)
    return _children(value) is not None


def taken_apart(tree: Any, path: str = "") -> tuple[Any, dict[str, Any]]:
    """Its skeleton, which has each leaf's name in the leaf's place, and the leaves by name."""
    if not is_tree(tree):
        return path, {path: tree}
    skeleton, leaves = {}, dict[str, Any]()
    for key, child in (_children(tree) or {}).items():
        name = f"{path or 'x'}[{key}]" if isinstance(key, int) else f"{path}.{key}" if path else str(key)
        skeleton[key], found = taken_apart(child, name)
        if twice := leaves.keys() & found.keys():
            raise ValueError(f"two variables have the name {twice.pop()!r}")
        leaves |= found
    return _rebuilt(tree, skeleton), leaves


def filled(skeleton: Any, leaves: Mapping[str, Any]) -> Any:
    if isinstance(skeleton, str):
        return leaves[skeleton]
    return _rebuilt(skeleton, {key: filled(child, leaves) for key, child in (_children(skeleton) or {}).items()})


def leaves_like(skeleton: Any, tree: Any, name: str) -> dict[str, Any]:
    """Of a tree that must have this skeleton."""
    if isinstance(skeleton, str):
        return {skeleton: tree}
    wanted, children = _children(skeleton) or {}, _children(tree)
    if (children or {}).keys() != wanted.keys():
        got = f"is a {type(tree).__name__}" if children is None else f"has the keys {list(children)}"
        raise ValueError(f"{name} must have the keys {list(wanted)}, as the points do, but {got}")
    return {k: v for key in wanted for k, v in leaves_like(wanted[key], (children or {})[key], name).items()}
