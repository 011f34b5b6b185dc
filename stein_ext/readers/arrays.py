"""NumPy's .npy and .npz files. Nothing is ever unpickled."""

import os
import tokenize
import zipfile
import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.checks import check_finite
from stein_ext._util.inputs import as_real_tensor
from stein_ext._util.memory import check_fits
from stein_ext.types import File

DAMAGE = ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError


def read_array(path: File, name: str | None = None) -> Tensor:
    """The `(n, d)` or `(chains, n, d)` array in a .npy file, or the one called `name` in a .npz file.

    `name` may be left out where the archive has one array.

    `path` is a string or a `Path`.

    >>> import numpy as np
    >>> np.save("draws.npy", np.zeros((100, 3)))
    >>> read_array("draws.npy").shape
    torch.Size([100, 3])
    """
    return read_named(path, name, (), True, "pass its name")


def read_named(path: File, name: str | None, usual: Sequence[str], or_only: bool, advice: str) -> Tensor:
    """Without a `name`, takes the array that has a `usual` one or, with `or_only`, the only array."""
    array, names = None, None
    check_fits(os.path.getsize(path), torch.device("cpu"), f"reading {path}", within_limits=True)
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                array = None if name else loaded
            else:
                names = loaded.files
                matches = [key for key in names if key == name or (name is None and key.lower() in usual)]
                matches = matches or (names if name is None and or_only else [])
                array = loaded[matches[0]] if len(matches) == 1 else None
    except MemoryError as error:
        raise ValueError(f"{path} is too large for the memory that is left, or damaged: {error}") from error
    except DAMAGE as error:
        if "pickle" in str(error):
            raise ValueError(f"{path} is not a NumPy array of numbers; pickled objects are never loaded") from None
        raise ValueError(f"{path} is damaged or cut short: {error}") from error
    if array is None:
        held = "one array without a name" if names is None else f"the arrays {names}"
        raise ValueError(f"{path} holds {held}" + (f", not {name!r}" if name else f": to choose one, {advice}"))
    try:
        values = as_real_tensor(array, str(path))
    except TypeError as error:
        raise ValueError(str(error)) from error
    if not 1 <= values.ndim <= 3 or values.numel() == 0:
        raise ValueError(f"{path} must be non-empty, of shape (n,), (n, d) or (chains, n, d), not {array.shape}")
    values = values[:, None] if values.ndim == 1 else values
    for index, chain in enumerate(values if values.ndim == 3 else [values]):
        check_chain(chain, path, index if values.ndim == 3 else None)
    return values


def check_chain(rows: Tensor, path: File, chain: int | None, first_row: int = 0) -> None:
    check_finite(rows[None], str(path) if chain is None else f"chain {chain} of {path}", first_row)
