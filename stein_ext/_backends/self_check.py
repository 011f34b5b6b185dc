"""The CUDA kernels may meet a card that they have never run on, so each family is checked before its first use."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stein_ext._backends.compact import Task
from stein_ext._backends.native import Native
from stein_ext._backends.problem import Call, Problem, Pull, Sample, Summand
from stein_ext._backends.profiles import PROFILES
from stein_ext._backends.twin import Twin
from stein_ext._util import waits
from stein_ext._util.metric import Metric
from stein_ext._util.progress import Progress

_POINTS, _HIDDEN = 70, 5  # ragged, as the depths are
# The most columns that each stands for: one step of the tensor cores, sums that stay with a warp, and any more.
_DEPTHS = {3: 16, 53: 64, 131: 2**62}
_QUIET = Progress("", False)


class Family(NamedTuple):
    """The calls that run the same code."""

    kernel: str = "row sums"
    dtype: torch.dtype = torch.float32
    profile: str = "rbf"
    is_preconditioned: bool = False
    d: int = 53

    @classmethod
    def of(cls, call: Call) -> "Family":
        d = next(d for d, most in _DEPTHS.items() if call.x.shape[-1] <= most)
        return cls(call.operation, call.x.dtype, call.profile.name, call.preconditioner_axes > 0, d)

    def __str__(self) -> str:
        return f"{'preconditioned ' * self.is_preconditioned}{self.profile} {self.kernel} in {self.dtype}, d = {self.d}"


class _Case:
    """The same small problem on any device."""

    def __init__(self, family: Family, device: torch.device) -> None:
        self._generator, self._device, d = torch.Generator().manual_seed(0), device, family.d
        x, score = self.normal(2, 1, _POINTS, d).to(family.dtype)
        x[0, -2:] += 100  # two neighbours far out, which take the safe path
        whitener = (torch.linspace(1, 2, d, dtype=torch.float64, device="cpu").diag() + 0.5 / d).tril()
        metric = Metric.of(whitener.T @ whitener, whitener, device) if family.is_preconditioned else None
        bandwidth, sample = x.new_full((1,), 2 * d**0.5, dtype=torch.float64), Sample(x, score)
        self.problem = Problem(sample, sample, bandwidth, PROFILES[family.profile], 1.0, 1.0, metric)
        self.factor = self.normal(1, _POINTS).sigmoid()
        self.signs = (self.normal(3, 4) * 1e15).long().int()
        self.counts = (self.normal(3, 4, 32) * 2).char()
        self.rbm = [self.normal(1, *shape).to(family.dtype) for shape in ((d, _HIDDEN), (d,), (_HIDDEN,))]

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float64, device="cpu").to(self._device)


def _pulled(kernels: Any, case: _Case, pull: Pull) -> list[Tensor]:
    return list(kernels.pullback(case.problem, case.factor, pull, _QUIET))[: 4 if pull.in_bandwidth else 3]


def _compactly(goal: str, kernels: Any, case: _Case) -> list[Tensor]:
    problem, (x, score) = case.problem, case.problem.rows
    if isinstance(kernels, Native):
        task = Task(goal, x, score, problem.profile, bandwidths=problem.bandwidth, upstream=x.new_ones(1))
        result = kernels.compact.run(task, False)
        return [x.new_full((), torch.nan) if result is None else result]
    if goal == "witness":
        return [kernels.witness(problem, _QUIET) / _POINTS]
    if goal == "value":
        return [kernels.dense(problem.widened(), False, _QUIET).mean((1, 2))]
    return [torch.stack(kernels.pullback(problem, None, Pull(), _QUIET)[:2], 1) * (2 / _POINTS**2)]


def _products(kernels: Any, problem: Problem) -> list[Tensor]:
    return [kernels.matvec(problem, problem.rows.score[..., :columns], _QUIET) for columns in (1, 3)]


def _distances(kernels: Any, case: _Case) -> list[Tensor]:
    engine: Any = kernels.compact if isinstance(kernels, Native) else kernels
    return [engine.squared_distances(case.problem.rows.x.double(), torch.float64).sort().values]


KERNELS: dict[str, Callable[[Any, _Case], Any]] = {
    "row sums": lambda k, case: k.row_sums(case.problem, case.factor, _QUIET),
    "block sums": lambda k, case: [k.block_sums(case.problem, case.factor, [5, 6, 64, _POINTS], _QUIET)],
    "sign forms": lambda k, case: [k.forms(case.problem, case.signs, _QUIET, factor=case.factor)],
    "count forms": lambda k, case: [k.forms(case.problem, case.counts, _QUIET)],
    "product": lambda k, case: _products(k, case.problem),
    "base row sums": lambda k, case: k.row_sums(replace(case.problem, is_base=True), case.factor, _QUIET),
    "base product": lambda k, case: _products(k, replace(case.problem, is_base=True)),
    "matrix": lambda k, case: [k.dense(case.problem, False, _QUIET)],
    "terms": lambda k, case: k.dense(case.problem, True, _QUIET).unbind(1),
    "witness": lambda k, case: [k.witness(case.problem, _QUIET, case.factor)],
    "gradient": lambda k, case: _pulled(k, case, Pull(off_diagonal=True, in_bandwidth=False)),
    "whole gradient": lambda k, case: _pulled(k, case, Pull(off_diagonal=True)),
    "witness's gradient": lambda k, case: _pulled(k, case, Pull(row_gradient=False)),
    "thinning": lambda k, case: k.thin([Summand(case.problem, case.factor)], 3, _QUIET)[1:],
    "RBM score": lambda k, case: [k.rbm_score(case.problem.rows.x, *case.rbm, 0.5)],
    "Fourier sums": lambda k, case: [k.fourier_sums(*case.problem.rows, case.rbm[0].mT / 100)],
    "distances": _distances,
    "small value": lambda k, case: _compactly("value", k, case),
    "small gradient": lambda k, case: _compactly("gradient", k, case),
    "small witness": lambda k, case: _compactly("witness", k, case),
}


def families_of(kernel: str) -> Iterator[Family]:
    has_profile = kernel not in ("RBM score", "Fourier sums", "distances")
    profiles = PROFILES if has_profile else ["rbf"]
    metrics = [False, True] if has_profile and not kernel.startswith(("small", "base")) else [False]
    for dtype, profile, metric, d in product((torch.float32, torch.float64), profiles, metrics, _DEPTHS):
        yield Family(kernel, dtype, profile, metric, d)


def find_fault(native: Native, device: torch.device, family: Family) -> str:
    """What is wrong with these kernels on this device; empty if they agree with the torch twin.

    An error that says nothing about them, such as a lack of memory or an earlier kernel's fault, is raised.
    """
    run = KERNELS[family.kernel]
    with waits.apart():
        expected, case = run(Twin(), _Case(family, torch.device("cpu"))), _Case(family, device)
        try:
            got = [values.cpu() for values in run(native, case)]
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
                raise
            return f"the kernels for the {family} could not run: {error}"
    for values, wanted in zip(got, expected, strict=True):
        difference = float((values - wanted).abs().max() / wanted.abs().max())
        if not difference < (1e-4 if family.dtype == torch.float32 else 1e-9):
            return f"the {family}, differed from the torch backend by {difference:.1e} in a self-check"
    return ""
