"""Finds the compiled module and its kernels, or the reason why there are none."""

import os
from functools import cache
from pathlib import Path
from typing import Any

_ISA_VARIABLE = "STEIN_EXT_ISA"


@cache
def native_module() -> tuple[Any, str]:
    try:
        import _stein_ext_native
    except ImportError as error:
        note = Path(__file__).parents[1] / "_build_failure.txt"
        if note.exists():
            return None, f"the native module failed to build: {note.read_text(encoding='utf-8')}"
        return None, f"the native module cannot be imported: {error}"
    return _stein_ext_native, ""


@cache
def instruction_sets() -> dict[str, Any]:
    """The CPU kernels that this processor can run, the fastest first."""
    module, _ = native_module()
    return {} if module is None else {kernels.name: kernels for kernels in module.cpu_backends()}


def cpu_kernels() -> Any:
    available = instruction_sets()
    name = os.environ.get(_ISA_VARIABLE) or next(iter(available))
    if name not in available:
        raise ValueError(f"{_ISA_VARIABLE} is {name!r}, but this machine can run only: {', '.join(available)}")
    return available[name]


def why_no_cuda() -> str:
    module, failure = native_module()
    if module is not None and module.cuda_backend() is None:
        return f"stein_ext has no CUDA kernels: {module.CUDA_BUILD}"
    return failure
