"""The launch layer: gives the compiled kernels their memory, and cuts their work into short launches.

The kernels trust their addresses and sizes. The ops have checked the shapes, and `_address` checks the rest.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stein_ext._backends.compact import CpuCompact, GpuCompact
from stein_ext._backends.problem import Problem, Pull, Sample
from stein_ext._backends.streams import Streams
from stein_ext._util.memory import check_fits
from stein_ext._util.packing import WORD_ROWS
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import blocks_of, cut
from stein_ext._util.windows import ROW_ALIGNMENT, TRIANGLE, Window, pairs_in


class Work(NamedTuple):
    per_coordinate: float
    fixed: float

    def at(self, d: int) -> float:
        return self.per_coordinate * d + self.fixed


# Work is counted in float32 operations. A launch is some tens of milliseconds of it, so that
# Ctrl-C is seen within a second even on the safe path.
_CPU_THREAD_WORK = 3e9
_GPU_WORK = 6e12
_TILE_WORK = Work(per_coordinate=6, fixed=60)  # of a pair, in the product form
_DIRECT_WORK = Work(per_coordinate=40, fixed=400)  # by direct differences
_PREPARING_WORK = 160  # of a point's coordinate
_PRECONDITIONING_WORK = 40  # of a point, for each entry of a dense preconditioner
_COLUMN_WORK = {"matvec": 2.0, "count_forms": 2.0, "sign_forms": 0.4}  # of a pair, for each column
# How many times dearer these are than a float32 product.
_GPU_DIRECT_COST, _GPU_COLUMN_COST = 4, 10
_PULLBACK_COST = 3
_CPU_FLOAT64_COST, _GPU_FLOAT64_COST = 2, 8
_PADDING = 128  # rows, at most, by which tiles overhang a sample or a band
_WIDEST_BAND_LAUNCH = 2**15  # sources
# Values in the workspace of a launch that takes many small problems.
_CPU_BATCH_VALUES, _GPU_BATCH_VALUES = 2**19, 2**25
# Per launch, to bound the scratch memory. On a GPU, a product's is a multiple of its output.
_MOST_COLUMNS = 2048
_MOST_GPU_PRODUCT_COLUMNS = 128
_MOST_GPU_SCRATCH = 2**29  # bytes, past which a launch is halved
_PLAIN = Pull()

Block = tuple[range, range]  # owners and sources


@dataclass
class Job:
    consumer: str
    owners: Sample
    sources: Sample
    out: Tensor
    operand: Tensor | None = None
    columns: int = 1
    window: Window | None = None  # or else the whole rectangle
    diagonal: Tensor | None = None
    pull: Pull = _PLAIN
    factor: Tensor | None = None  # as `_padded` returns it
    with_features: bool = True  # or else it works by differences alone
    ends: tuple[Sequence[int], Tensor] | None = None  # of the block sums' blocks, on the host and on the device

    @property
    def is_forms(self) -> bool:
        return self.consumer.endswith("forms")


def _halves(rows: range, multiple: int) -> tuple[range, range]:
    middle = math.ceil(len(rows) / (2 * multiple)) * multiple
    return rows[:middle], rows[middle:]


def card_share(card: Any) -> float:
    """Of an H100's launch. Most cards are slow in float64, on which a whole launch may fall back."""
    has_fast_float64 = card.minor == 0 and card.major in (8, 9, 10)
    return card.multi_processor_count / 132 * (1 if has_fast_float64 else 0.1)


