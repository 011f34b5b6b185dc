"""Sizes from how far a batch of Hamiltonian chains moves from the draws (Wang, Kasprzak and Huggins 2023)."""

import math

import torch
from torch import Tensor

from stein_ext._util import frames
from stein_ext._util import random as _random
from stein_ext._util.run import BackendName
from stein_ext._util.spacing import evenly_spaced, lower_median
from stein_ext.diagnostics._sizes.measures import NORMAL_QUANTILE, Measure, Sizes
from stein_ext.draws import Draws
from stein_ext.draws.functions import log_densities
from stein_ext.gof.modes import known_log_prob

_CHAINS, _MOST_VALUES, _FEWEST_CHAINS = 512, 2**19, 128
_GRADIENTS, _SETTLING_SHARE = 170, 0.45
_FEWEST_LEAPS, _MOST_LEAPS, _TRAVEL = 2, 8, 1.5  # the last in the model's standard deviations
_ACCEPTANCE, _SHORTEST_STEP = 0.75, 0.3  # the second as a share of the longest
_MOST_MEMORY, _MOST_TREND = 0.3, 3.5  # a correlation across the measured moves; and in standard errors
_END_SHARE, _LEAST_END_ACCEPTANCE = 40, 0.25  # one point in so many is at an end
_LOBATTO = (0.5 - math.sqrt(3 / 28), 49 / 180), (0.5, 16 / 45), (0.5 + math.sqrt(3 / 28), 49 / 180)
_LOBATTO_ENDS = 1 / 20


def is_random(live: Draws, backend: BackendName) -> bool:
    """As a minibatch's score is."""
    score, rows = live._scorer(backend), live.rows[:_FEWEST_CHAINS]
    first, second = (score(rows, keeps_graph=False) for _ in range(2))
    return not ((first - second).abs() <= 1e-3 * first.abs().amax(0)).all()


class _Chains:
    """In float64 on the host. The model gets its points as the sample has them."""

    def __init__(self, start: Tensor, live: Draws, generator: torch.Generator | None, backend: BackendName) -> None:
        self._like, self._generator, self._scorer = live.rows, generator, live._scorer(backend)
        log_prob = known_log_prob(live)
        self._log_prob = None if log_prob is None else live._function(log_prob, "log_prob")
        self.gradients, self.x = 0, start
        self.scores, self._heights = self._scores_at(start), self._heights_at(start)

    def _scores_at(self, x: Tensor) -> Tensor:
        self.gradients += 1
        return self._scorer(x.to(self._like), keeps_graph=False).cpu().double()

    def _heights_at(self, x: Tensor) -> Tensor:
        if self._log_prob is None:
            return torch.zeros_like(x[:, 0])
        return log_densities(self._log_prob(x.to(self._like)), x, "log_prob").cpu()

    def _rise(self, x: Tensor, scores: Tensor) -> Tensor:
        """Of the log density, from the score along the straight way."""
        way = x - self.x
        inner = sum(weight * self._scores_at(self.x + place * way) for place, weight in _LOBATTO)
        return ((inner + _LOBATTO_ENDS * (self.scores + scores)) * way).sum(1)

    def move(self, frame: frames.Frame, longest: float) -> Tensor:
        """Returns the chances of acceptance. Each chain has a step of its own, so that a stiff place holds none."""
        leaps = min(_MOST_LEAPS, max(_FEWEST_LEAPS, round(1.5 * _TRAVEL / longest)))
        shares, chance = _random.uniform((2, len(self.x), 1), self.x, self._generator)
        step, x, scores = longest * _SHORTEST_STEP**shares, self.x, self.scores
        start = _random.normal(x.shape, x, self._generator)
        velocity, is_lost = start + step / 2 * frame.scores(scores), torch.zeros_like(chance, dtype=torch.bool)
        bar = 1e3 * (1 + frame.scores(scores).norm(dim=1, keepdim=True))
        for leap in range(1, 1 + leaps):
            is_lost |= ~(velocity.norm(dim=1, keepdim=True) < bar)  # which the model need not be asked about
            x = self.x.where(is_lost, x + frame.moves(step * velocity))
            scores = self._scores_at(x)
            velocity += (step if leap < leaps else step / 2) * frame.scores(scores)
        heights = self._heights + self._rise(x, scores) if self._log_prob is None else self._heights_at(x)
        gain = heights - self._heights + (start.square() - velocity.square()).sum(1) / 2
        odds = gain.nan_to_num(-math.inf, -math.inf).clamp(max=0).exp()[:, None] * ~is_lost
        is_taken = chance < odds
        self.x, self.scores = x.where(is_taken, self.x), scores.where(is_taken, self.scores)
        self._heights = heights.where(is_taken[:, 0], self._heights)
        return odds[:, 0]

    def frame(self) -> frames.Frame:
        """From the chains that are not far out, since a few wild scores would shrink every step."""
        sizes = (self.scores - lower_median(self.scores, 0)).abs()
        sizes = (sizes / lower_median(sizes, 0).clamp(min=1e-150)).amax(1)
        is_tame = sizes <= 5 * sizes.median()
        return frames.of_the_model(self.x[is_tame], self.scores[is_tame], frames.can_turn(self.x[::2]))


