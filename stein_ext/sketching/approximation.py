"""`approximate_ksd`: sketches with more and more features, or else the exact sum."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stein_ext._pairs.features import ALIGNMENT
from stein_ext._util.inputs import as_positive, check_generator
from stein_ext._util.random import draw_seed
from stein_ext._util.run import BackendName, Run
from stein_ext._util.spacing import evenly_spaced
from stein_ext.discrepancies.exact import inputs_of
from stein_ext.kernels import Kernel
from stein_ext.sketching.features import PILOT_ROWS, Estimate, Features, Rows, sketchable
from stein_ext.sketching.heavy import Heavy
from stein_ext.sketching.sources import InMemory, Source
from stein_ext.types import Sample, Score

_USUAL_RTOL, _USUAL_FEATURES, _FEWEST_FEATURES, _MOST_VALUES = 0.01, 288, 144, 2**26
_MOST_GROWTH, _MOST_WASTE = 8, 0.35  # of the features in a round; and of the exact sum's work, before going over to it
# In the work of an exact pair. The set-up is on the host, and so costs a GPU far more of those.
_FEATURE_WORK, _ROW_WORK, _HEAVY_WORK, _GPU_SPEED = 1.6, 100, 20, 500
_SET_UP_OPERATIONS, _OPERATIONS_PER_FEATURE = 3e9, 6e6


def approximate_ksd(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    rtol: float = 0.01,
    weights: Any = None,
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Estimate:
    """`ksd` in linear time: an `Estimate` whose `error` is at most `rtol` of its `value`.

    It adds random features until the error is that small, or takes the exact sum where that is cheaper. The value is
    differentiable, in linear time too, but `rtol` does not bound the gradient's error. `weights` are as in `ksd`.
    `Radial` kernels are refused.

    >>> x = torch.randn(50_000, 2, generator=torch.Generator().manual_seed(0))
    >>> estimate = approximate_ksd(x, lambda x: 1 - x)
    >>> round(estimate.value.item(), 1), bool(estimate.error < 0.01 * estimate.value)
    (1.2, True)
    """
    check_generator(generator)
    run, rtol, kernel = Run.of(backend, progress), as_positive(rtol, "rtol"), sketchable(kernel)
    x, scores, weights = inputs_of(x, score, weights, run)
    source = InMemory(Rows(x, scores, weights), run)
    if x.ndim == 2 or not is_worth_it(source, _first_count(rtol)):
        return approximate(source, kernel, rtol, generator)
    if any(getattr(each.bandwidth, "ndim", 0) for each in kernel._tree()):
        raise ValueError("approximate_ksd takes one bandwidth for the whole batch: call it on each problem")
    x, scores, shape = x.flatten(0, -3), scores.flatten(0, -3), x.shape[:-2]
    problems = map(Rows, x, scores, [None] * len(x) if weights is None else weights.flatten(0, -2))
    parts = [approximate(InMemory(rows, run), kernel, rtol, generator) for rows in problems]
    return Estimate(*(torch.stack([getattr(part, name) for part in parts]).view(shape) for name in ("value", "error")))


def _first_count(rtol: float) -> int:
    return _aligned(_USUAL_FEATURES * min(_MOST_GROWTH, (_USUAL_RTOL / min(max(rtol, 1e-9), 1)) ** 1.4))


def _aligned(count: float) -> int:
    return max(_FEWEST_FEATURES, ALIGNMENT * round(count / ALIGNMENT))


def _share(source: Source, count: int) -> float:
    """The work of a pass with so many features, over that of the exact sum."""
    n, d = source.n, source.like.shape[-1]
    set_up = (_SET_UP_OPERATIONS + _OPERATIONS_PER_FEATURE * count * (1 + d / 100)) / (6 * d + 60)
    set_up *= 4 / source.like.element_size()
    return (n * (_FEATURE_WORK * count + _ROW_WORK) + set_up * (1 if source.like.is_cpu else _GPU_SPEED)) / (n * n / 2)


def is_worth_it(source: Source, count: int, spent: float = 0) -> bool:
    return spent + _share(source, count) <= _MOST_WASTE and count * (2 * source.like.shape[-1] + 800) <= _MOST_VALUES


def shared_features(source: Source, kernel: Kernel, count: int, generator: torch.Generator | None) -> Features:
    """The same in every process."""
    pilot, drawn = source.at(evenly_spaced(source.n, PILOT_ROWS)), list[Features]()

    def draw() -> Any:
        rng = np.random.default_rng(draw_seed(generator))
        drawn.append(Features.drawn(kernel, pilot.x, pilot.weights, count, rng, source.run.backend))
        return drawn[0].states()

    first, *others = source.gathered(draw)
    return Features(kernel, drawn[0].anchor, first, source.run.backend) if others else drawn[0]


def _summed(source: Source, of_chunk: Callable[[Rows], Tensor], zeros: Tensor, label: str) -> Tensor:
    def own() -> Tensor:
        total = zeros
        with source.run.bar(label, source.own_n) as bar:
            for chunk in source.chunks():
                total = total + of_chunk(chunk)
                bar.advance(len(chunk.x))
        return total

    return source.total(own)


def approximate(source: Source, kernel: Kernel, rtol: float, generator: torch.Generator | None) -> Estimate:
    def excess(estimate: Estimate) -> float:
        ratio = (estimate.error.double() / (rtol * estimate.value.detach().double())).nan_to_num(0, _MOST_GROWTH)
        return source.gathered(ratio.item)[0]

    count, spent = _first_count(rtol), 0.0
    heavy: Heavy | None = None
    while is_worth_it(source, count, spent):
        is_first, spent = not spent, spent + _share(source, count)
        features = shared_features(source, kernel := source.resolved(kernel), count, generator)
        sums = _summed(source, features.sums, features.zeros(), "sketch")
        estimate = features.estimate(sums, source.like.dtype)
        if is_first and excess(estimate) > 1 and (heavy := Heavy.of(source, features)):
            spent += _HEAVY_WORK / source.like.element_size() * len(heavy.places) / source.n
            against = partial(heavy.against, features=features, source=source)
            against_all = _summed(source, against, sums.new_zeros(len(heavy.places)), "heavy rows")
        if heavy is not None:
            estimate = heavy.estimate(features, sums, against_all, source)
        if (ratio := excess(estimate)) <= 1:
            return estimate
        count = _aligned(count * min(_MOST_GROWTH, max(2, 1.3 * min(ratio, _MOST_GROWTH) ** 1.7)))
    value = source.exact(kernel)
    return Estimate(value, torch.zeros_like(value.detach()))
