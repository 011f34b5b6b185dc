"""What was compiled, and what is in use."""

from dataclasses import dataclass, fields

import torch

from stein_ext._backends import loader
from stein_ext._backends.planning import describe_gpu, why_not_native
from stein_ext._util import openmp
from stein_ext._version import __version__


@dataclass(frozen=True)
class Info:
    """The build and the machine. It prints as a table."""

    version: str
    torch: str
    native: bool  # whether CPU tensors run on the compiled kernels
    build: str  # the compiler, or why there is no native module
    instruction_set: str | None
    available_instruction_sets: tuple[str, ...]
    threads: int
    cuda_available: bool  # whether CUDA tensors run on the compiled kernels
    cuda_build: str
    cuda: str  # the card in use, or why none is

    def __str__(self) -> str:
        values = {field.name.replace("_", " "): getattr(self, field.name) for field in fields(self)}
        return "\n".join(
            f"{name:<27} {', '.join(value) if isinstance(value, tuple) else value}" for name, value in values.items()
        )


def info() -> Info:
    """Report the build, the instruction set in use, the threads and the state of CUDA.

    >>> info().threads == torch.get_num_threads()
    True
    """
    module, failure = loader.native_module()
    cuda_available, cuda = _cuda_state()
    team = "with torch's OpenMP threads" if openmp.entry_points() else "without OpenMP, which this torch lacks"
    return Info(
        version=__version__,
        torch=str(torch.__version__),
        native=module is not None,
        build=failure if module is None else f"C++ {module.COMPILER}, {team}",
        instruction_set=None if module is None else loader.cpu_kernels().name,
        available_instruction_sets=tuple(loader.instruction_sets()),
        threads=torch.get_num_threads() if module is None else openmp.threads(),
        cuda_available=cuda_available,
        cuda_build="none" if module is None or module.cuda_backend() is None else module.CUDA_BUILD,
        cuda=cuda,
    )


def _cuda_state() -> tuple[bool, str]:
    if not torch.cuda.is_available():
        cause = "this torch is a CPU-only build" if torch.version.cuda is None else "torch finds no GPU or driver"
        return False, f"not in use: {'; '.join(filter(None, [cause, loader.why_no_cuda()]))}"
    device = torch.device("cuda", torch.cuda.current_device())
    reason = why_not_native(device)
    return not reason, f"not in use: {reason}" if reason else describe_gpu(device)