def by_chains(run: Draws, live: Draws, generator: torch.Generator | None, backend: BackendName) -> Sizes:
    n, d = run.rows.shape
    count = max(_FEWEST_CHAINS, min(_CHAINS, _MOST_VALUES // d))
    rows = torch.from_numpy(evenly_spaced(n, count))
    chains = _Chains(run.rows[rows[torch.arange(count) % len(rows)]].double(), live, generator, backend)
    longest, kept, chances = 1.2 * d**-0.25, [], []
    while chains.gradients < _SETTLING_SHARE * _GRADIENTS:
        rate = chains.move(frame := chains.frame(), longest).mean().item()
        longest = min(1.6, longest * math.exp(2 * (rate - _ACCEPTANCE)))
    spread, centre = torch.std_mean(run.rows.double(), 0, correction=0)
    while chains.gradients < _GRADIENTS:
        kept.append((chains.x - centre) / spread)
        chances.append(chains.move(frame, longest))
    return _measured(
        torch.stack([*kept[1:], (chains.x - centre) / spread]), _are_barred(torch.cat(kept), torch.cat(chances))
    )


def _are_barred(points: Tensor, chances: Tensor) -> Tensor:
    """(d,): whether moves from one end of a column nearly all fail, as at a funnel's neck, so more may lie beyond."""
    ends = (points.topk(len(points) // _END_SHARE, 0, largest).indices for largest in (False, True))
    return torch.stack([chances[rows].mean(0) for rows in ends]).amin(0) < _LEAST_END_ACCEPTANCE


def _measured(z: Tensor, is_barred: Tensor) -> Sizes:
    """From (moves, chains, d) points in the sample's own units. The chains are independent, and give the errors."""
    sd, mean = torch.std_mean(z, (0, 1))
    u, (_, count, d) = (z - mean) / sd, z.shape
    shift, log_scale, lower = -mean / sd, -sd.log(), (u.square() - 1) / 2
    third, measures = max(1, len(z) // 3), []
    is_settled = ((u[0] * u[-1]).mean(0) < _MOST_MEMORY) & ~is_barred
    for series in u, lower:
        trend = series[-third:].mean(0) - series[:third].mean(0)
        is_settled &= trend.mean(0).abs() < _MOST_TREND * trend.std(0) / math.sqrt(count)
    for value, series in (shift, u + shift * lower), (log_scale, lower):
        error = NORMAL_QUANTILE * series.mean(0).std(0) / math.sqrt(count)
        bound = Measure.beyond(value, 2 * error)
        measures.append(Measure.of(value, error, value is shift).where(is_settled, bound).or_else(bound))
    has_covariance = d <= frames.MOST_TURNED_COLUMNS and is_settled.all()
    covariance = torch.cov(u.flatten(0, 1).T).view(d, d) if has_covariance else None
    return Sizes(
        measures[0], measures[1], covariance, "the sizes come from short Hamiltonian chains, started at the draws"
    )
