"""What a selection makes small: u, and by default a few features too, for what u alone gets wrong.

Under u alone, a selection prefers rows with small scores, and so shrinks the spread; and it gives separate modes any
shares. So the default adds φ(x)ᵀφ(y) to u, for features whose mean under the model is zero.
"""

import math
from typing import Any

import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util.greedy import Columns
from stein_ext._util.run import Run
from stein_ext.draws import Draws
from stein_ext.gof._preamble import check_importance_weights
from stein_ext.gof._wild import wild_rows
from stein_ext.kernels import Kernel, Whitened
from stein_ext.kernels.base import Reference
from stein_ext.kernels.default import kernel_for
from stein_ext.regions import Modes, Unbounded
from stein_ext.regions.modes import representatives

_FEWEST_ROWS, _FEWEST_MOMENT_ROWS, _MOMENT_ROWS_EACH = 20, 4000, 20  # the last for each row that is chosen
_WIDEST = 8.0  # standard deviations, at which the moments' features stop
_BATCHES, _MOST_MEAN_SQUARE, _MOST_ERRORS = 20, 3.0, 6.0  # of Stein's identities, in a sample without bias
_SHARE_GAIN, _MOST_SHORTFALL = 30.0, 0.15


class Objective:
    def __init__(
        self,
        given: Draws,
        kernel: Any,
        m: int,
        run: Run,
        *,
        is_plain: bool = False,
        is_greedy: bool = False,
        wide: bool = False,
    ) -> None:
        """For choosing m rows. It `is_plain` u if the user has named a kernel, or another remedy."""
        is_plain, self._run = is_plain or kernel is not None or len(given.rows) < _FEWEST_ROWS, run
        self.draws = draws = Unbounded.of(given, run, finds_edges=not is_plain).draws
        check_importance_weights(draws)
        x, scores, modes = draws.rows, draws.scores, None if is_plain else Modes.of(draws)
        centred = x if modes is None else modes.centred(x)
        self.kernel = kernel_for(kernel, centred, scores, run.backend)
        self.pairs = Pairs(x, scores, self.kernel, run, wide=wide)
        self.features = (
            None if is_plain else _features(given.rows.detach(), draws, centred, modes, self.kernel, m, run, is_greedy)
        )
        if wide and self.features is not None:
            self.features = self.features.double()

    def thin(self, m: int) -> Tensor:
        return self.pairs.thin(m, features=self.features)

    def columns(self) -> Columns:
        return self.pairs.columns().plus(self.features)

    def diagonal(self) -> Tensor:
        return self.pairs.diagonal() + (0 if self.features is None else self.features.square().sum(0))

    def times(self, weights: Tensor) -> Tensor:
        product = self.pairs.matvec(weights[:, None])[:, 0]
        return product if self.features is None else product + (self.features @ weights) @ self.features

    def gram(self, rows: Tensor | slice, columns: Tensor) -> Tensor:
        """In float64."""
        x, scores = self.draws.rows, self.draws.scores
        block = Pairs(x[rows], scores[rows], self.kernel, self._run.quiet(), wide=True).gram(
            (x[columns], scores[columns])
        )
        return (
            block
            if self.features is None
            else block + self.features[:, rows].T.double() @ self.features[:, columns].double()
        )


