"""The median heuristic, as an op."""

import math

import numpy as np
import torch
from torch import Tensor

from stein_ext._backends import select
from stein_ext._ops.checks import metric_for
from stein_ext._ops.library import define
from stein_ext._util.checks import ResultOverflowError, check_finite, check_fits, check_tensor, is_finite
from stein_ext._util.metric import Metric
from stein_ext._util.ranges import cut
from stein_ext._util.spacing import evenly_spaced, robust_centre

_PROBES = 8192


def _median_root(squares: Tensor) -> Tensor:
    """NumPy's median of the square roots of each row. It reorders `squares`."""
    count = squares.shape[1]
    if not squares.is_cpu:
        return squares.sort().values[:, (count - 1) // 2 : count // 2 + 1].double().sqrt().mean(1)
    values, half = squares.numpy(), count // 2
    if count > 4 * _PROBES:
        middles = np.array([_middle_of_many(row) for row in values])
    else:
        middles = np.stack(_middle(values, half, count % 2 == 1), 1)
    return torch.from_numpy(np.sqrt(middles, dtype=np.float64).sum(1) / 2)


def _middle(values: np.ndarray, rank: int, is_odd: bool) -> tuple[np.ndarray, np.ndarray]:
    values.partition(rank)
    return values[..., rank] if is_odd else values[..., :rank].max(-1), values[..., rank]


def _middle_of_many(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Comparing is far cheaper than selecting, so a few probes first bracket the middle, by four deviations."""
    half, is_odd = len(values) // 2, len(values) % 2 == 1
    probes = np.sort(values[:: len(values) // _PROBES | 1])
    low, high = (probes[len(probes) // 2 + side * 2 * math.isqrt(len(probes))] for side in (-1, 1))
    below = values < low
    rank = half - int(np.count_nonzero(below))
    inside = values[np.flatnonzero(np.greater(values <= high, below, out=below))]
    return _middle(inside, rank, is_odd) if 0 < rank < len(inside) else _middle(values, half, is_odd)


def _whitened(rows: Tensor, metric: Metric) -> Tensor:
    centred, whitener = rows - robust_centre(rows)[:, None], metric.whitener / metric.stretch
    if whitener.ndim == 1:
        return centred * whitener
    # By einsum: equal rows must stay equal, and the bits must not depend on the threads.
    whitened = np.einsum("bnk,ak->bna", centred.cpu().numpy(), whitener.cpu().numpy())
    return torch.from_numpy(whitened).to(rows.device)


@define(
    "median_bandwidth(Tensor x, Tensor? preconditioner, int max_points, str backend='auto')",
    fake=lambda x, *_: x.new_empty(x.shape[0]),
)
def median_bandwidth(x: Tensor, preconditioner: Tensor | None, max_points: int, backend: str) -> Tensor:
    """(batch,): the median distance among evenly spaced rows."""
    check_tensor(x, "x", ("batch", "n", "d"))
    check_finite(x, "x")
    n = min(x.shape[1], max_points)
    if n < 2:
        raise ValueError("the median bandwidth needs at least 2 points; pass a number as the bandwidth")
    check_fits(4 * n * n * (1 if x.is_cpu else 4), x.device, f"the median of {n:,} points", "; lower max_points")
    rows = x if n == x.shape[1] else x[:, evenly_spaced(x.shape[1], n)]
    metric, kernels = metric_for(preconditioner, x), select(backend, x.device)
    medians = []
    for items in cut(len(x), max(1, 2 ** (21 if x.is_cpu else 25) // (n * n))):
        points = rows[items.start : items.stop].double()
        points = _whitened(points, metric) if metric else points
        # Selecting among float32 is twice as fast, and as good unless the squares leave its range.
        for dtype in dict.fromkeys([x.dtype, torch.float64]):
            squares = kernels.squared_distances(points, dtype)
            median = _median_root(squares)
            if all(1e-15 < value < 1e15 for value in median.tolist()):
                break
        for item in [item for item, value in enumerate(median.tolist()) if value == 0]:
            positive = squares[item][squares[item] > 0]
            if len(positive) == 0:
                where = f" of problem {items[item]}" if len(x) > 1 else ""
                raise ValueError(
                    f"the median bandwidth is undefined: all {n} points{where} that it uses are equal; "
                    "pass a number as the bandwidth"
                )
            median[item] = _median_root(positive[None])[0]
        medians.append(median)
    result = torch.cat(medians).to(x.dtype)
    if not is_finite(result):
        raise ResultOverflowError(f"the distances between the rows of x overflow {x.dtype}: rescale x")
    return result
