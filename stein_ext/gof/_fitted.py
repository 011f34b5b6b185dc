"""A test that allows for estimated parameters, by ignoring whatever a change in them could mend.

docs/theory.md derives it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util.autograd import leaves_of
from stein_ext._util.checks import is_finite
from stein_ext._util.gram import orthonormaliser
from stein_ext._util.memory import check_fits
from stein_ext._util.packing import unpack
from stein_ext._util.ranges import block_labels, slices
from stein_ext._util.run import Run
from stein_ext._util.sums import pair_mass
from stein_ext._util.windows import Window
from stein_ext.draws import Draws
from stein_ext.intake import relative_weights
from stein_ext.intake.bounded import on_the_whole_space
from stein_ext.kernels import Kernel

_MOST_PARAMETERS, _PROBED_ROWS, _MOST_VALUES = 1000, 4, 2**22
_REACH = 1000  # of a direction over the scores, so that a difference of two sums keeps its digits
_LEAST_SHARE = {torch.float32: 1e-6, torch.float64: 1e-12}  # of the largest eigenvalue
_NO_GRADIENT = (
    "fitted needs scores that depend on tensors which require a gradient, such as an nn.Module's trainable parameters"
)


def _scores_with_graph(draws: Draws, run: Run) -> Tensor:
    draws = draws._with(rows=draws.rows.detach(), _scores=draws._scores if draws.model is None else None)
    return on_the_whole_space(draws, run, "score", True).scores


@torch.enable_grad()
def fitted_parameters(fitted: Any, draws: Draws, run: Run) -> list[Tensor]:
    if fitted is True:
        # Autograd makes new leaves for the points each time, which two evaluations do not share.
        some = draws._at(torch.arange(min(_PROBED_ROWS, len(draws.rows))))
        first, second = (leaves_of(_scores_with_graph(some, run)) for _ in range(2))
        known = set(second) - set(leaves_of(draws.rows.view_as(draws.rows)))
        parameters = [each for each in first if each in known]
    else:
        parameters = list(fitted) if isinstance(fitted, Iterable) and not isinstance(fitted, Tensor) else [fitted]
        if not all(isinstance(each, Tensor) for each in parameters):
            raise TypeError("fitted must be True, False, or the tensors that were estimated")
        if frozen := [index for index, each in enumerate(parameters) if not each.requires_grad]:
            raise ValueError(f"the fitted tensors must require a gradient, but number {frozen[0]} does not")
    if not parameters:
        raise ValueError(_NO_GRADIENT)
    if (count := sum(each.numel() for each in parameters)) > _MOST_PARAMETERS:
        raise ValueError(f"fitted allows for at most {_MOST_PARAMETERS:,} parameters, but the model has {count:,}")
    return list(dict.fromkeys(parameters))


@torch.enable_grad()
def moved_samples(draws: Draws, parameters: list[Tensor], given: Draws, run: Run) -> list[Draws]:
    """The tested `draws`, with their scores moved along each of an orthogonal basis of the ∂s/∂θ."""
    (n, d), count = draws.rows.shape, sum(each.numel() for each in parameters)
    check_fits(24 * count * n * d, draws.rows.device, f"fitted, with {count:,} parameters and {n:,} rows,")
    scores = _scores_with_graph(given, run)
    probe = torch.zeros_like(scores, requires_grad=True)
    pulls: Any = []
    if scores.requires_grad:
        pulls = torch.autograd.grad(scores, parameters, probe, create_graph=True, allow_unused=True)
    entries = [each for pull in pulls if pull is not None and pull.requires_grad for each in pull.flatten()]
    if not entries:
        raise ValueError(_NO_GRADIENT)
    directions = scores.new_empty(len(entries), n * d, dtype=torch.float64)
    for row, entry in zip(directions.unbind(), entries, strict=True):
        row.copy_(torch.autograd.grad(entry, probe, retain_graph=True)[0].flatten())
    if not is_finite(directions):
        raise ValueError("the scores' derivatives in the fitted parameters must be finite")
    # Each coordinate in its own score's units, and each parameter in its own.
    units = draws.scores.double().square().mean(0).sqrt().clamp(min=1e-150)
    directions.view(-1, n, d).div_(units)
    sizes = directions.norm(dim=1, keepdim=True)
    directions = _orthonormal(directions.div_(sizes.where(sizes > 0, 1)), directions @ directions.T, draws.rows.dtype)
    if len(directions) >= n * d / 2:
        raise ValueError(f"{len(directions):,} fitted parameters leave too little of {n:,} rows to test")
    steps = directions.view(-1, n, d).mul_(units * (_REACH * (n * d) ** 0.5))
    return [draws._with(_scores=(draws.scores + step).to(draws.rows.dtype)) for step in steps]


def _orthonormal(rows: Tensor, gram: Tensor, dtype: torch.dtype) -> Tensor:
    """Combinations of them, without those that are lost in `dtype`'s rounding."""
    return orthonormaliser(gram, _LEAST_SHARE[dtype])[1].T @ rows


