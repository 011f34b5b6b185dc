"""Reading a value from a GPU waits for the card, so a call notes its checks and reads them all at once.

If one fails, the call runs again with every check in its place, to name the cause or take the slower way.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class _Scope:
    check_finite: bool
    defers: bool
    is_blind: bool = False
    sums: list[Tensor] = field(default_factory=list)  # which must be finite
    faults: list[Tensor] = field(default_factory=list)  # which must be false


class _Current(threading.local):
    scope: _Scope | None = None


class _FailedCheck(Exception):
    pass


_current = _Current()


def is_remote(tensor: Tensor) -> bool:
    return not tensor.is_cpu


def is_blind() -> bool:
    """Whether values are out of sight, as under vmap or torch.compile. Every check then passes."""
    return torch.compiler.is_compiling() or (_current.scope is not None and _current.scope.is_blind)


def checks_finite() -> bool:
    return not is_blind() and (_current.scope is None or _current.scope.check_finite)


def is_finite(tensor: Tensor) -> bool:
    if not checks_finite():
        return True
    scope = _current.scope
    # One pass and no temporary. A sum is finite only if every term is, but may overflow when they all are.
    total = tensor if tensor.numel() == 1 else tensor.sum()
    if scope is not None and scope.defers and is_remote(tensor):
        scope.sums.append(total)
        return True
    return math.isfinite(total.item()) or all(math.isfinite(end.item()) for end in tensor.aminmax())


def ever(rare: Tensor) -> bool:
    """Whether any entry is true. Where that is deferred, the answer is no."""
    if is_blind():
        return False
    scope = _current.scope
    if scope is not None and scope.defers and is_remote(rare):
        scope.faults.append(rare.any())
        return False
    return bool(rare.any())


def settle() -> None:
    """Takes the noted checks now, before work that bad input should not have to sit through."""
    scope = _current.scope
    if scope is None or not scope.check_finite or not (scope.sums or scope.faults):
        return
    values = [*scope.sums, *([_poison(scope)] if scope.faults else [])]
    total = values[0] if len(values) == 1 else torch.stack([value.detach().reshape(()) for value in values]).sum()
    scope.sums, scope.faults = [], []
    if not math.isfinite(total.item()):
        raise _FailedCheck


def needs_scope(x: Tensor, check_finite: bool) -> bool:
    """Whether `waiting_once` would differ from a plain call."""
    return (not check_finite or is_remote(x)) and _current.scope is None


def waiting_once(compute: Callable[[], Any], x: Tensor, check_finite: bool = True) -> Any:
    """Without `check_finite` it never waits, and what a check would have refused or rescued gives a NaN."""
    _current.scope = scope = _Scope(check_finite, is_remote(x))
    try:
        try:
            result = compute()
            settle()
            return result + _poison(scope) if scope.faults else result
        except _FailedCheck:
            result = None  # frees the first attempt
        _current.scope = _Scope(check_finite, defers=False)
        return compute()
    finally:
        _current.scope = None


@contextmanager
def apart(*, blind: bool = False) -> Iterator[None]:
    """For work that is no part of the call, or that cannot see its values."""
    scope, _current.scope = _current.scope, _Scope(False, False, True) if blind else None
    try:
        yield
    finally:
        _current.scope = scope


def _poison(scope: _Scope) -> Tensor:
    faults = torch.stack(scope.faults).any()
    return torch.zeros_like(faults, dtype=torch.float32).masked_fill_(faults, math.nan)
