"""The median heuristic, as an op."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stein_ext._backends.compact import Task
from stein_ext._backends.planning import plan
from stein_ext._backends.problem import Call
from stein_ext._ops.checks import metric_for
from stein_ext._ops.library import CHECK, define
from stein_ext._util import waits
from stein_ext._util.checks import ResultOverflowError, check_finite, check_tensor, is_finite
from stein_ext._util.memory import check_fits
from stein_ext._util.metric import Metric
from stein_ext._util.ranges import cut, slices
from stein_ext._util.spacing import evenly_spaced_rows, robust_centre

_PROBES, _STEP_WORK, _FEWEST_STEP_COLUMNS = 8192, 2**27, 24
Sift = Callable[[np.ndarray, float, float], tuple[int, np.ndarray]]


def _median_root(squares: Tensor, sift: Sift) -> Tensor:
    """NumPy's median of the square roots of each row. It reorders `squares`."""
    count = squares.shape[1]
    values, half = squares.numpy(), count // 2
    if count > 4 * _PROBES:
        middles = np.array([_middle_of_many(row, sift) for row in values])
    else:
        middles = np.stack(_middle(values, half, count % 2 == 1), 1)
    return torch.from_numpy(np.sqrt(middles, dtype=np.float64).sum(1) / 2)


