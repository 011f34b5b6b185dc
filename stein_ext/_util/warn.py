"""Warnings that point at the caller's line, however deep in the package they arise."""

import inspect
import os
import warnings

import torch

# Torch's frames lie between ours and the caller's, in an op or a decorator.
_INNER_FOLDERS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(torch.__file__) + os.sep)


class BackendWarning(RuntimeWarning):
    """`backend="auto"` could not use the compiled kernels."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_INNER_FOLDERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
