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
from stein_ext._util.windows import TRIANGLE
from stein_ext.distributed import _blocks
from stein_ext.distributed._shards import Ranks, Shards, own_device
from stein_ext.draws import Draws
from stein_ext.gof._edges import is_unbounded
from stein_ext.intake import checked
from stein_ext.intake.bounded import said_of
from stein_ext.kernels import Kernel, as_kernel
from stein_ext.kernels.base import Reference, rows_to_resolve

Facts = dict[str, Any]  # what all the ranks must agree on


class SharedSample:
    """The checked shards. `check_options` runs on each rank."""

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
        signed: bool = False,
    ) -> None:
        self.ranks, self._backend = Ranks(group), backend
        self._own: Draws | None = None
        reports = self.ranks.gather(lambda: self._check(*given, signed, _kernel_facts(kernel) | check_options()))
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

    def resolved(self, given: Any) -> Kernel:
        """Each rank resolves the kernel on the same rows, since one that holds a user's function may not pickle."""
        kernel = as_kernel(given)
        if not kernel._is_open():
            return kernel
        x = self.rows_of(self.x, rows_to_resolve(kernel, self.n, self.x.shape[1]))
        mean = self.everywhere(self.x.sum(0, True, dtype=torch.float64)).sum(0, True) / self.n
        return self.ranks.own(lambda: kernel._resolved(Reference(x, x.dtype, Run(self._backend), mean)))

    def rows_of(self, own: Tensor, picks: np.ndarray) -> Tensor:
        """A few rows of the whole array of which this rank has `own`, on the host."""
        rows = self.shards.rows
        return self.everywhere(own[picks[(picks >= rows.start) & (picks < rows.stop)] - rows.start])

    def whole(self) -> Draws:
        """On every rank. Shards without an axis of chains are the pieces of one chain."""
        own = self._own
        layout = own and (own.lengths, own._has_chain_axis, own.names, own.from_stan, is_unbounded(own))
        lengths, are_chains, names, from_stan, unbounded = zip(
            *filter(None, self.ranks.gather(lambda: layout)), strict=True
        )
        x, scores, *weights = next(self.shards.stream([[[range(self.n)]] * self.ranks.count]))
        return Draws(x, scores, names[0], any(from_stan), weights=weights[0] if weights else None)._with(
            lengths=sum(lengths, ()) if any(are_chains) else (self.n,), _is_unbounded=all(unbounded)
        )

    def _check(self, x: Any, score: Any, weights: Any, signed: bool, facts: Facts) -> tuple[int, Facts]:
        self.weights = None
        if hasattr(x, "__len__") and getattr(x, "ndim", None) != 0 and not len(x):
            self.x = as_real_tensor(x, "x").detach()
            return 0, facts
        self._own = draws = checked(x, score, Run(self._backend), unconstrains=True, weights=weights)
        self.x, self.scores = draws.rows, draws.scores
        facts["the scale"] = draws._space and said_of(draws._space.model)
        if draws.weights is not None:
            self.weights = draws.weights
            check_weights(self.weights[None], self.x[None], signed=signed)
        shape = {"x's columns": self.x.shape[1], "x's dtype": self.x.dtype, "x's device type": self.x.device.type}
        return len(self.x), facts | shape | {"whether there are weights": self.weights is not None}

    def everywhere(self, values: Tensor) -> Tensor:
        """All the ranks' `values`, end to end. Only for small ones."""
        return torch.cat([torch.from_numpy(part) for part in self.ranks.gather(lambda: values.cpu().numpy())])

    def sum_over_pairs(self, compute: Callable[..., Tensor]) -> Tensor:
        """Adds up compute(block, window, *arrays) over all the ranks' blocks, in float64."""
        steps = _blocks.schedule(self.n, self.ranks.count)
        wanted = [[block.ranges for block in step] for step in steps]
        stream = self.shards.stream(wanted)

        def own_sum() -> np.ndarray:
            value = np.zeros(())
            try:
                for step, arrays in zip(steps, stream, strict=True):
                    if len(arrays[0]):
                        block = step[self.ranks.rank]
                        value = value + compute(block, block.window(TRIANGLE), *arrays).cpu().numpy()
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
