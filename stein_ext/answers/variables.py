"""`summary`: the model's means and spreads of the user's variables."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stein_ext._util.display import Table, Tabulated, plain
from stein_ext._util.ranges import slices
from stein_ext._util.run import BackendName, Run
from stein_ext.draws import Draws
from stein_ext.draws.export import axes_of
from stein_ext.draws.form import entry_names
from stein_ext.estimation import expectation
from stein_ext.intake import as_draws
from stein_ext.types import Sample, Score

_COLUMNS_AT_ONCE, _MOST_SHOWN = 256, 200


class Row(NamedTuple):
    mean: float
    sd: float
    standard_error: float  # of the mean
    plain_mean: float
    plain_standard_error: float


@dataclass(frozen=True, eq=False, repr=False)
class Summary(Tabulated, Mapping[str, Row]):
    """For each name, the `mean`, `sd` and `standard_error`, and the `plain_mean` and `plain_standard_error`.

    It is a mapping, and prints as text or HTML. A variable that is not finite in every draw has NaNs.
    """

    rows: dict[str, Row]

    def __getitem__(self, name: str) -> Row:
        return self.rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return str(self)

    def to_dict(self) -> dict[str, dict[str, float | None]]:
        """Ready for JSON, or for `pandas.DataFrame.from_dict(..., orient="index")`."""
        return plain({name: row._asdict() for name, row in self.rows.items()})

    def _title(self) -> str:
        return "Summary"

    def _table(self) -> Table:
        header = ["Variable", "Mean", "Sd", "Standard error", "Plain mean", "Its error"]
        return [header, *([name, *_cells(row)] for name, row in list(self.rows.items())[:_MOST_SHOWN])]

    def _footnotes(self) -> list[str]:
        more = [f"Shown are the first {_MOST_SHOWN} of {len(self):,}."] * (len(self) > _MOST_SHOWN)
        return ["With control variates. The errors do not cover a sampler's bias, so check the draws first.", *more]


def _cells(row: Row) -> list[str]:
    """To a thousandth or so of the spread."""
    if not row.sd > 0:
        return ["-" if math.isnan(value) else f"{value:.6g}" for value in row]
    decimals, digits = 2 - math.floor(math.log10(row.sd)), 3 + math.log10(max(1, abs(row.mean) / row.sd))
    layout = f",.{max(0, decimals)}f" if -6 <= decimals <= 8 else f".{min(17, int(digits))}g"
    errors = [f"{error:.2g}" for error in (row.standard_error, row.plain_standard_error)]
    mean, sd, plain_mean = (
        format(round(each, decimals + 1) + 0, layout) for each in (row.mean, row.sd, row.plain_mean)
    )
    return [mean, sd, errors[0], plain_mean, errors[1]]


def summary(
    x: Sample,
    score: Score | None = None,
    *,
    variables: str | Iterable[str] | None = None,
    weights: Any = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Summary:
    """The model's mean and standard deviation of each of the user's variables, by `expectation`'s control variates.

    They are those of `Draws.to_dict`: constrained, and with any that an adapter's model derives from them. `variables`
    names the ones that are wanted. The rows may have importance `weights`.

    >>> x = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    >>> table = summary(Draws(x, -x, constrain=lambda x: {"sigma": (x[:, 0] / 2).exp()}))
    >>> round(table["sigma"].mean, 3), round(table["sigma"].sd, 2)
    (1.133, 0.6)
    """
    run, draws = Run.of(backend, progress), as_draws(x, score, weights=weights)
    draws._check_finite(draws.rows, "x")
    with torch.no_grad():
        names, values = _columns(draws, variables)
    is_finite, rows = values.isfinite().all(0), []
    with run.bar("summary", len(names)) as bar:
        for part in slices(len(names), _COLUMNS_AT_ONCE):
            rows.append(_estimates(values[:, part].where(is_finite[part], 0), draws, backend))
            bar.advance(len(rows[-1]))
    table = torch.cat(rows).where(is_finite[:, None], math.nan).tolist()
    return Summary(dict(zip(names, map(Row._make, table), strict=True)))


def _columns(draws: Draws, wanted: str | Iterable[str] | None) -> tuple[list[str], Tensor]:
    found = draws._variables()
    wanted = list(found) if wanted is None else list(dict.fromkeys([wanted] if isinstance(wanted, str) else wanted))
    if not wanted or (set(wanted) - set(found)):
        raise ValueError(f"variables must name some of {', '.join(map(repr, list(found)[:20]))}, but is {wanted}")
    names = [
        each for name in wanted for each in entry_names(name, axes_of(name, found[name], draws._coordinates).values())
    ]
    if len(set(names)) < len(names):
        raise ValueError("two entries have the same name, so they cannot be told apart: give each its own label")
    parts = [found[name].reshape(len(draws.rows), -1).to(draws.rows.device, torch.float64) for name in wanted]
    return names, torch.cat(parts, 1)


def _estimates(values: Tensor, draws: Draws, backend: BackendName) -> Tensor:
    """(columns, fields of a row). In the values' own units, so that float32 draws lose no digit of a large mean."""
    centre = values.median(0).values
    unit = (values - centre).abs().amax(0).clamp(min=1e-300)
    z = (values - centre) / unit
    result = expectation(torch.stack([z, (z - z.mean(0)).square()], 1), draws, backend=backend, progress=False)
    means, plain_means = result.mean.double(), result.plain_mean.double()
    variance, plain_variance = (each[1] - (each[0] - z.mean(0)).square() for each in (means, plain_means))
    sd = variance.where(variance > 0, plain_variance).clamp(min=0).sqrt()
    errors = [each[0] * z.any(0) for each in (result.standard_error, result.plain_standard_error)]
    table = torch.stack([means[0], sd, errors[0], plain_means[0], errors[1]], 1) * unit[:, None]
    table[:, [0, 3]] += centre[:, None]
    return table
