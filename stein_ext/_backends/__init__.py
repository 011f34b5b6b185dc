"""Chooses between the native kernels and their torch twin."""

from functools import cache
from typing import Any

import torch

from stein_ext._backends import loader, self_check
from stein_ext._backends.native import Native
from stein_ext._backends.proven import Proven
from stein_ext._backends.self_check import Family
from stein_ext._backends.twin import Twin
from stein_ext._util.warn import BackendWarning, warn

Backend = Native | Proven | Twin
_FIRST = Family()  # which shows whether the kernels run at all
_warned: set[str] = set()


def describe_gpu(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})"


def _native(device: torch.device) -> Native:
    return _launcher(None if device.type == "cuda" else loader.cpu_kernels(), device)


@cache
def _launcher(cpu_kernels: Any, device: torch.device) -> Native:
    module, _ = loader.native_module()
    return Native(module, cpu_kernels or module.cuda_backend(), device)


@cache
def _gpu_fault(index: int, family: Family) -> str:
    device = torch.device("cuda", index)
    fault = self_check.find_fault(_native(device), device, family)
    return fault and f"on {describe_gpu(device)}, {fault} (built with {loader.native_module()[0].CUDA_BUILD})"


@cache
def _proven(name: str, device: torch.device) -> Proven:
    return Proven(_native(device), lambda family: _accepts(name, _gpu_fault(device.index, family)))


def _accepts(name: str, objection: str) -> bool:
    if objection and name == "native":
        raise RuntimeError(f"backend='native' is not available: {objection}")
    if objection and objection not in _warned:
        _warned.add(objection)
        warn(f"stein_ext is using its slower torch backend, because {objection}", BackendWarning)
    return not objection


def why_not_native(device: torch.device) -> str:
    """Empty where the compiled kernels serve the device."""
    if device.type == "cpu":
        return loader.native_module()[1]
    if device.type == "cuda" and torch.version.hip is None:
        return loader.why_no_cuda() or _gpu_fault(
            torch.cuda.current_device() if device.index is None else device.index, _FIRST
        )
    return f"there are no native kernels for the device {device}"


def select(name: str, device: torch.device) -> Backend:
    if name == "torch":
        return Twin()
    if name not in ("auto", "native"):
        raise ValueError(f"backend must be one of 'auto', 'native', 'torch', not {name!r}")
    if not _accepts(name, why_not_native(device)):
        return Twin()
    return _proven(name, device) if device.type == "cuda" else _native(device)
