"""`compare`: several runs on one model, by their KSD without its floor of noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from stein_ext._pairs import Pairs
from stein_ext._util.display import Table, Tabulated, plain
from stein_ext._util.run import BackendName, Run
from stein_ext._util.spacing import evenly_spaced
from stein_ext.dependence import Blocks
from stein_ext.draws import Draws
from stein_ext.gof._preamble import check_importance_weights, check_size
from stein_ext.intake import checked
from stein_ext.kernels import IMQ, Kernel, Whitened, as_kernel
from stein_ext.regions import Unbounded
from stein_ext.regions.modes import representatives
from stein_ext.types import Model, Sample

_FEWEST_ROWS, _REFERENCE_ROWS = 8, 2000
_ERRORS = 2  # on each side of an estimate


class Entry(NamedTuple):
    """`ksd` and its `interval` are the roots of `ksd_squared` and of two standard errors about it, or else zero."""

    ksd: float
    interval: tuple[float, float]
    ksd_squared: float
    standard_error: float
    draws: int
    worth: float  # in independent draws


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Tabulated):
    """`runs` has each one's `ksd`, `interval`, `ksd_squared`, `standard_error`, `draws` and `worth`, best first."""

    runs: dict[Any, Entry]
    kernel: Kernel = field(repr=False)
    warnings: tuple[str, ...] = ()

    @property
    def ranking(self) -> list[Any]:
        """The names, best first."""
        return list(self.runs)

    @property
    def tied(self) -> list[Any]:
        """Those that cannot be told from the best, with it."""
        best = next(iter(self.runs.values()))
        return [
            name
            for name, each in self.runs.items()
            if each.ksd_squared - best.ksd_squared <= _ERRORS * math.hypot(each.standard_error, best.standard_error)
        ]

    def __getitem__(self, name: Any) -> Entry:
        return self.runs[name]

    def __repr__(self) -> str:
        return str(self)

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON, best first."""
        return plain({str(name): each._asdict() for name, each in self.runs.items()})

    def _title(self) -> str:
        return "Comparison of runs"

    def _table(self) -> Table:
        rows, tied = [["Run", "KSD", "Interval", "Draws", "Worth", "Beside the best"]], self.tied
        for rank, (name, each) in enumerate(self.runs.items()):
            interval, standing = "{:.2g} to {:.2g}".format(*each.interval), "tied" if name in tied else "worse"
            cells = f"{each.ksd:.3g}", interval, f"{each.draws:,}", f"{each.worth:,.0f}", standing if rank else "best"
            rows.append([str(name), *cells])
        return rows

    def _footnotes(self) -> list[str]:
        legend = (
            "The KSD is without its floor of noise, so a right run's is about 0 at any length. Worth is in independent "
            "draws. No KSD sees a missed mode."
        )
        return [*(f"Warning: {each}" for each in self.warnings), legend]


def compare(
    runs: Mapping[Any, Sample],
    score: Model | None = None,
    kernel: Kernel | None = None,
    *,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Comparison:
    """Rank samplers, fits or step sizes on one model, by their KSD under one kernel.

    `runs` maps each name to a sample that holds its scores, such as `Draws`; or `score` is the model of them all. Pairs
    of rows that move together are left out, so neither a run's length nor its autocorrelation biases its KSD. Runs that
    are too near 0 to tell apart are ranked by their error bars. The default kernel is `Whitened(IMQ())`.

    >>> x = torch.randn(3, 1000, 2, generator=torch.Generator().manual_seed(0))
    >>> compare({"wide": 2 * x[0], "right": x[1, :300], "shifted": x[2] + 0.2}, torch.neg).ranking
    ['right', 'shifted', 'wide']
    """
    run = Run.of(backend, progress)
    if not isinstance(runs, Mapping) or not runs:
        raise TypeError('runs must be a dict of samples, such as {"NUTS": draws, "ADVI": others}')
    samples = _alike({name: _taken(name, x, score, run) for name, x in runs.items()})
    chosen, entries, warnings = _shared_kernel(kernel, list(samples.values()), backend), {}, []
    for name, draws in samples.items():
        blocks = Blocks.of(draws)
        entries[name] = _entry(blocks, len(draws.rows), chosen, run)
        warnings += [f"{name}: {doubt}" for doubt in blocks.doubts]
        if count := sum(draws.divergences or ()):
            warnings.append(f"{name}: {count:,} draws diverged, and a KSD may not see the region that they miss.")
    order = sorted(entries, key=lambda name: max(entries[name].ksd_squared, entries[name].standard_error))
    return Comparison({name: entries[name] for name in order}, chosen, tuple(warnings))


def _taken(name: Any, x: Any, score: Any, run: Run) -> Draws:
    try:
        draws = checked(x, score, run, unconstrains=True)
        check_size(len(draws.rows), _FEWEST_ROWS)
        check_importance_weights(draws)
        if Unbounded.of(draws, run, finds_edges=True).edge_rows and draws._space is None:
            raise ValueError("its draws stop at a sharp edge. Pass them unconstrained, or the model as a Distribution")
    except (ValueError, TypeError) as error:
        raise type(error)(f"run {name!r}: {error}") from error
    return draws._mapped(torch.Tensor.double)


def _alike(samples: dict[Any, Draws]) -> dict[Any, Draws]:
    """With their columns in one order."""
    first_name, first = next(
        ((name, each) for name, each in samples.items() if each.names), next(iter(samples.items()))
    )
    alike = {}
    for name, draws in samples.items():
        if draws.rows.shape[1] != first.rows.shape[1] or (draws.names and set(draws.names) != set(first._labels)):
            odd = sorted(set(draws._labels) ^ set(first._labels))[0]
            raise ValueError(
                f"the runs must have the same parameters, but only one of {first_name!r} and {name!r} has {odd}. If "
                "they differ in name alone, pass Draws(draws, names=...)"
            )
        if draws.names and draws.names != first.names:
            draws = draws._columns([draws.names.index(each) for each in first._labels])
        alike[name] = draws._mapped(lambda values: values.to(first.rows.device), ("rows", "_scores", "weights"))
    return alike


def _shared_kernel(kernel: Any, samples: list[Draws], backend: BackendName) -> Kernel:
    """From as many rows of each run, about its own centre, since a run that lies far off says nothing of the spread."""
    count, parts = min(_REFERENCE_ROWS, *(len(each.rows) for each in samples)), []
    for draws in samples:
        some = evenly_spaced(len(draws.rows), count) if draws.weights is None else representatives(draws.weights, count)
        parts.append(draws.rows[some])
    centres = torch.stack([part.median(0).values for part in parts])
    pooled = torch.cat([part - centre for part, centre in zip(parts, centres, strict=True)]) + centres.median(0).values
    return (Whitened(IMQ()) if kernel is None else as_kernel(kernel)).resolved(pooled, backend=backend)


def _entry(blocks: Blocks, n: int, kernel: Kernel, run: Run) -> Entry:
    """The mean of u over the pairs of rows whose blocks are independent."""
    draws, count = blocks.draws, len(blocks.ends)
    masses, near = blocks.sums(torch.ones_like(draws.rows[:, 0])), 1 + blocks.has_memory
    sums = Pairs(draws.rows, draws.scores, kernel, run).block_sums(blocks.ends, draws.weights).tril(-near)
    pairs = masses.outer(masses).tril(-near)
    if count < 2 + 2 * near:  # all the rows are copies of a few
        return Entry(math.inf, (0.0, math.inf), math.inf, math.inf, n, blocks.worth)
    value = (sums.sum() / pairs.sum()).item()
    centred = sums - value * pairs
    # The jackknife counts the pairs' own noise twice, and that is all there is in a right run.
    own, jackknife = centred.square().sum(), (centred.sum(0) + centred.sum(1)).square().sum() * count / (count - 2)
    error = (own.maximum(jackknife - own).sqrt() / pairs.sum()).item() * blocks.inflation
    low, ksd, high = (math.sqrt(max(0.0, value + side * _ERRORS * error)) for side in (-1, 0, 1))
    return Entry(ksd, (low, max(high, math.sqrt(error))), value, error, n, blocks.worth)
