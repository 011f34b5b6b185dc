"""A forked child has none of its parent's threads, but GNU OpenMP would wait for them for ever."""

import ctypes
import os
from functools import partial
from pathlib import Path

import torch

_SOFT_PAUSE = 1


def survive_forks() -> None:
    maps = Path("/proc/self/maps")
    if not maps.exists():  # LLVM's OpenMP, as on macOS, looks after itself
        return
    for path in {line.split(maxsplit=5)[-1] for line in maps.read_text().splitlines() if "/libgomp" in line}:
        library = ctypes.CDLL(path)
        if hasattr(library, "omp_pause_resource_all"):  # both processes then start new threads
            os.register_at_fork(before=partial(library.omp_pause_resource_all, _SOFT_PAUSE))
        else:
            os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
