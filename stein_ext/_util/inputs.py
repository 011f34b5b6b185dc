"""Turns what users pass into tensors and numbers. Values are checked later, inside the ops."""

import math
import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

EVENTS_ADVICE = "; for points with a shape, such as images, use flatten_events"


def off_mps(tensor: Tensor) -> Tensor:
    """Apple's GPUs have no float64, which every method needs, so their tensors are worked on by the CPU."""
    return tensor.cpu() if tensor.is_mps else tensor


def as_real_tensor(value: Any, name: str) -> Tensor:
    """Keep float32 and float64; half precision gives float32, and integers and lists float64."""
    if not isinstance(value, Tensor):
        value = _from_array(value, name)
    value = off_mps(value)
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {value.layout}")
    if value.dtype in (torch.float32, torch.float64):
        return value
    if value.is_complex():
        raise TypeError(f"{name} must be real, not {value.dtype}")
    return value.float() if value.is_floating_point() else value.double()


def _from_array(value: Any, name: str) -> Tensor:
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; drop or fill them first")
    try:
        array = np.asarray(value)
        if array.dtype == object and hasattr(value, "iloc"):  # pandas' nullable numbers
            dtypes = [value.dtype] if value.ndim == 1 else value.dtypes
            array = value.to_numpy(float, na_value=np.nan) if all(each.kind in "biuf" for each in dtypes) else array
        if array.dtype.name.startswith(("bfloat", "float8")):  # JAX's
            array = array.astype(np.float32)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be read as a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, but is a {type(value).__name__} of {array.dtype}")
    single = array.dtype.kind == "f" and array.itemsize <= 4 and not isinstance(value, (list, tuple))
    return torch.from_numpy(np.require(array, np.float32 if single else np.float64, ["C", "W", "A", "E"]))


def as_points(value: Any, name: str = "x", *, batched: bool = False) -> Tensor:
    """Return (n, d), or (..., n, d) if `batched`."""
    points = as_real_tensor(value, name)
    if points.ndim == 0 or (points.ndim > 2 and not batched):
        expected, advice = "(..., n, d)" if batched else "(n, d)", EVENTS_ADVICE if points.ndim else ""
        raise ValueError(f"{name} must have shape {expected} or (n,), not {tuple(points.shape)}{advice}")
    if points.numel() == 0:
        raise ValueError(f"{name} is empty: its shape is {tuple(points.shape)}")
    return points[:, None] if points.ndim == 1 else points


def as_companion(value: Any, name: str, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An array that goes with `x`, in its dtype by default. A tensor must be on its device already."""
    if isinstance(value, Tensor) and (value := off_mps(value)).device != x.device:
        raise ValueError(f"{name} is on the device {value.device}, but x is on {x.device}")
    value, dtype = as_real_tensor(value, name), dtype or x.dtype
    return value if value.dtype == dtype and value.device == x.device else value.to(x.device, dtype)


def as_batch(tensor: Tensor, trailing: int = 2) -> Tensor:
    """The ops take exactly one batch dimension."""
    if tensor.ndim == trailing:
        return tensor.unsqueeze(0)
    return tensor.flatten(0, -trailing - 1)


def _plain(value: Any) -> Any:
    """The Python number in any library's scalar."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def as_number(value: Any, name: str) -> float:
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} is a plain number, which gets no gradient: detach the tensor")
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


def as_positive(value: Any, name: str) -> float:
    if (number := as_number(value, name)) <= 0:
        raise ValueError(f"{name} must be positive, not {value}")
    return number


def as_count(value: Any, name: str, least: int = 1) -> int:
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def as_level(alpha: Any) -> float:
    alpha = as_number(alpha, "alpha")
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie strictly between 0 and 1, not {alpha}")
    return alpha


def check_choice(value: Any, name: str, choices: tuple[Any, ...]) -> None:
    if not (value is None or isinstance(value, (str, bool))) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_generator(generator: Any) -> None:
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator or None, not {generator!r}")


def points_like(x: Tensor, value: Any, name: str) -> Tensor:
    """Other points of the same model. Those that have a shape are flattened."""
    points = as_companion(value, name, x)
    is_shaped = points.ndim > 2 and points.shape[1:].numel() == x.shape[1]
    points = as_points(points.flatten(1) if is_shaped else points, name)
    if points.shape[1] != x.shape[1]:
        raise ValueError(
            f"{name} has shape {tuple(points.shape)}, but x has shape {tuple(x.shape)}: their columns differ"
        )
    return points


def as_rows_of(value: Any, name: str, x: Tensor) -> Tensor:
    """Distinct indices of its rows."""
    rows, n = torch.as_tensor(value, device=x.device), len(x)
    if rows.dtype not in (torch.int32, torch.int64) or rows.ndim != 1 or not 0 <= rows.min() <= rows.max() < n:
        raise ValueError(f"{name} must be a count, or a non-empty list of integer rows from 0 to {n - 1}")
    return rows.unique()