def _median_on_a_device(squares: Tensor) -> Tensor:
    """Without reading a value. Where over half are zero, it is that of the rest."""
    count, zeros = squares.shape[1], (squares == 0).sum(1, keepdim=True)
    ends = torch.where(zeros > count // 2, zeros, 0) + count
    middles = torch.cat([ends - 1, ends], 1).div_(2, rounding_mode="floor").clamp_(max=count - 1)
    return squares.sort().values.gather(1, middles).sqrt_().mean(1)


def _squared_distances(points: Tensor, kernels: Any, dtype: torch.dtype) -> Tensor:
    """A few columns at a time, which stay in the cache and leave room for Ctrl-C."""
    first, *rest = points.split(max(_FEWEST_STEP_COLUMNS, _STEP_WORK // (len(points) * points.shape[1] ** 2)), 2)
    squares = kernels.squared_distances(first, torch.float64 if rest else dtype)
    for part in rest:
        squares += kernels.squared_distances(part, torch.float64)
    return squares.to(dtype)


def _median_on_the_host(points: Tensor, kernels: Any, dtype: torch.dtype, sift: Sift) -> Tensor:
    # Selecting among float32 is twice as fast, and as good unless the squares leave its range.
    for precision in dict.fromkeys([dtype, torch.float64]):
        squares = _squared_distances(points, kernels, precision)
        median = _median_root(squares, sift)
        if all(1e-15 < value < 1e15 for value in median.tolist()):
            break
    for item in [item for item, value in enumerate(median.tolist()) if value == 0]:
        if len(positive := squares[item][squares[item] > 0]):
            median[item] = _median_root(positive[None], sift)[0]
    return median


def _middle(values: np.ndarray, rank: int, is_odd: bool) -> tuple[np.ndarray, np.ndarray]:
    values.partition(rank)
    return values[..., rank] if is_odd else values[..., :rank].max(-1), values[..., rank]


def _bracket(values: np.ndarray) -> np.ndarray:
    """Comparing is far cheaper than selecting, so a few probes first bracket the middle, by four deviations."""
    probes = np.sort(values[:: len(values) // _PROBES | 1])
    middle, reach = len(probes) // 2, 2 * math.isqrt(len(probes))
    return probes.take([middle - reach, middle + reach], mode="clip")


def _middle_of_many(values: np.ndarray, sift: Sift) -> tuple[np.ndarray, np.ndarray]:
    (low, high), is_odd = _bracket(values), len(values) % 2 == 1
    half, (below, places) = len(values) // 2, sift(values, low, high)
    if 0 < half - below < len(places):
        return _middle(values[places], half - below, is_odd)
    return _middle(values, half, is_odd)


def _median_by_products(x: Tensor, compact: Any, sift: Sift) -> float | None:
    """For (n, d) rows. Products bracket the median, and only the pairs in the bracket need direct differences.

    None where the bracket is too full, as with far outliers or many ties.
    """
    (n, d), rows = x.shape, x.contiguous()[None]
    squares = compact.run(Task("distances", rows, rows), False).numpy()
    # The centre lies among the points, so no norm exceeds the largest distance. This is over ten deviations.
    error = torch.finfo(x.dtype).eps * (32 + 2 * math.sqrt(d / 128)) * float(squares.max())
    (low, high), is_odd = _bracket(squares), len(squares) % 2 == 1
    if not (low > 1e-20 and error < low / 100):
        return None
    below, places = sift(squares, low - 2 * error, high + 2 * error)
    rank, values = len(squares) // 2 - below, squares[places]
    if not 0 < rank < len(values):
        return None
    first, second = _middle(values.copy(), rank, is_odd)
    close = places[(values >= first - 2 * error) & (values <= second + 2 * error)]
    if first < low or second > high or len(close) > 16 + len(squares) // 50:
        return None
    starts = np.arange(n) * (2 * n - np.arange(n) - 1) // 2
    j = np.searchsorted(starts, close, "right") - 1
    i, points = close - starts[j] + j + 1, rows[0].detach().numpy()
    exact = np.empty(len(close), points.dtype)
    for part in slices(len(close), max(1, 2**15 // d)):
        differences = np.subtract(points[i[part]], points[j[part]], dtype=np.float64)
        exact[part] = np.einsum("pk,pk->p", differences, differences)
    return float(
        np.sqrt(
            _middle(exact, rank - int(np.count_nonzero(values < first - 2 * error)), is_odd), dtype=np.float64
        ).mean()
    )


def _whitened(rows: Tensor, metric: Metric) -> Tensor:
    return metric.apply_in_order(metric.whitener / metric.stretch, rows - robust_centre(rows)[:, None])


@define(
    f"median_bandwidth(Tensor x, Tensor? preconditioner, int max_points, str backend='auto', {CHECK})",
    fake=lambda x, *_: x.new_empty(x.shape[0]),
)
def median_bandwidth(x: Tensor, preconditioner: Tensor | None, max_points: int, backend: str) -> Tensor:
    """(batch,): the median distance among evenly spaced rows."""
    check_tensor(x, "x", ("batch", "n", "d"))
    n = min(x.shape[1], max_points)
    if n < x.shape[1] or n < 2:  # otherwise a bad value shows in the distances, and is named below
        check_finite(x, "x")
    if n < 2:
        raise ValueError("the median bandwidth needs at least 2 points; pass a number as the bandwidth")
    check_fits(4 * n * n * (1 if x.is_cpu else 4), x.device, f"the median of {n:,} points", "; lower max_points")
    rows = x if n == x.shape[1] else evenly_spaced_rows(x, n)
    metric = metric_for(preconditioner, x, backend)
    sift = plan(Call("sift", rows, backend)).sift
    if compact := plan(Call("small distances", rows, backend)):
        points = _whitened(rows.double(), metric) if metric else rows
        if (value := _median_by_products(points[0], compact, sift)) is not None and is_finite(
            result := x.new_tensor([value])
        ):
            return result
    if n == x.shape[1]:
        check_finite(x, "x")
    medians = []
    for items in cut(len(x), max(1, 2 ** (21 if x.is_cpu else 25) // (n * n))):
        points = rows[items.start : items.stop].double()
        points = _whitened(points, metric) if metric else points
        kernels = plan(Call("distances", points, backend))
        if waits.is_remote(x):
            medians.append(_median_on_a_device(kernels.squared_distances(points, torch.float64)))
        else:
            medians.append(_median_on_the_host(points, kernels, x.dtype, sift))
    median = medians[0] if len(medians) == 1 else torch.cat(medians)
    if waits.ever(median == 0):
        where = f" of problem {int((median == 0).nonzero()[0])}" if len(x) > 1 else ""
        raise ValueError(
            f"the median bandwidth is undefined: all {n} points{where} that it uses are equal; "
            "pass a number as the bandwidth"
        )
    result = median.to(x.dtype)
    if not is_finite(result):
        raise ResultOverflowError(f"the distances between the rows of x overflow {x.dtype}: rescale x")
    return result
