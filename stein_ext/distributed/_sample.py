"""The ranks' shards as one checked sample, with one kernel."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.checks import check_weights
from stein_ext._util.inputs import as_real_tensor
from stein_ext._util.run import BackendName, Run
from stein_ext._util.spacing import MEDIAN_POINTS, evenly_spaced, reference_rows
from stein_ext._util.windows import TRIANGLE, Window
from stein_ext.distributed import _blocks
from stein_ext.distributed._shards import Ranks, Shards, own_device
from stein_ext.intake import checked, refuse_weights
from stein_ext.kernels import Kernel, Whitened, as_kernel
from stein_ext.kernels.base import Reference
from stein_ext.kernels.default import choose_kernel, resolve_kernel

Facts = dict[str, Any]  # what all the ranks must agree on


class SharedSample:
    """The checked shards, and the kernel resolved on all of them. `check_options` runs on each rank."""

    x: Tensor
    scores: Tensor
    weights: Tensor | None

    def __init__(
        self,
        given: tuple[Any, Any, Any],
        kernel: Any,
        check_options: Callable[[], Facts],
        group: Any,
        backend: BackendName,
        *,
        is_test: bool = False,
        signed: bool = False,
    ) -> None:
        self.ranks, self._backend = Ranks(group), backend
        named = {"whether a kernel is named": kernel is not None} if is_test else {}
        reports = self.ranks.gather(
            lambda: self._check(*given, is_test, signed, _kernel_facts(kernel) | named | check_options())
        )
        sizes, self.facts = [size for size, _ in reports], _agreed([facts for _, facts in reports])
        if not any(sizes):
            raise ValueError("x is empty on every rank")
        if not sizes[self.ranks.rank]:
            # On the others' type of device, or it would wait for them on another transport.
            kind, shape = self.facts["x's device type"], (0, self.facts["x's columns"])
            device = self.x.device if self.x.device.type == kind else own_device(kind)
            self.x = self.scores = torch.empty(shape, dtype=self.facts["x's dtype"], device=device)
            self.weights = self.x.new_empty(0, dtype=torch.float64) if self.facts["whether there are weights"] else None
        arrays = [self.x, self.scores] if self.weights is None else [self.x, self.scores, self.weights]
        self.shards = Shards(self.ranks, arrays, sizes)
        self.n = self.shards.n
        self.kernel = self._resolved(kernel, is_test)

    def _resolved(self, given: Any, is_test: bool) -> Kernel:
        """Each rank resolves the kernel on the same rows, since one that holds a user's function may not pickle."""
        kernel, (n, d) = as_kernel(given), (self.n, self.x.shape[1])
        if not (is_test or kernel._is_open()):
            return kernel
        estimates = is_test or any(isinstance(each, Whitened) for each in kernel._tree())
        picks, rows = reference_rows(n, d) if estimates else evenly_spaced(n, MEDIAN_POINTS), self.shards.rows
        own = picks[(picks >= rows.start) & (picks < rows.stop)] - rows.start
        mean = self.everywhere(self.x.sum(0, True, dtype=torch.float64)).sum(0, True) / n
        reference = Reference(self.everywhere(self.x[own]), self.x.dtype, Run(self._backend), mean)
        scores, resolved = self.everywhere(self.scores[own]) if is_test else None, []

        def resolve() -> None:
            if scores is None:
                resolved.append(kernel._resolved(reference))
            else:
                resolved.append(resolve_kernel(choose_kernel(given, reference, scores), reference))

        self.ranks.gather(resolve)
        return resolved[0]

    def _check(self, x: Any, score: Any, weights: Any, is_test: bool, signed: bool, facts: Facts) -> tuple[int, Facts]:
        self.weights = None
        if hasattr(x, "__len__") and getattr(x, "ndim", None) != 0 and not len(x):
            self.x = as_real_tensor(x, "x").detach()
            return 0, facts
        draws = checked(x, score, Run(self._backend), weights=weights)
        self.x, self.scores = draws.rows, draws.scores
        if is_test:
            refuse_weights(draws, "this test")
            if len(set(draws.lengths)) > 1:
                lengths = ", ".join(map(str, draws.lengths))
                raise ValueError(f"the chains must have one length, but have {lengths} draws")
            facts["the length of the chains"] = draws.lengths[0] if draws._has_chain_axis else None
        elif draws.weights is not None:
            self.weights = draws.weights
            check_weights(self.weights[None], self.x[None], signed=signed)
        shape = {"x's columns": self.x.shape[1], "x's dtype": self.x.dtype, "x's device type": self.x.device.type}
        return len(self.x), facts | shape | {"whether there are weights": self.weights is not None}

    def everywhere(self, values: Tensor) -> Tensor:
        """All the ranks' `values`, end to end. Only for small ones."""
        return torch.cat([torch.from_numpy(part) for part in self.ranks.gather(lambda: values.cpu().numpy())])

    def sum_over_pairs(self, compute: Callable[..., Tensor], lags: Window = TRIANGLE) -> Tensor:
        """Adds up compute(block, window, *arrays) over all the ranks' blocks, in float64."""
        steps = _blocks.schedule(self.n, self.ranks.count)
        wanted = [[block.ranges if block.ranges and block.window(lags) else [] for block in step] for step in steps]
        stream = self.shards.stream(wanted)

        def own_sum() -> np.ndarray:
            value = np.zeros(())
            try:
                for step, arrays in zip(steps, stream, strict=True):
                    if len(arrays[0]):
                        block = step[self.ranks.rank]
                        value = value + compute(block, block.window(lags), *arrays).cpu().numpy()
            finally:
                for _ in stream:  # the other ranks still need this one's rows
                    pass
            return value

        return torch.as_tensor(sum(self.ranks.gather(own_sum)), device=self.x.device)


def _kernel_facts(given: Any) -> Facts:
    def listed(value: Any) -> Any:
        return value.tolist() if isinstance(value, Tensor) else value

    kernel, checksum = as_kernel(given), hashlib.sha256()
    for each in kernel._tree():
        for name, value in vars(each).items():
            if isinstance(value, Tensor) and name != "bandwidth":
                checksum.update(value.detach().cpu().numpy().tobytes())
    return {
        "the kernel": repr(kernel.with_bandwidth("median")),
        "the bandwidth": [listed(each.bandwidth) for each in kernel._tree() if not each._inner()],
        "the checksum of the kernel's arrays": checksum.hexdigest()[:16],
    }


def _agreed(each: list[Facts]) -> Facts:
    first: dict[str, tuple[int, Any]] = {}
    for rank, facts in enumerate(each):
        for name, value in facts.items():
            source, known = first.setdefault(name, (rank, value))
            if value != known:
                raise ValueError(f"the ranks differ in {name}: {known} on rank {source}, but {value} on rank {rank}")
    return {name: value for name, (_, value) in first.items()}
