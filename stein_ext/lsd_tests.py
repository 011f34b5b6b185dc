"""Tests of Stein's identity for one critic: a given one, or one learned on other rows."""

import copy
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from stein_ext import _random
from stein_ext._inputs import (
    BackendName,
    as_count,
    as_level,
    as_number,
    as_points,
    as_positive,
    check_choice,
    check_generator,
    check_run_options,
)
from stein_ext._ops.checks import check_finite
from stein_ext._progress import Progress
from stein_ext._resampling import check_size, finite_scores
from stein_ext._training import Objective, Recipe, t_statistic, train
from stein_ext.critics import AffineCritic, MLPCritic, Units
from stein_ext.operators import Field, Trace, check_critic_options, operator_and_field
from stein_ext.results import SteinTestResult, TrainingCurves

# The usual 80/10/10 leaves too few test points: t grows with their square root.
SPLIT = (0.6, 0.1, 0.3)
AFFINE_SPLIT = (0.5, 0.0, 0.5)
_FEWEST_POINTS = 10  # below this, t is too far from normal


def lsd_test(
    x: Any,
    score: Any,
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
) -> SteinTestResult:
    """Test whether the independent rows of `x` come from the model, with a learned critic.

    The rows are shuffled and `split` three ways. A critic f is trained on the first part to maximise
    mean[sᵀf + div f] - penalty · mean |f|², or with `objective="ratio"` mean / std in place of the
    first mean. The step with the best mean / std on the second part is kept, or the last if that is empty.
    On the third, t = √n · mean / std is compared with the upper tail of the standard normal.

    `critic` is `"mlp"`, with one or two `hidden` widths; `"affine"`, which has a closed form; or
    any module from `(n, d)` to `(n, d)`, of which a copy is trained. `split` defaults to 60/10/30,
    and for `"affine"` to 50/0/50.

    >>> x = torch.randn(1000, 2, generator=torch.Generator().manual_seed(0))
    >>> lsd_test(x, lambda x: 2 - x, critic="affine").reject
    True
    """
    check_run_options(backend, progress)
    if not isinstance(critic, nn.Module) and critic not in ("mlp", "affine"):
        raise ValueError(f"critic must be 'mlp', 'affine' or an nn.Module, not {critic!r}")
    check_choice(trace, "trace", ("exact", "hutchinson"))
    check_generator(generator)
    check_choice(objective, "objective", ("mean", "ratio"))
    alpha, penalty = as_level(alpha), as_positive(penalty, "penalty")
    steps, batch_size = as_count(steps, "steps"), as_count(batch_size, "batch_size", 2)
    recipe = Recipe(steps, batch_size, as_positive(learning_rate, "learning_rate"), objective, trace)
    x, affine = as_points(x), critic == "affine"
    sizes = split_sizes(len(x), (AFFINE_SPLIT if affine else SPLIT) if split is None else split)
    scores = finite_scores(x, score, backend)

    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
        order = _random.permutation(len(x), x, generator)
        training, validation, test = zip(x.detach()[order].split(sizes), scores[order].split(sizes), strict=True)
        curves: TrainingCurves | None = None
        trained: nn.Module
        if affine:
            trained = AffineCritic.fit(*training)
        else:
            units = Units.of(*training)
            if isinstance(critic, nn.Module):
                trained = copy.deepcopy(critic).to(x)
            else:
                trained = MLPCritic(x.shape[1], hidden, generator=generator).adopt(units)
            # A user's module may have dropout, which draws from the global generators.
            seed = _random.draw_seed(generator) if isinstance(critic, nn.Module) else None
            lent = nullcontext() if seed is None else _random.seeded_globally(seed, x.device)
            with Progress("training the critic", progress, steps) as bar, lent:
                curves = train(trained, training, validation, units, penalty, recipe, generator, bar)
        t = _t_of(*test, trained.eval(), trace, generator)
    name = critic if isinstance(critic, str) else type(critic).__name__
    return SteinTestResult(
        method=f"LSD test ({name} critic)",
        statistic=t,
        pvalue=upper_tail(t),
        alpha=alpha,
        n=len(x),
        critic=trained,
        curves=curves,
    )


def stein_identity_test(
    x: Any,
    score: Any,
    critic: Field,
    *,
    trace: Trace = "exact",
    alpha: float = 0.05,
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
) -> SteinTestResult:
    """Test whether sᵀf + div f has mean zero, two-sided, for a critic f chosen without seeing `x`."""
    check_run_options(backend)
    check_critic_options(critic, trace, generator)
    alpha, x = as_level(alpha), as_points(x)
    check_size(len(x), _FEWEST_POINTS)
    t = _t_of(x.detach(), finite_scores(x, score, backend), critic, trace, generator)
    pvalue = 2 * upper_tail(abs(t))
    return SteinTestResult(
        method="Stein identity test", statistic=t, pvalue=pvalue, alpha=alpha, n=len(x), critic=critic
    )


def upper_tail(t: float) -> float:
    return math.erfc(t / math.sqrt(2)) / 2


def split_sizes(n: int, split: Any) -> list[int]:
    if not isinstance(split, Sequence) or len(split) != 3:
        raise ValueError(f"split must be the three fractions for training, validation and testing, not {split!r}")
    fractions = [as_number(fraction, "split") for fraction in split]
    if min(fractions) < 0 or not math.isclose(sum(fractions), 1, rel_tol=1e-6):
        raise ValueError(f"split must be non-negative and add up to 1, not {split!r}")
    held_out = [round(n * fraction) for fraction in fractions[1:]]
    sizes = [n - sum(held_out), *held_out]
    if min(sizes if fractions[1] else sizes[::2]) < _FEWEST_POINTS:
        raise ValueError(
            f"x has too few points for the split: {n} give {sizes[0]} for training, {sizes[1]} for validation "
            f"and {sizes[2]} for testing, and each part in use needs {_FEWEST_POINTS}"
        )
    return sizes


@torch.no_grad()
def _t_of(x: Tensor, scores: Tensor, critic: Field, trace: Trace, generator: torch.Generator | None) -> float:
    with torch.autocast(x.device.type, enabled=False):
        values = operator_and_field(x, scores, critic, trace, generator)[0]
    check_finite(values[None], "the critic's Stein operator")
    wide = values.double()
    # What varies by a few roundings alone would give an enormous t.
    if wide.std() <= 4 * torch.finfo(values.dtype).eps * wide.abs().max():
        raise ValueError("the critic's Stein operator has zero variance on these points, so t is undefined")
    return float(t_statistic(values))
