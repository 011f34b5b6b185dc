"""A sample whose rows are spread over the ranks of a process group, and the messages between them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

_Value = TypeVar("_Value")


class Ranks:
    def __init__(self, group: Any) -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise RuntimeError("there is no process group: call torch.distributed.init_process_group first")
        self.group: Any = dist.group.WORLD if group is None else group
        self.rank, self.count = dist.get_rank(self.group), dist.get_world_size(self.group)
        if self.rank < 0:
            raise ValueError("this process is not a member of group")

    def gather(self, compute: Callable[[], _Value]) -> list[_Value]:
        """Every rank's result. If one fails, all raise, so that none waits for a message that never comes."""
        outcomes: list[Any] = [None] * self.count
        try:
            value = compute()
        except Exception as error:
            # Its own class may not be importable on the other ranks.
            kind = next(base for base in type(error).__mro__ if base.__module__.startswith(("builtins", "stein_ext")))
            dist.all_gather_object(outcomes, (None, kind, str(error)), self.group)
            raise
        dist.all_gather_object(outcomes, (value, None, ""), self.group)
        for rank, (_, kind, message) in enumerate(outcomes):
            if kind:
                raise kind(f"on rank {rank}: {message}")
        return [outcome[0] for outcome in outcomes]

    def own(self, compute: Callable[[], _Value]) -> _Value:
        """This rank's result, which does not travel. If one fails, all raise."""
        results = list[_Value]()
        self.gather(lambda: results.append(compute()))
        return results[0]

    def message_device(self, device: torch.device) -> torch.device:
        """The same type of device on every rank whose points are on this type."""
        config = str(dist.get_backend_config(self.group))
        transports = dict(entry.split(":") for entry in config.split(","))
        # Gloo lists CUDA, but cannot send from it.
        if transports.get(device.type) not in (None, "gloo"):
            return device
        return torch.device("cpu") if "cpu" in transports else own_device(next(iter(transports)))


def own_device(kind: str) -> torch.device:
    """This rank's device of a type."""
    return torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _within(part: range, whole: range) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)


class Shards:
    """`arrays` are this rank's rows of each array, and `sizes` every rank's count of rows."""

    def __init__(self, ranks: Ranks, arrays: Sequence[Tensor], sizes: Sequence[int]) -> None:
        self.ranks, self.device, self.n = ranks, arrays[0].device, sum(sizes)
        self._arrays = [array.to(ranks.message_device(self.device)).contiguous() for array in arrays]
        self._held = [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]
        self.rows = self._held[ranks.rank]

    def stream(self, steps: Sequence[Sequence[Sequence[range]]]) -> Iterator[list[Tensor]]:
        """For each step, the arrays on the ranges `step[rank]`, end to end. One step travels while another is used."""
        arriving = self._request(steps[0])
        for following in [*steps[1:], None]:
            arrays, requests = arriving
            for request in requests:
                request.wait()
            if following is not None:
                arriving = self._request(following)
            yield [array.to(self.device) for array in arrays]

    def _request(self, wanted: Sequence[Sequence[range]]) -> tuple[list[Tensor], list[Any]]:
        me, group, messages = self.ranks.rank, self.ranks.group, []

        def post(operation: Any, tensor: Tensor, rank: int) -> None:
            messages.append(dist.P2POp(operation, tensor, dist.get_global_rank(group, rank), group))

        sizes = [len(rows) for rows in wanted[me]]
        results = [array.new_empty(sum(sizes), *array.shape[1:]) for array in self._arrays]
        for array, result in zip(self._arrays, results, strict=True):
            for rank, held in enumerate(self._held):
                for rows, target in zip(wanted[me], result.split(sizes), strict=True):
                    if (part := _overlap(rows, held)) and rank == me:
                        target[_within(part, rows)] = array[_within(part, held)]
                    elif part:
                        post(dist.irecv, target[_within(part, rows)], rank)
                for rows in wanted[rank]:
                    if (part := _overlap(rows, self.rows)) and rank != me:
                        post(dist.isend, array[_within(part, self.rows)], rank)
        return results, dist.batch_isend_irecv(messages) if messages else []
