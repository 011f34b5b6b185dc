"""The ops on the whole matrix of u between two samples."""

from typing import Any

from torch import Tensor

from stein_ext._backends.planning import plan
from stein_ext._backends.problem import Problem
from stein_ext._ops.checks import checked_product, make_problem, without_overflow
from stein_ext._ops.compact import compactly
from stein_ext._ops.gradients import gram_gradients, matvec_gradients
from stein_ext._ops.library import OPTIONS, SAMPLES, KernelArguments, Op, define
from stein_ext._util.memory import check_fits
from stein_ext._util.run import Run


def _of_few_rows(
    goal: str, x: Tensor, score: Tensor, y: Any, score_y: Any, kernel: KernelArguments, run: Run, v: Any = None
) -> Tensor | None:
    if y is None or score_y is None:
        return None
    return compactly(goal, x, score, kernel, run, at=y, at_score=score_y, operand=v)


def _define_dense(name: str, layers: tuple[int, ...]) -> Op:
    def fake(x: Tensor, score: Tensor, y: Tensor | None, *_: Any) -> Tensor:
        return x.new_empty(x.shape[0], *layers, x.shape[1], (x if y is None else y).shape[1])

    def implementation(
        x: Tensor,
        score: Tensor,
        y: Tensor | None,
        score_y: Tensor | None,
        kernel: KernelArguments,
        run: Run,
    ) -> Tensor:
        if not layers and (matrix := _of_few_rows("gram", x, score, y, score_y, kernel, run)) is not None:
            return matrix
        problem = make_problem(x, score, kernel, run, y, score_y)

        def compute(problem: Problem) -> Tensor:
            n, m = problem.rows.n, problem.columns.n
            size = len(x) * max(layers, default=1) * n * m * problem.rows.x.element_size()
            check_fits(size, x.device, f"{name} of {n} × {m}", "; stein_matvec and ksd never form the matrix")
            with run.bar(name) as bar:
                return plan(problem.call("terms" if layers else "matrix", run.backend)).dense(
                    problem, bool(layers), bar
                )

        return without_overflow(compute, problem, x.dtype)

    return define(f"{name}({SAMPLES}, {OPTIONS})", fake=fake, backward=None if layers else gram_gradients)(
        implementation
    )


stein_gram = _define_dense("stein_gram", ())  # (batch, n, m)
stein_terms = _define_dense("stein_terms", (5,))  # (batch, 5, n, m)


@define(
    f"stein_matvec(Tensor v, {SAMPLES}, {OPTIONS})",
    fake=lambda v, x, *_: x.new_empty(*x.shape[:2], v.shape[2]),
    backward=matvec_gradients,
)
def stein_matvec(
    v: Tensor,
    x: Tensor,
    score: Tensor,
    y: Tensor | None,
    score_y: Tensor | None,
    kernel: KernelArguments,
    run: Run,
) -> Tensor:
    """(batch, n, b): U v, for v of (batch, m, b)."""
    if (product := _of_few_rows("matvec", x, score, y, score_y, kernel, run, v)) is not None:
        return product
    return checked_product(make_problem(x, score, kernel, run, y, score_y), v, x, "stein_matvec", run)
