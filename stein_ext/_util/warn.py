"""Warnings that point at the caller's line, however deep in the package they arise."""

import inspect
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

# Torch's frames lie between ours and the caller's, in an op or a decorator.
_INNER_FOLDERS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(torch.__file__) + os.sep)
_recording: ContextVar[tuple[list[str] | None, bool]] = ContextVar("recording", default=(None, False))


class BackendWarning(RuntimeWarning):
    """`backend="auto"` could not use the compiled kernels."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    messages, silently = _recording.get()
    if messages is not None and message not in messages:
        messages.append(message)
    if silently:
        return
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_INNER_FOLDERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def recorded(*, silently: bool = False) -> Iterator[list[str]]:
    """This thread's messages, whatever Python's filters do with them."""
    messages: list[str] = []
    token = _recording.set((messages, silently or _recording.get()[1]))
    try:
        yield messages
    finally:
        _recording.reset(token)
