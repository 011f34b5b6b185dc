"""The native backend: each of the twin's methods, as jobs for the compiled kernels."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stein_ext._backends.launcher import Job, Launcher, Work
from stein_ext._backends.problem import Call, Problem, Pull, RowGradients, Summand
from stein_ext._util.greedy import Columns
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import cut
from stein_ext._util.windows import ROW_ALIGNMENT, TRIANGLE, Window

# In the launcher's units of work. Thinning is bound by memory, and a step costs as much as so many rows.
_THINNING_WORK = Work(per_coordinate=100, fixed=400)
_THINNING_STEP_ROWS, _GPU_THINNING_COST = 10_000, 10
_RBM_UNIT_WORK = Work(per_coordinate=4, fixed=30)  # of a point and a hidden unit
_WAVE_WORK, _MOST_WAVE_SCRATCH = 40, 2**22  # of a row and a frequency, beyond their products; and in values
_PRODUCT_WORK = 8  # of a float64 multiply-add
_FEWEST_PRODUCT_ROWS = 64  # of a launch, over which packing the other factor is spread
_MOST_RBM_WEIGHTS = 2**22  # packed for one launch


class Native(Launcher):
    """The compiled kernels on one device. `Twin` documents the methods."""

    def serves(self, call: Call) -> bool:
        if self._on_gpu and call.operation in ("float64 product", "distances", "sift"):
            return False
        return not call.is_short_cut and call.operation != "paired"

    def row_sums(
        self, problem: Problem, weights: Tensor | None, progress: Progress, window: Window = TRIANGLE
    ) -> tuple[Tensor, Tensor]:
        rows = problem.rows
        lower, diagonal = self._zeros(problem.batch, rows.n), self._zeros(problem.batch, rows.n)
        operand = None if weights is None else weights.to(rows.x.dtype).contiguous()
        self._run(problem, Job("row_sums", rows, rows, lower, operand, window=window, diagonal=diagonal), progress)
        return lower, diagonal

    def block_sums(
        self,
        problem: Problem,
        weights: Tensor | None,
        ends: Sequence[int],
        progress: Progress,
        window: Window = TRIANGLE,
    ) -> Tensor:
        rows, sums = problem.rows, self._zeros(problem.batch, len(ends), len(ends))
        operand = None if weights is None else weights.to(rows.x.dtype).contiguous()
        both = ends, torch.from_numpy(np.array(ends, np.int64)).to(self._device)
        self._run(problem, Job("block_sums", rows, rows, sums, operand, window=window, ends=both), progress)
        return sums

    def forms(
        self,
        problem: Problem,
        multipliers: Tensor,
        progress: Progress,
        window: Window = TRIANGLE,
        factor: Tensor | None = None,
    ) -> Tensor:
        rows, draws = problem.rows, multipliers.shape[1]
        consumer = "sign_forms" if multipliers.dtype == torch.int32 else "count_forms"
        forms = self._zeros(len(rows.x), draws)
        if multipliers.data_ptr() % 4 or not multipliers.is_contiguous():
            multipliers = multipliers.clone(memory_format=torch.contiguous_format)
        job = Job(consumer, rows, rows, forms, multipliers, draws, window, factor=self._padded(factor, rows.x.dtype))
        self._run(problem, job, progress)
        return forms

    def matvec(self, problem: Problem, v: Tensor, progress: Progress) -> Tensor:
        product = self._zeros(len(v), problem.rows.n, v.shape[2])
        operand = v.to(problem.rows.x.dtype).contiguous()
        consumer = "row_sums" if v.shape[2] == 1 else "matvec"  # which keeps a single column in registers
        self._run(problem, Job(consumer, problem.rows, problem.columns, product, operand, v.shape[2]), progress)
        return product

    def dense(self, problem: Problem, separate: bool, progress: Progress) -> Tensor:
        shape = (problem.batch, *([5] if separate else []), problem.rows.n, problem.columns.n)
        matrix = self._empty(problem.rows.x.dtype, shape)
        # Owners lie along the vector lanes, so they are the matrix's columns.
        job = Job("terms" if separate else "gram", problem.columns, problem.rows, matrix, with_features=not separate)
        self._run(problem, job, progress)
        return matrix

    def witness(self, problem: Problem, progress: Progress, weights: Tensor | None = None) -> Tensor:
        batch, n, d = problem.rows.x.shape
        sums = self._zeros(batch, d, n)
        self._pull("witness", problem, sums, weights, Pull(), progress)
        return sums.mul_(problem.length).mT

    def pullback(self, problem: Problem, weights: Tensor | None, pull: Pull, progress: Progress) -> RowGradients:
        (batch, n, d), metric, length = problem.rows.x.shape, problem.metric, problem.length
        sums = self._zeros(batch, (3 if metric else 2) * d + 3, n)
        self._pull("pullback", problem, sums, weights, pull, progress)
        sums = sums.mT
        score, x, inner = sums[..., :d], sums[..., d : 2 * d], sums[..., -3 - d : -3]
        inner.addcmul_(sums[..., -1:] * length, problem.rows.score)
        if metric:
            x += metric.apply_in_order(metric.precision, inner)
        return RowGradients(x.div_(length), score.mul_(length), sums[..., -3], sums[..., -2])

    def _pull(
        self, consumer: str, problem: Problem, sums: Tensor, weights: Tensor | None, pull: Pull, progress: Progress
    ) -> None:
        dtype = problem.rows.x.dtype
        operand = None if weights is None else weights.to(dtype).contiguous()
        by_products = pull.row_gradient and pull.column_gradient and (dtype == torch.float32 or not self._on_gpu)
        job = Job(consumer, problem.rows, problem.columns, sums, operand, pull=pull, with_features=by_products)
        self._run(problem, job, progress)

    def thin(
        self, summands: Sequence[Summand], m: int, progress: Progress, features: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        context = self._streams.context()
        batch, n, d = summands[0].problem.rows.x.shape
        indices = torch.zeros(batch, m, dtype=torch.int64, device=self._device)
        objective = self._zeros(batch, n + -n % ROW_ALIGNMENT)
        objective[:, n:] = math.inf
        progress.total += m - 1
        with self._streams.on_device():
            prepared = [self._prepare_thinning(summand, objective[:, :n], context) for summand in summands]
            if features is not None:
                objective[0, :n] += torch.linalg.vector_norm(features, dim=0, dtype=torch.float64).square_()
            indices[:, 0] = objective.argmin(1)
            step_work = batch * (n + _THINNING_STEP_ROWS) * _THINNING_WORK.at(d)
            step_work *= _GPU_THINNING_COST if self._on_gpu else 1
            # Summands take turns at each step, and the last one's pick stands.
            is_alone = len(summands) == 1 and features is None
            at_once = max(1, int(self._launch_work(context.threads) / step_work)) if is_alone else 1
            for steps in cut(m, at_once, 1):
                if features is not None:
                    last = features.index_select(1, indices[0, steps.start - 1 : steps.start])
                    objective[:, :n].add_(last.T @ features, alpha=2)
                self._add_columns(prepared, indices, steps, objective, n, context)
                if steps.stop < m:
                    self._streams.pause()
                progress.advance(len(steps))
        return indices, objective[:, :n]

    def columns(self, summands: Sequence[Summand]) -> Columns:
        n, context = summands[0].problem.rows.n, self._streams.context()
        diagonal, indices = self._zeros(1, n), torch.zeros(1, 2, dtype=torch.int64, device=self._device)
        with self._streams.on_device():
            prepared = [self._prepare_thinning(summand, diagonal, context) for summand in summands]

        def column(row: int) -> Tensor:
            twice = self._zeros(1, n + -n % ROW_ALIGNMENT)
            with self._streams.on_device():
                self._add_columns(prepared, indices.fill_(row), range(1, 2), twice, n, context)
            return twice[0, :n].mul_(0.5)

        return Columns(diagonal[0], column)

    def _add_columns(
        self, prepared: list[Any], indices: Tensor, steps: range, objective: Tensor, n: int, context: Any
    ) -> None:
        """Each step adds twice the column of the index before it, and then picks its own."""
        for native, factor, _memory in prepared:
            launch = self._module.Job(
                consumer=self._module.Consumer.thinning,
                owners=self._module.Range(0, n),
                sources=self._range(steps),
                columns=indices.shape[1],
                stride=objective.shape[1],
                operand=self._address(indices),
                out=self._address(objective),
                factor=self._address(factor),
            )
            self._launch(native, launch, context, self._kernels.scratch_bytes(native, launch, context))

    def _prepare_thinning(self, summand: Summand, objective: Tensor, context: Any) -> tuple[Any, Tensor | None, Any]:
        """Also adds the summand's diagonal to the objective. The last result keeps the addresses in the first alive."""
        (problem, factor), diagonal = summand, self._zeros(*objective.shape)
        job = Job("thinning", problem.rows, problem.rows, objective, diagonal=diagonal, with_features=False)
        native, memory = self._prepare(problem, job, range(problem.batch), context)
        objective += diagonal if factor is None else diagonal.mul_(factor).mul_(factor)
        return native, self._padded(factor, torch.float64), (memory, problem)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        (batch, n, depth), m, context = a.shape, b.shape[2], self._streams.context()
        out = self._empty(torch.float64, (batch, n, m))

        def strided(matrix: Tensor, item: int, row: int) -> Any:
            item_step, row_step, column_step = matrix.stride()
            data = matrix.data_ptr() + (item * item_step + row * row_step) * matrix.element_size()
            return self._module.Strided(data=data, item_step=item_step, row_step=row_step, column_step=column_step)

        rows_at_once = max(1, int(self._launch_work(context.threads) / (_PRODUCT_WORK * depth * m)))
        for items in cut(batch, max(1, rows_at_once // n)):
            for rows in cut(n, max(_FEWEST_PRODUCT_ROWS, rows_at_once)):
                job = self._module.ProductJob(
                    batch=len(items),
                    n=len(rows),
                    depth=depth,
                    m=m,
                    a=strided(a, items.start, rows.start),
                    b=strided(b, items.start, 0),
                    out=strided(out, items.start, rows.start),
                )
                self._kernels.product(job, context)
        return out

    def squared_distances(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        batch, n, d = x.shape
        columns = self._zeros(x.numel() + self._module.DISTANCE_PADDING)
        columns[: x.numel()].view(batch, d, n).copy_(x.mT)
        squares = self._empty(dtype, (batch, n * (n - 1) // 2))
        job = self._module.DistanceJob(
            batch=batch,
            n=n,
            d=d,
            is_double=dtype == torch.float64,
            columns=self._address(columns),
            out=self._address(squares),
        )
        self._kernels.distances(job, self._streams.context())
        return squares

    def sift(self, values: np.ndarray, low: float, high: float) -> tuple[int, np.ndarray]:
        values, places, below = np.ascontiguousarray(values), np.empty(len(values), np.int64), np.empty((), np.int64)
        job = self._module.SiftJob(
            count=len(values),
            is_double=values.dtype == np.float64,
            low=low,
            high=high,
            values=values.ctypes.data,
            places=places.ctypes.data,
            below=below.ctypes.data,
        )
        inside = self._kernels.sift(job)
        return int(below), places[:inside]

    def fourier_sums(self, x: Tensor, values: Tensor, frequencies: Tensor) -> Tensor:
        (batch, n, d), columns, module = x.shape, values.shape[2], self._module
        padded = torch.nn.functional.pad(frequencies.mT, (0, -frequencies.shape[1] % module.FREQUENCY_ALIGNMENT))
        x, values, padded, count = x.contiguous(), values.contiguous(), padded.contiguous(), padded.shape[2]
        sums, context = self._zeros(batch, 2, columns, count), self._streams.context()
        ranges = self._launch_work(context.threads) / (module.FOURIER_ROWS * count * (2 * d + 4 * columns + _WAVE_WORK))
        room = _MOST_WAVE_SCRATCH * (8 if self._on_gpu else 1) // sums[0].numel()
        ranges = max(1, min(int(ranges), room, -(-n // module.FOURIER_ROWS)))
        scratch = self._empty(torch.float64, (ranges, *sums.shape[1:]))
        with self._streams.on_device():
            for item, rows in itertools.product(range(batch), cut(n, ranges * module.FOURIER_ROWS)):
                job = module.FourierJob(
                    n=len(rows),
                    d=d,
                    columns=columns,
                    count=count,
                    is_double=x.dtype == torch.float64,
                    x=self._address(x, item, rows.start),
                    values=self._address(values, item, rows.start),
                    frequencies=self._address(padded, item),
                    out=self._address(sums, item),
                    scratch=self._address(scratch),
                )
                self._kernels.fourier_sums(job, context)
        return sums[..., : frequencies.shape[1]].mT.clone(memory_format=torch.contiguous_format)

    def rbm_score(self, x: Tensor, weight: Tensor, b: Tensor, c: Tensor, coupling: float) -> Tensor:
        (batch, n, d), hidden = x.shape, weight.shape[2]
        score = self._empty(x.dtype, x.shape)
        shared = x.stride(0) == 0
        x, weight, b, c = (tensor.contiguous() for tensor in (x[:1] if shared else x, weight, b, c))
        context = self._streams.context()
        points = max(1, int(self._launch_work(context.threads) / (hidden * _RBM_UNIT_WORK.at(d))))
        with self._streams.on_device():
            for items in cut(batch, max(1, min(points // n, _MOST_RBM_WEIGHTS // (d * hidden)))):
                first = items.start
                for rows in cut(n, points):
                    job = self._module.RbmJob(
                        batch=len(items),
                        n=len(rows),
                        d=d,
                        hidden=hidden,
                        is_double=x.dtype == torch.float64,
                        coupling=coupling,
                        x=self._address(x, 0 if shared else first, rows.start),
                        x_step=0 if shared else n * d,
                        weight=self._address(weight, first),
                        visible_bias=self._address(b, first),
                        hidden_bias=self._address(c, first),
                        out=self._address(score, first, rows.start),
                        out_step=n * d,
                    )
                    scratch, job.scratch = self._allocate(self._kernels.rbm_scratch_bytes(job, context))
                    self._kernels.rbm_score(job, context)
                    del scratch
        return score
