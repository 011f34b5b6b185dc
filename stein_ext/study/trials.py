"""The study's design, and one batch of its trials."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.progress import Progress
from stein_ext.gof import ksd_test
from stein_ext.gof.lsd import AFFINE_SPLIT, SPLIT, split_sizes
from stein_ext.gof.results import upper_tail
from stein_ext.learned import AffineCritic, MLPCritic
from stein_ext.learned.critics import Critic, Units
from stein_ext.learned.operators import operator_and_field
from stein_ext.learned.training import Recipe, t_statistic, train
from stein_ext.models import GaussBernRBM

POINTS = 1000
PENALTIES = (0.1, 1.0, 10.0)
POSTER_SPLIT = (0.8, 0.1, 0.1)
ALPHAS = {"poster": 0.1, "published": 0.05}
_SIZES = ((50, 40), (100, 80), (200, 100))
# 100 sweeps give the right level. The chains go on gathering in fewer modes, which raises every test's power, so
# the published rates need their 2,000.
_SWEEPS = {"poster": 100, "published": 2000}
_TRIALS_AT_ONCE = 10  # enough to amortise Python, and few enough to stay in cache


class Batch(NamedTuple):
    """Trials that run together, and are saved together."""

    protocol: str
    d: int
    hidden: int
    sigma: float
    first_trial: int
    trials: int

    @property
    def key(self) -> str:
        return " ".join(map(str, self))


def plan(trials: int) -> list[Batch]:
    """The poster's grid, then the published protocol."""
    cells = [("poster", *size, sigma, trials) for size in _SIZES for sigma in (0.0, 0.02, 0.04, 0.06)]
    cells += [("published", *_SIZES[0], sigma, trials) for sigma in (0.0, 0.01, 0.02, 0.03, 0.04)]
    return [
        Batch(protocol, d, hidden, sigma, first, min(_TRIALS_AT_ONCE, count - first))
        for protocol, d, hidden, sigma, count in cells
        for first in range(0, count, _TRIALS_AT_ONCE)
    ]


def _poster_models(batch: Batch, generator: torch.Generator) -> tuple[GaussBernRBM, GaussBernRBM]:
    """The data's RBM and the model: a fresh one per trial, with the model perturbed."""
    each = [GaussBernRBM.random(batch.d, batch.hidden, generator=generator) for _ in range(batch.trials)]
    data = GaussBernRBM(*(torch.stack(values) for values in zip(*(rbm.parameters() for rbm in each), strict=True)))
    return data, data.perturbed(batch.sigma, generator=generator)


def published_models(sigma: float, shape: tuple[int, int] = _SIZES[0]) -> tuple[GaussBernRBM, GaussBernRBM]:
    """The one RBM and the one perturbation on which Schrab et al. measured their rates, with the data perturbed."""
    state = np.random.RandomState(0)
    weight = state.choice([-1.0, 1.0], shape)
    b, c, noise = (state.standard_normal(size) for size in (*shape, shape))
    return GaussBernRBM(weight + sigma * noise, b, c).float(), GaussBernRBM(weight, b, c).float()


def _learn(x: Tensor, scores: Tensor, sizes: list[int], penalty: float, generator: torch.Generator) -> Critic:
    training, validation, _ = zip(x.split(sizes, 1), scores.split(sizes, 1), strict=True)
    units = Units.of(*training)
    critic = MLPCritic(x.shape[2], batch=x.shape[:1], generator=generator).adopt(units)
    with torch.enable_grad():
        train(critic, training, validation, units, penalty, Recipe(), generator, Progress("", False))
    return critic


def _t_values(x: Tensor, scores: Tensor, critic: Critic, held_out: int) -> list[float]:
    return t_statistic(operator_and_field(x[:, -held_out:], scores[:, -held_out:], critic)[0]).tolist()


def _pvalues(batch: Batch, generator: torch.Generator) -> Iterator[tuple[str, list[float]]]:
    poster = batch.protocol == "poster"
    data, model = _poster_models(batch, generator) if poster else published_models(batch.sigma, (batch.d, batch.hidden))
    draw = partial(data.sample, POINTS, burn_in=_SWEEPS[batch.protocol], generator=generator, progress=False)
    x = draw() if poster else torch.stack([draw() for _ in range(batch.trials)])
    scores, data_scores = model.score(x), data.score(x)
    yield (
        "ksd",
        [ksd_test(*trial, bootstrap="rademacher", generator=generator).pvalue for trial in zip(x, scores, strict=True)],
    )

    fitted, _, held_out = split_sizes(POINTS, AFFINE_SPLIT)
    affine = AffineCritic.fit(x[:, :fitted], scores[:, :fitted])
    yield "affine", [upper_tail(t) for t in _t_values(x, scores, affine, held_out)]

    runs = [(f"lsd {penalty:g}", POSTER_SPLIT, penalty) for penalty in (PENALTIES if poster else PENALTIES[:1])]
    for name, split, penalty in runs if poster else [*runs, ("lsd default", SPLIT, PENALTIES[0])]:
        sizes = split_sizes(POINTS, split)
        critic = _learn(x, scores, sizes, penalty, generator)
        yield name, [upper_tail(t) for t in _t_values(x, scores, critic, sizes[2])]
        if poster:
            yield f"identity {penalty:g}", [2 * upper_tail(abs(t)) for t in _t_values(x, data_scores, critic, sizes[2])]


@torch.no_grad()
def run(batch: Batch, seed: int) -> dict[str, list[float]]:
    """Each test's p-values. They depend on the batch and the seed alone, so a run can resume anywhere."""
    entropy = np.random.SeedSequence([seed, *batch.key.encode()])
    return dict(_pvalues(batch, torch.Generator().manual_seed(int(entropy.generate_state(1)[0]))))
