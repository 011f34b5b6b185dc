"""Which engine takes a call."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from stein_ext._backends import loader, self_check
from stein_ext._backends.native import Native
from stein_ext._backends.problem import Call
from stein_ext._backends.self_check import Family
from stein_ext._backends.twin import Twin
from stein_ext._util.warn import BackendWarning, warn

# The compiled engines of a device, the fastest first. Each has `serves(call)`, and the methods for what it serves.
ENGINES: dict[str, Callable[[Native], Any]] = {
    "the compact routine": lambda native: native.compact,
    "the tiles": lambda native: native,
}
_TWIN, _FIRST = Twin(), Family()  # the latter shows whether a GPU's kernels run at all
_CPU = torch.device("cpu")
_warned: set[str] = set()


def plan(call: Call) -> Any:
    """The first engine that serves the call. That is the twin if no other does, and None for a short cut."""
    if call.backend not in ("auto", "native", "torch"):
        raise ValueError(f"backend must be one of 'auto', 'native', 'torch', not {call.backend!r}")
    device = call.device
    on_cpu = device == _CPU  # the usual case, where a small call has little time
    if call.backend != "torch" and call.profile.name:
        objection = loader.native_module()[1] if on_cpu else why_not_native(device)
        if not objection or _accepts(call, objection):
            native = _native(device)
            for engine_of in ENGINES.values():
                if (engine := engine_of(native)).serves(call) and (
                    on_cpu or device.type != "cuda" or _accepts(call, _gpu_fault(device.index, Family.of(call)))
                ):
                    return engine
    return None if call.is_short_cut else call.profile.twin or _TWIN


def why_not_native(device: torch.device) -> str:
    """Empty where the compiled kernels serve the device."""
    if device.type == "cpu":
        return loader.native_module()[1]
    if device.type == "cuda" and torch.version.hip is None:
        index = torch.cuda.current_device() if device.index is None else device.index
        return loader.why_no_cuda() or _gpu_fault(index, _FIRST)
    return f"there are no native kernels for the device {device}"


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


def _accepts(call: Call, objection: str) -> bool:
    if objection and call.backend == "native":
        raise RuntimeError(f"backend='native' is not available: {objection}")
    if objection and objection not in _warned:
        _warned.add(objection)
        warn(f"stein_ext is using its slower torch backend, because {objection}", BackendWarning)
    return not objection