@torch.no_grad()
def _features(
    given: Tensor, draws: Draws, centred: Tensor, modes: Modes | None, kernel: Kernel, m: int, run: Run, is_greedy: bool
) -> Tensor:
    """(p, n). `given` are the rows on the user's scale, and `centred` those of the draws less their modes' centres."""
    is_tame, (n, d) = ~wild_rows(draws), draws.rows.shape
    some: Any = slice(None)
    most = max(_FEWEST_MOMENT_ROWS, _MOMENT_ROWS_EACH * m)
    if draws.weights is not None or n > most or not is_tame.all():
        some = representatives(is_tame.double() if draws.weights is None else is_tame * draws.weights, most)
    z, forces, is_turned = centred, draws.scores, False
    if isinstance(kernel, Whitened):
        frame = kernel._frame(Reference(centred, centred.dtype, run))
        z, forces = frame.points(centred[None])[0], frame.scores(forces[None])[0]
        is_turned = frame.root.ndim == 3 and bool(frame.root.tril(-1).any())
    own, middle = forces[some], z[some].mean(0)
    spreads, parts = (z[some] - middle).mul_(own).add_(1), []
    if not _shows_bias(own, spreads):
        parts.append(_moments(given, draws, some, m if is_greedy else math.inf))
    if is_turned or modes is not None or not parts:
        # Stein's identity for the spread, which needs no word from the sample.
        gains = torch.where(own.any(0), math.sqrt(2) / _deviations(spreads.T).clamp(min=1)[:, 0], 0)
        parts.append((z - middle).mul_(forces).add_(1).mul_(gains).clamp_(-1e15, 1e15).T.float())
    if modes is not None:
        parts.append((modes.indicators() * math.sqrt(_SHARE_GAIN * d)).T.float())
    # That of one column, in a typical row's own u.
    unit = (own[:: -(-len(own) // 200)].double().square().mean(1).median() + float(kernel.bandwidth) ** -2).sqrt()
    features = parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)
    return features.mul_(unit) if 1e-10 < unit < 1e3 else features.double().mul_(unit)


def _deviations(values: Tensor) -> Tensor:
    """Along the last dimension, which is kept."""
    return (
        torch.linalg.vector_norm(values - values.mean(-1, keepdim=True), dim=-1, keepdim=True) / values.shape[-1] ** 0.5
    )


def _shows_bias(*identities: Tensor) -> bool:
    """From the means of batches of consecutive rows, which allow for a chain."""
    count = len(identities[0]) // _BATCHES * _BATCHES
    means = torch.cat([each[:count].unflatten(0, (_BATCHES, -1)).mean(1) for each in identities], 1).double()
    squares = (means.mean(0).square() / means.var(0) * _BATCHES)[means.var(0) > 0]
    return bool(
        len(squares)
        and (squares.mean() > _MOST_MEAN_SQUARE * (1 + 4 / len(squares)) or squares.max() > _MOST_ERRORS**2)
    )


def _moments(given: Tensor, draws: Draws, some: Tensor | slice, picks: float) -> Tensor:
    """Each column and its square, less the sample's means of them, as its own scores correct those."""
    columns = given.T.contiguous()
    columns = columns - columns[:, some].mean(1, keepdim=True)
    features = given.new_empty(len(columns), 2, len(given), dtype=torch.float32)
    features[:, 0] = (
        (columns / _deviations(columns[:, some].double()).to(given.dtype))
        .nan_to_num_(0, 0, 0)
        .clamp_(-_WIDEST, _WIDEST)
    )
    torch.square(features[:, 0], out=features[:, 1])
    values = features[:, :, some]
    means, sizes = values.mean(2, keepdim=True), _deviations(values)
    if draws.rows.shape == given.shape:
        x, scores = draws.rows[some].T.contiguous(), draws.scores[some].T.contiguous()
        variates = torch.stack([scores, (x - x.mean(1, keepdim=True)).mul_(scores).add_(1)], 1)
        variates = variates.div_(variates.abs().amax(2, keepdim=True)).float().nan_to_num_(0, 0, 0)
        variates = variates.div_(_deviations(variates)).nan_to_num_(0, 0, 0)
        variates -= (offsets := variates.mean(2, keepdim=True))
        gram = variates @ variates.mT + 1e-4 * values.shape[2] * torch.eye(2, device=x.device)
        means = means - torch.linalg.solve(gram, variates @ values.mT).mT @ offsets
    # A greedy choice takes a far row only once the squares have fallen well behind, so it ends that far short.
    means[:, 1] += (sizes[:, 1].square() / (2 * picks)).clamp(max=_MOST_SHORTFALL)
    return features.sub_(means).mul_(sizes.new_tensor([[1.0], [math.sqrt(2)]]) / sizes.clamp(min=1)).flatten(0, 1)