def mendable_part(draws: Draws, moved: list[Draws], kernel: Kernel, run: Run) -> Tensor:
    """(n, rank) features whose products are g(x)ᵀ H⁺ g(y)."""
    x, (n, d) = draws.rows, draws.rows.shape
    pairs, tilt = Pairs(x, draws.scores, kernel, run.quiet()), relative_weights(draws)
    weights = x.new_ones(n, dtype=torch.float64) if tilt is None else tilt

    def sums(scores: Tensor) -> Tensor:
        field = Pairs(x, scores, kernel, run.quiet()).witness(None, tilt)
        return torch.cat([field, pairs.matvec((weights / n).to(x.dtype)[:, None], (x, scores))], 1).double()

    own, operators, gram = (
        sums(draws.scores),
        weights.new_empty(len(moved), n),
        weights.new_empty(len(moved), len(moved)),
    )
    directions = torch.stack([each.scores for each in moved]).double().sub_(draws.scores).flatten(1)
    with run.bar("fitted parameters", len(moved)) as bar:
        for index, each in enumerate(moved):
            field, operator = (sums(each.scores) - own).split([d, 1], 1)
            operators[index], gram[index] = operator[:, 0], directions @ (field * weights[:, None] / n).flatten()
            bar.advance(1)
    return _orthonormal(operators, (gram + gram.T) / 2, x.dtype).T


class Remainder:
    """The sums that a test needs, of u less the products of the rows' `features`."""

    def __init__(self, pairs: Pairs, features: Tensor) -> None:
        self._pairs, self._features = pairs, features

    def diagonal(self) -> Tensor:
        return self._pairs.diagonal() - self._features.square().sum(1)

    def bias(self, weights: Tensor | None) -> float:
        """A fit to these rows shrinks the diagonal, and so raises the U-statistic. This is the jackknife's bound."""
        diagonal = self.diagonal()
        weights = torch.ones_like(diagonal) if weights is None else weights / weights.max()
        values = (weights.sum() ** 2 / weights.square().sum()).item() * self._pairs.x.shape[1]
        leverage = min(0.5, self._features.shape[1] / values)
        return ((1 - leverage) ** -2 - 1) * (weights.square() @ diagonal / pair_mass(weights, "u")).item()

    def block_sums(self, ends: list[int], weights: Tensor | None) -> Tensor:
        rows = self._features if weights is None else self._features * weights[:, None]
        labels, zeros = block_labels(ends, rows.device), rows.new_zeros(len(ends), rows.shape[1])
        sums, own = zeros.index_add(0, labels, rows), zeros.index_add(0, labels, rows.square()).sum(1)
        return (
            self._pairs.block_sums(ends, weights) - (sums @ sums.T).tril(-1) - ((sums.square().sum(1) - own) / 2).diag()
        )

    def total(self, window: Window) -> Tensor:
        return self._pairs.total(window) - self._form(self._features[..., None], window)[0]

    def forms(self, multipliers: Tensor, window: Window) -> Tensor:
        parts = slices(multipliers.shape[1], max(1, _MOST_VALUES // self._features.numel()))
        draws = (unpack(multipliers[:, part], len(self._features), torch.float64) for part in parts)
        known = torch.cat([self._form(self._features[..., None] * each[:, None], window) for each in draws])
        return self._pairs.forms(multipliers, window) - known

    @staticmethod
    def _form(rows: Tensor, window: Window) -> Tensor:
        """(n, rank, draws) to each draw's sum of products, over the pairs whose lags are within the window."""
        running = rows.cumsum(0)

        def from_lag(lag: int) -> Tensor:
            return (rows[lag:] * running[: max(0, len(rows) - lag)]).sum((0, 1))

        return 2 * (from_lag(window.least_lag) - from_lag(window.most_lag + 1))
