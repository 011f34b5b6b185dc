"""torch's own OpenMP runtime, which the CPU kernels borrow, so that a process never holds two."""

import ctypes
import os
from functools import cache, partial

import torch

_SOFT_PAUSE = 1


@cache
def _torch_libraries() -> ctypes.CDLL:
    """A look-up here goes on through the libraries that torch links."""
    return ctypes.CDLL(torch._C.__file__)


@cache
def entry_points() -> dict[str, int]:
    """The addresses for a native `Context`, or none if torch has no OpenMP. LLVM's and Intel's export GNU's names."""
    names = {"parallel": "GOMP_parallel", "thread_number": "omp_get_thread_num"}
    if not all(hasattr(_torch_libraries(), name) for name in names.values()):
        return {}
    return {
        field: ctypes.cast(getattr(_torch_libraries(), name), ctypes.c_void_p).value or 0
        for field, name in names.items()
    }


def threads() -> int:
    return torch.get_num_threads() if entry_points() else 1


def survive_forks() -> None:
    """A forked child has none of its parent's threads, but GNU's runtime would wait for them for ever."""
    runtime = _torch_libraries()
    if not entry_points() or hasattr(runtime, "__kmpc_fork_call"):  # LLVM's and Intel's look after themselves
        return
    if hasattr(runtime, "omp_pause_resource_all"):  # both processes then start new threads
        os.register_at_fork(before=partial(runtime.omp_pause_resource_all, _SOFT_PAUSE))
    else:
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
