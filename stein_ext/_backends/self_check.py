"""The CUDA kernels may meet a card that they have never run on, so they prove themselves first."""

from collections.abc import Iterator

import torch
from torch import Tensor

from stein_ext._backends.native import Native
from stein_ext._backends.problem import Problem, Pull, Sample, Summand
from stein_ext._backends.twin import Twin
from stein_ext._util.progress import Progress


def _results(backend: Native | Twin, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    quiet = Progress("", False)
    n, d, hidden = 70, 19, 5  # ragged, and deep enough for each kind of tensor-core step

    def normal(*shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device="cpu").to(device)

    for dtype, profile in (torch.float32, "rbf"), (torch.float32, "imq"), (torch.float64, "imq"):
        sample = Sample(normal(1, n, d, dtype=dtype), normal(1, n, d, dtype=dtype))
        bandwidth = torch.full((1,), 6.0, dtype=torch.float64, device=device)
        problem = Problem(sample, sample, bandwidth, profile, -0.5, 1.0, 1.0, None)
        factor = normal(1, n, dtype=torch.float64).sigmoid()
        signs = (normal(3, 4, dtype=torch.float64) * 1e15).long().int()
        yield f"{profile} row sums in {dtype}", backend.row_sums(problem, None, quiet)[0]
        yield f"{profile} bootstrap in {dtype}", backend.forms(problem, signs, quiet)
        yield f"{profile} tilted bootstrap in {dtype}", backend.forms(problem, signs, quiet, factor=factor)
        yield f"{profile} gradient in {dtype}", backend.pullback(problem, None, Pull(), quiet).x
        yield f"{profile} witness in {dtype}", backend.witness(problem, quiet)
        yield f"{profile} thinning in {dtype}", backend.thin([Summand(problem, factor)], 3, quiet)[1]
        parameters = (normal(*shape, dtype=dtype) for shape in ((1, d, hidden), (1, d), (1, hidden)))
        yield (
            f"RBM score in {dtype}",
            backend.rbm_score(sample.x, next(parameters), next(parameters), next(parameters), 0.5),
        )


def find_fault(native: Native, device: torch.device) -> str:
    """What is wrong with the kernels on this device; empty if they agree with the torch twin."""
    try:
        pairs = zip(_results(native, device), _results(Twin(), torch.device("cpu")), strict=True)
        for (name, got), (_, expected) in pairs:
            error = float((got.cpu() - expected).abs().max() / expected.abs().max())
            if not error < (1e-4 if "float32" in name else 1e-9):
                return f"the {name} differed from the torch backend by {error:.1e} in a self-check"
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels
    except RuntimeError as error:
        return f"the kernels could not run: {error}"
    return ""
