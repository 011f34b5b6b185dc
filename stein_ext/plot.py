"""Pictures of a test, a chain and a witness. Each function draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stein_ext._pairs import Pairs
from stein_ext._util.arguments import describe_shared
from stein_ext._util.inputs import as_count, as_real_tensor
from stein_ext._util.run import BackendName, Run
from stein_ext.gof import SteinTestResult
from stein_ext.intake import scored, unscored
from stein_ext.types import Sample, Score

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("plots need matplotlib: install it, or stein-ext's `plot` extra") from error

from stein_ext import discrepancies
from stein_ext.kernels import Kernel, as_kernel
from stein_ext.sketching.curve import prefix_estimates
from stein_ext.sketching.features import Rows, is_sketchable
from stein_ext.sketching.sources import InMemory

_MOST_POINTS_DRAWN, _MOST_EXACT_ROWS = 3000, 30_000


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # only now, since it chooses a display

    return pyplot.subplots(layout="constrained")[1]


def detached_axes() -> Axes:
    """Axes on a figure that needs no display, to be saved with `ax.figure.savefig`.

    >>> from stein_ext import plot
    >>> plot.detached_axes().figure.savefig("empty.png")
    """
    return Figure(layout="constrained").subplots()


def null_distribution(result: SteinTestResult, *, ax: Axes | None = None) -> Axes:
    """The resampled statistics, the observed one, and the threshold for rejection.

    `result` is that of a test that resamples.

    >>> from stein_ext import plot
    >>> x = torch.randn(200, 2)
    >>> plot.null_distribution(ksd_test(x, torch.neg)).figure.savefig("null.png")
    """
    if not isinstance(result, SteinTestResult):
        raise TypeError(f"result must be what a test returned, not {type(result).__name__}")
    if result.null_distribution is None:
        raise ValueError(f"the {result.method} does not resample, so it has no null distribution to draw")
    ax, null = _axes(ax), result.null_distribution.cpu().numpy()
    ax.hist(null, bins=40, color="0.7", label="under the model")
    threshold = float(np.quantile(null, 1 - result.alpha))
    ax.axvline(threshold, color="0.3", linestyle="--", label=f"threshold at α = {result.alpha:g}")
    ax.axvline(result.statistic, color="C3", label=f"observed (p = {result.pvalue:.3g})")
    ax.set(title=result.method, xlabel="statistic", ylabel="resamples")
    ax.legend()
    return ax


def cumulative_ksd(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    ax: Axes | None = None,
    label: str = "KSD",
    backend: BackendName = "auto",
) -> Axes:
    """The KSD of each prefix on log axes, beside the slope n^(-1/2) at which a correct sampler's falls.

    A chain of over 30,000 rows is sketched in linear time, and a band shows the error. `x` may also be the curve that
    `se.cumulative_ksd` returned. `label` names the curve in the legend.

    >>> from stein_ext import plot
    >>> x = torch.randn(200, 2)
    >>> plot.cumulative_ksd(x, torch.neg).figure.savefig("ksd.png")
    """
    with torch.no_grad():
        if score is None and (isinstance(x, torch.Tensor) or np.asarray(x).dtype.kind in "iuf"):
            curve = as_real_tensor(x, "x")
        else:
            draws = scored(x, score, run := Run.of(backend, None), keeps_graph=False, unconstrains=True)
            if len(draws.rows) > _MOST_EXACT_ROWS and is_sketchable(as_kernel(kernel)):
                source = InMemory(Rows(draws.rows, draws.scores, draws.weights), run)
                return _draw_curve(_axes(ax), *prefix_estimates(source, as_kernel(kernel)), label=label)
            curve = Pairs(draws.rows, draws.scores, kernel, run).cumulative(draws.weights)
    if curve.ndim != 1 or len(curve) == 0:
        raise ValueError(f"without score, x must be a curve of shape (n,), not {tuple(curve.shape)}")
    sizes = np.unique(np.geomspace(1, len(curve), _MOST_POINTS_DRAWN).round().astype(np.int64))
    return _draw_curve(_axes(ax), sizes, curve.detach().cpu().numpy()[sizes - 1], label=label)


def _draw_curve(ax: Axes, sizes: np.ndarray, values: np.ndarray, errors: Any = 0.0, *, label: str = "KSD") -> Axes:
    if not ax.lines:
        height = np.median(values * np.sqrt(sizes))
        ax.loglog(sizes, height / np.sqrt(sizes), "--", color="0.6", label="slope −1/2")
    (line,) = ax.loglog(sizes, values, label=label)
    if np.any(errors):
        low = np.maximum(values - errors, values / 10)  # which a log axis can show
        ax.fill_between(sizes, low, values + errors, color=line.get_color(), alpha=0.3, linewidth=0)
    ax.set(xlabel="points", ylabel="KSD")
    for text in ax.legend().get_texts():
        text.set_parse_math(False)
    return ax


def witness(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    grid: int = 20,
    ax: Axes | None = None,
    backend: BackendName = "auto",
) -> Axes:
    """The witness field over two-dimensional points. Its arrows show where they should move to fit the model.

    `grid` is the number of arrows along each side.

    >>> from stein_ext import plot
    >>> x = torch.randn(200, 2)
    >>> plot.witness(x, lambda x: 1 - x).figure.savefig("witness.png")
    """
    grid, draws = as_count(grid, "grid", 2), scored(x, score, Run.of(backend), keeps_graph=False)
    x = draws.rows
    if x.shape[1] != 2:
        raise ValueError(f"the witness is drawn in two dimensions, but x has {x.shape[1]}")
    if grid > 200:
        raise ValueError(f"grid must be at most 200, not {grid}")
    low, high = x.detach().aminmax(dim=0)
    steps = torch.linspace(-0.05, 1.05, grid, dtype=x.dtype, device=x.device)
    at = low + torch.cartesian_prod(steps, steps) * (high - low)
    field = discrepancies.witness(draws, None, kernel, at=at, backend=backend).detach().cpu().numpy()
    ax = _axes(ax)
    ax.plot(*x.detach()[:: -(-len(x) // _MOST_POINTS_DRAWN)].T.cpu().numpy(), ".", color="0.75", markersize=3, zorder=0)
    arrows = ax.quiver(*at.T.cpu().numpy(), *field.T, np.hypot(*field.T), angles="xy", pivot="middle")
    ax.figure.colorbar(arrows, ax=ax, label="size of the witness")
    ax.set(xlabel="x₁", ylabel="x₂")
    return ax


def thinned(x: Sample, indices: Any, *, names: Sequence[str] | None = None, ax: Axes | None = None) -> Axes:
    """The rows that `thin` chose among all the points: their first two coordinates, or the only one by row.

    `indices` are those rows, and `names` label the coordinates.

    >>> from stein_ext import plot
    >>> x = torch.randn(200, 2)
    >>> plot.thinned(x, thin(x, torch.neg, 10)).figure.savefig("thinned.png")
    """
    draws = unscored(x)
    points, indices = draws.rows.detach()[:, :2].cpu().numpy(), torch.as_tensor(indices).cpu().numpy()
    names = draws.names or () if names is None else names
    labels = [*map(str, list(names)[:2]), *["x₁", "x₂"][len(names) :]]
    if points.shape[1] == 1:
        points, labels = np.column_stack([np.arange(len(points)), points]), ["row", labels[0]]
    ax = _axes(ax)
    ax.plot(*points[:: -(-len(points) // _MOST_POINTS_DRAWN)].T, ".", color="0.75", markersize=3, label="the sample")
    ax.plot(*points[indices].T, "o", color="C3", markersize=4, label=f"the {len(indices):,} chosen")
    ax.set_xlabel(labels[0], parse_math=False)
    ax.set_ylabel(labels[1], parse_math=False)
    ax.legend()
    return ax


__all__ = ["cumulative_ksd", "detached_axes", "null_distribution", "thinned", "witness"]
describe_shared(globals()[name] for name in __all__)
