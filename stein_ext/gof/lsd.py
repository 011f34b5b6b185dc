"""The test of Stein's identity for a critic learned on other rows."""

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import nn

from stein_ext._util import random as _random
from stein_ext._util.inputs import as_count, as_level, as_number, as_positive, check_choice
from stein_ext._util.memory import check_fits
from stein_ext._util.progress import Progress
from stein_ext._util.run import BackendName, Run
from stein_ext.dependence import Blocks
from stein_ext.draws import Draws
from stein_ext.gof._preamble import (
    account_of,
    draws_to_test,
    moving_columns,
)
from stein_ext.gof._verdict import carries_warnings, judged
from stein_ext.gof.identity import FEWEST_FOR_T, t_of
from stein_ext.gof.results import CriticResult, upper_tail
from stein_ext.learned import AffineCritic, MLPCritic
from stein_ext.learned._own_randomness import WithOwnRandomness
from stein_ext.learned.columns import AmongColumns, OnColumns
from stein_ext.learned.critics import Critic, Units
from stein_ext.learned.operators import Trace
from stein_ext.learned.training import Objective, Recipe, TrainingCurves, train
from stein_ext.types import Sample, Score

# The usual 80/10/10 leaves too few test points: t grows with their square root.
SPLIT = (0.6, 0.1, 0.3)
AFFINE_SPLIT = (0.5, 0.0, 0.5)


@carries_warnings
def lsd_test(
    x: Sample,
    score: Score | None = None,
    *,
    critic: Literal["mlp", "affine"] | nn.Module = "mlp",
    penalty: float = 0.1,
    objective: Objective = "mean",
    split: Sequence[float] | None = None,
    hidden: int | Sequence[int] = 32,
    steps: int = Recipe.steps,
    batch_size: int = Recipe.batch_size,
    learning_rate: float = Recipe.learning_rate,
    trace: Trace = "exact",
    alpha: float = 0.05,
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> CriticResult:
    """Test whether the rows of `x` come from the model, with a learned critic.

    The rows are `split` three ways: at random, or in stretches if they are not independent. A critic f is trained on
    the first part to maximise mean[sᵀf + div f] - `penalty` · mean |f|², or with `objective="ratio"` mean / std in
    place of the first mean. The step with the best mean / std on the second part is kept, or the last if that is empty.
    On the third, t = √n · mean / std is compared with the upper tail of the standard normal.

    `critic` is `"mlp"`, with one or two `hidden` widths; `"affine"`, which has a closed form; or
    any module from `(n, d)` to `(n, d)`, of which a copy is trained. `split` defaults to 60/10/30,
    and for `"affine"` to 50/0/50.

    Adam takes `steps` steps on `batch_size` rows each, at a `learning_rate` that falls to zero over the last third.

    >>> x = torch.randn(1000, 2, generator=torch.Generator().manual_seed(0))
    >>> lsd_test(x, lambda x: 2 - x, critic="affine").reject
    True
    """
    if not isinstance(critic, nn.Module) and critic not in ("mlp", "affine"):
        raise ValueError(f"critic must be 'mlp', 'affine' or an nn.Module, not {critic!r}")
    check_choice(trace, "trace", ("exact", "hutchinson"))
    check_choice(objective, "objective", ("mean", "ratio"))
    penalty = as_positive(penalty, "penalty")
    steps, batch_size = as_count(steps, "steps"), as_count(batch_size, "batch_size", 2)
    recipe = Recipe(steps, batch_size, as_positive(learning_rate, "learning_rate"), objective, trace)
    alpha = as_level(alpha)

    def test(whole: Draws) -> CriticResult:
        blocks, kept = Blocks.of(whole), moving_columns(whole)
        draws = blocks.draws if kept is None else blocks.draws._columns(kept)
        x, affine = draws.rows, critic == "affine"
        sizes = split_sizes(len(whole.rows), (AFFINE_SPLIT if affine else SPLIT) if split is None else split)

        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
            if blocks.are_rows_independent:
                parts = list(_random.permutation(len(x), x, generator).split(sizes))
            else:
                parts = blocks.split([size / sum(sizes) for size in sizes])
                if min(len(parts[0]), len(parts[2])) < 2:
                    raise ValueError(f"x has too few distinct points for the split: {len(x)}")
                parts[:2] = (blocks.equally_weighted(rows, generator) for rows in parts[:2])
            training, validation, tested = ((draws.rows[rows], draws.scores[rows]) for rows in parts)
            curves: TrainingCurves | None = None
            trained: nn.Module
            working: nn.Module
            if affine:
                trained = working = AffineCritic.fit(*training)
            else:
                units = Units.of(*training)
                if isinstance(critic, nn.Module):
                    trained = copy.deepcopy(critic).to(x)
                    seed = _random.draw_seed(generator)
                    working = trained if kept is None else OnColumns(trained, whole.rows[0], kept)
                    working = working if isinstance(working, Critic) else WithOwnRandomness(working, seed, x.device)
                else:
                    _check_training_fits(x, hidden, max(sizes))
                    trained = working = MLPCritic(x.shape[1], hidden, generator=generator).adopt(units)
                with Progress("training the critic", progress, steps) as bar:
                    curves = train(working, training, validation, units, penalty, recipe, generator, bar)
            t = t_of(*tested, working.eval(), trace, generator, blocks, parts[2])
        if kept is not None and isinstance(critic, str):
            trained = AmongColumns(trained, kept)
        name = critic if isinstance(critic, str) else type(critic).__name__
        return CriticResult(
            method=f"LSD test ({name} critic)",
            statistic=t,
            pvalue=upper_tail(t),
            alpha=alpha,
            n=len(whole.rows),
            critic=trained,
            curves=curves,
            **account_of(blocks),
        )

    return judged(test, draws_to_test(x, score, Run.of(backend, progress), generator, least=1), generator=generator)


def _check_training_fits(x: torch.Tensor, hidden: Any, rows: int) -> None:
    widths = [as_count(width, "hidden") for width in (hidden if isinstance(hidden, Sequence) else [hidden])]
    weights = sum(a * b for a, b in pairwise([x.shape[1], *widths, x.shape[1]]))
    # The weights, their gradients, Adam's two moments and the best copy; and a few activations of each row.
    check_fits(x.element_size() * (7 * weights + 6 * rows * sum(widths)), x.device, f"training with hidden={hidden}")


def split_sizes(n: int, split: Any) -> list[int]:
    if not isinstance(split, Sequence) or len(split) != 3:
        raise ValueError(f"split must be the three fractions for training, validation and testing, not {split!r}")
    fractions = [as_number(fraction, "split") for fraction in split]
    if min(fractions) < 0 or not math.isclose(sum(fractions), 1, rel_tol=1e-6):
        raise ValueError(f"split must be non-negative and add up to 1, not {split!r}")
    held_out = [round(n * fraction) for fraction in fractions[1:]]
    sizes = [n - sum(held_out), *held_out]
    if min(sizes if fractions[1] else sizes[::2]) < FEWEST_FOR_T:
        raise ValueError(
            f"x has too few points for the split: {n} give {sizes[0]} for training, {sizes[1]} for validation "
            f"and {sizes[2]} for testing, and each part in use needs {FEWEST_FOR_T}"
        )
    return sizes
