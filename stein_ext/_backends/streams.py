"""Where the compiled kernels run: on torch's threads, or on its current stream."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch

from stein_ext._util import openmp, waits

_ANYWHERE = nullcontext()
# The public way takes longer than a small kernel does.
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)


@cache
def _host_context(module: Any, threads: int) -> Any:
    return module.Context(threads=threads, **openmp.entry_points())


class Streams:
    def __init__(self, module: Any, device: torch.device) -> None:
        self._module, self._index = module, device.index
        self.exist = device.type == "cuda"  # the tests also run the CUDA kernels on the host

    def context(self) -> Any:
        if self.exist:
            return self._module.Context(threads=1, device=self._index, stream=_raw_stream(self._index))
        return _host_context(self._module, openmp.threads())

    def on_device(self) -> AbstractContextManager[Any]:
        is_elsewhere = self.exist and torch.cuda.current_device() != self._index
        return torch.cuda.device(self._index) if is_elsewhere else _ANYWHERE

    def pause(self) -> None:
        """Between the launches of a long call, since queued ones could be neither counted nor stopped."""
        waits.settle()
        if self.exist and waits.checks_finite():
            torch.cuda.current_stream(self._index).synchronize()