class Launcher:
    def __init__(self, module: Any, kernels: Any, device: torch.device) -> None:
        assert (module.OWNER_ALIGNMENT, module.WORD_ROWS) == (ROW_ALIGNMENT, WORD_ROWS), "rebuild the native module"
        self._module, self._kernels, self._device = module, kernels, device
        self._on_gpu = kernels.name == "cuda"
        self._streams = Streams(module, device)
        self.compact = (GpuCompact if self._on_gpu else CpuCompact)(module, kernels, self._streams)
        self._card_share = card_share(torch.cuda.get_device_properties(device)) if self._streams.exist else 1

    def _run(self, problem: Problem, job: Job, progress: Progress) -> None:
        batch, n, m, d = problem.batch, job.owners.n, job.sources.n, job.owners.x.shape[2]
        context = self._streams.context()
        pair_work = self._pair_work(problem, job)
        work = (n + _PADDING) * (m + _PADDING) * pair_work
        is_small = batch * work < _CPU_THREAD_WORK / 2 and batch * (n + m + _PADDING) * d < _CPU_BATCH_VALUES
        if is_small and not self._on_gpu and job.columns <= _MOST_COLUMNS and job.window in (None, TRIANGLE):
            whole = self._job(job, (range(n), range(m)), 0, range(job.columns))
            self._kernels.run_at_once(self._problem(problem, job, range(batch), None), whole, context)
            progress.total += 1
            return progress.advance(1)
        # Small problems go many to a launch, while their workspace stays small.
        item_values = (max(n, m) + _PADDING) * (d + 4 + self._launch_columns(job) // 8)
        room = (_GPU_BATCH_VALUES if self._on_gpu else _CPU_BATCH_VALUES) // item_values
        blocks = {block: pairs_in(*block, job.window) for block in self._blocks(job, pair_work, context.threads)}
        progress.total += (units := batch * job.columns * sum(blocks.values()))
        is_long = units * pair_work > self._launch_columns(job) * self._launch_work(context.threads)
        with self._streams.on_device():
            for items in cut(batch, max(1, min(room, int(self._launch_work(context.threads) / work)))):
                native, memory = self._prepare(problem, job, items, context)
                self._launch_blocks(native, blocks, job, items, context, progress, is_long)
                del memory

    def _prepare(self, problem: Problem, job: Job, items: range, context: Any) -> tuple[Any, list[Tensor]]:
        """The native problem for these items, with its workspaces filled, and the tensors that it points into."""
        module, kernels = self._module, self._kernels
        x, d = problem.rows.x, problem.rows.x.shape[2]
        centre = x.new_empty(len(items), d)
        native, dense = (
            self._problem(problem, job, items, centre),
            problem.metric and problem.metric.precision.ndim == 2,
        )
        memory, point_work = [centre], d * (d * _PRECONDITIONING_WORK if dense else _PREPARING_WORK)
        step = self._owner_multiple(self._launch_work(context.threads) / (point_work * len(items)))
        for side, points in (module.Side.owners, native.owners), (module.Side.sources, native.sources):
            if (
                len(memory) == 2
                and job.sources is job.owners
                and (kernels.sides_share_workspace or not job.with_features)
            ):
                points.workspace = native.owners.workspace
                continue
            workspace, points.workspace = self._allocate(kernels.workspace_bytes(native, side))
            memory.append(workspace)
            for part in cut(points.n, step):
                kernels.prepare(native, side, self._range(part), context)
        return native, memory

    def _problem(self, problem: Problem, job: Job, items: range, centre: Tensor | None) -> Any:
        module, metric, first, x = self._module, problem.metric, items.start, problem.rows.x
        dense = metric is not None and metric.precision.ndim == 2
        return module.Problem(
            batch=len(items),
            d=x.shape[2],
            is_double=x.dtype == torch.float64,
            with_features=job.with_features,
            any_profile=job.consumer == "pullback" and job.pull.in_bandwidth,
            is_base=problem.is_base,
            profile=getattr(module.Profile, problem.profile.name),
            beta=problem.profile.beta,
            gain=problem.gain,
            stretch=problem.stretch,
            bandwidth=self._address(problem.bandwidth, first),
            centre=self._address(centre),
            metric=getattr(module.Metric, "dense" if dense else "diagonal" if metric else "identity"),
            precision=self._address(metric.precision) if metric else 0,
            whitener=self._address(metric.whitener) if metric else 0,
            owners=self._points(job.owners, first, job.diagonal),
            sources=self._points(job.sources, first, None),
        )

    def _points(self, sample: Sample, first: int, diagonal: Tensor | None) -> Any:
        return self._module.Points(
            n=sample.n,
            x=self._address(sample.x, first),
            score=self._address(sample.score, first),
            diagonal=self._address(diagonal, first),
        )

    def _range(self, part: range) -> Any:
        return self._module.Range(part.start, part.stop)

    def _launch_blocks(
        self,
        native: Any,
        blocks: dict[Block, int],
        job: Job,
        items: range,
        context: Any,
        progress: Progress,
        is_long: bool,
    ) -> None:
        for columns in cut(job.columns, math.ceil(job.columns / math.ceil(job.columns / self._launch_columns(job)))):
            for block, count in blocks.items():
                for launch, size in self._within_memory(native, job, block, items.start, columns, context):
                    self._launch(native, launch, context, size)
                if is_long:
                    self._streams.pause()
                progress.advance(len(items) * count * len(columns))

    def _within_memory(
        self, native: Any, job: Job, block: Block, item: int, columns: range, context: Any
    ) -> Iterator[tuple[Any, int]]:
        """Launches and their scratch sizes. On a GPU, a wide pullback stores something for each pair."""
        launch, (owners, sources) = self._job(job, block, item, columns), block
        size, step = self._kernels.scratch_bytes(native, launch, context), self._module.SOURCE_ALIGNMENT
        if not self._on_gpu or job.window is not None or size <= _MOST_GPU_SCRATCH or len(sources) <= step:
            yield launch, size
            return
        if len(owners) > max(ROW_ALIGNMENT, len(sources)):
            halves = [(half, sources) for half in _halves(owners, ROW_ALIGNMENT)]
        else:
            halves = [(owners, half) for half in _halves(sources, step)]
        for half in halves:
            yield from self._within_memory(native, job, half, item, columns, context)

    def _job(self, job: Job, block: Block, item: int, columns: range) -> Any:
        module, window, (owners, sources) = self._module, job.window or TRIANGLE, block
        if job.is_forms:
            operand, out = self._address(job.operand, 0, columns.start), self._address(job.out, item, columns.start)
        else:
            corner = (item, 0, columns.start) if job.consumer == "matvec" else (item,)
            operand, out = self._address(job.operand, *corner), self._address(job.out, *corner)
        launch = module.Job(
            consumer=getattr(module.Consumer, job.consumer),
            triangle=job.window is not None,
            lags=module.Range(window.least_lag, window.most_lag + 1),
            pull=module.PullOptions(
                dense=job.consumer == "pullback" and job.operand is not None and job.operand.ndim == 3,
                off_diagonal=job.pull.off_diagonal,
                owner_gradient=job.pull.row_gradient,
                source_gradient=job.pull.column_gradient,
            ),
            owners=module.Range(owners.start, owners.stop),
            sources=module.Range(sources.start, sources.stop),
            columns=len(columns),
            stride=job.columns,
            operand=operand,
            out=out,
            factor=self._address(job.factor, item),
        )
        if job.ends:
            ends, among = job.ends[0], [self._range(blocks_of(job.ends[0], points)) for points in block]
            launch.blocks = module.Blocks(len(ends), self._address(job.ends[1]), *among)
        return launch

    def _launch(self, native: Any, launch: Any, context: Any, scratch_bytes: int) -> None:
        scratch, launch.scratch = self._allocate(scratch_bytes)
        self._kernels.run(native, launch, context)
        del scratch

    def _blocks(self, job: Job, pair_work: float, threads: int) -> list[Block]:
        """Only the sources' ranges fix the order of the sums, so they ignore the threads."""
        pairs, (n, m), window = self._launch_work(2) / pair_work, (job.owners.n, job.sources.n), job.window
        width = max(self._module.SOURCE_ALIGNMENT, 2 ** int(math.log2(pairs / 4) / 2))
        height = self._owner_multiple(self._launch_work(threads) / pair_work / min(width, m))
        if window is None:
            return [(owners, sources) for sources in cut(m, width) for owners in cut(n, height)]
        if window.most_lag < width:  # a narrow band, which one launch can follow for a long way
            width = max(width, min(_WIDEST_BAND_LAUNCH, 2 ** int(math.log2(pairs / (window.most_lag + _PADDING)))))
            height = self._owner_multiple(3 * width)
        return [
            (owners, sources)
            for sources in cut(min(m, window.columns), width)
            for owners in cut(
                min(n, sources.stop + window.most_lag),
                height,
                max(window.first_row, self._owner_multiple(sources.start, 0)),
            )
        ]

    def _pair_work(self, problem: Problem, job: Job) -> float:
        d = problem.rows.x.shape[2]
        work = _TILE_WORK.at(d) if job.with_features else _DIRECT_WORK.at(d) * (_GPU_DIRECT_COST if self._on_gpu else 1)
        column_work = _COLUMN_WORK.get(job.consumer, 0) * (_GPU_COLUMN_COST if self._on_gpu else 1)
        work *= _PULLBACK_COST if job.with_features and job.consumer in ("witness", "pullback") else 1
        work += self._launch_columns(job) * column_work
        if problem.rows.x.dtype == torch.float32:
            return work
        return work * (_GPU_FLOAT64_COST if self._on_gpu else _CPU_FLOAT64_COST)

    def _launch_columns(self, job: Job) -> int:
        narrow = self._on_gpu and job.consumer == "matvec"
        return min(job.columns, _MOST_COLUMNS, _MOST_GPU_PRODUCT_COLUMNS if narrow else _MOST_COLUMNS)

    def _launch_work(self, threads: int) -> float:
        return _GPU_WORK * self._card_share if self._on_gpu else _CPU_THREAD_WORK * threads

    def _owner_multiple(self, count: float, least: int = 1) -> int:
        return max(least, int(count) // ROW_ALIGNMENT) * ROW_ALIGNMENT

    def _padded(self, factor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        if factor is None:
            return None
        return torch.nn.functional.pad(factor.to(dtype), (0, -factor.shape[1] % ROW_ALIGNMENT)).contiguous()

    def _zeros(self, *shape: int) -> Tensor:
        check_fits(8 * math.prod(shape), self._device, "the result", within_limits=True)
        return torch.zeros(shape, dtype=torch.float64, device=self._device)

    def _empty(self, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        check_fits(dtype.itemsize * math.prod(shape), self._device, "the workspace", within_limits=True)
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        if not self._streams.exist:
            self._module.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
        return tensor

    def _allocate(self, size: int) -> tuple[Tensor, int]:
        """Torch aligns to at least 64 bytes, which the kernels rely on."""
        memory = self._empty(torch.uint8, (max(size, 1),))
        return memory, memory.data_ptr()

    def _address(self, tensor: Tensor | None, *index: int) -> int:
        if tensor is None:
            return 0
        if tensor.device != self._device or not tensor.is_contiguous():
            raise ValueError(f"the native kernels need contiguous tensors on {self._device}")
        if not any(index):
            return tensor.data_ptr()
        offset = sum(i * math.prod(tensor.shape[axis + 1 :]) for axis, i in enumerate(index))
        return tensor.data_ptr() + offset * tensor.element_size()
