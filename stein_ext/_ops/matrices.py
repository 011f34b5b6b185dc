"""The ops on the whole matrix of u between two samples."""

from typing import Any

from torch import Tensor

from stein_ext._backends.planning import plan
from stein_ext._backends.problem import Problem
from stein_ext._ops.checks import checked_product, make_problem, without_overflow
from stein_ext._ops.gradients import gram_gradients, matvec_gradients
from stein_ext._ops.library import OPTIONS, SAMPLES, KernelArguments, Op, define
from stein_ext._util.memory import check_fits
from stein_ext._util.run import Run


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
    return checked_product(make_problem(x, score, kernel, run, y, score_y), v, x, "stein_matvec", run)
