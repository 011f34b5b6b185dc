"""The test of Stein's identity for a given critic."""

from typing import Any

import torch
from torch import Tensor

from stein_ext._util.checks import check_finite
from stein_ext._util.inputs import as_level
from stein_ext._util.run import BackendName, Run
from stein_ext.dependence import Blocks
from stein_ext.draws import Draws
from stein_ext.gof._preamble import (
    account_of,
    draws_to_test,
    moving_columns,
)
from stein_ext.gof._resampling.signs import standardised_mean
from stein_ext.gof._verdict import carries_warnings, judged
from stein_ext.gof.results import CriticResult, upper_tail
from stein_ext.learned.columns import OnColumns
from stein_ext.learned.operators import Field, Trace, check_critic_options, operator_and_field
from stein_ext.learned.training import t_statistic
from stein_ext.types import Sample, Score

FEWEST_FOR_T = 10  # below this, t is too far from normal


@carries_warnings
def stein_identity_test(
    x: Sample,
    score: Score | None = None,
    critic: Field | None = None,
    *,
    trace: Trace = "exact",
    alpha: float = 0.05,
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
) -> CriticResult:
    """Test whether sᵀf + div f has mean zero, two-sided, for a critic f chosen without seeing `x`.

    >>> x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    >>> stein_identity_test(x, lambda x: 1 - x, torch.cos).reject
    True
    """
    critic = check_critic_options(critic, trace, generator)
    alpha = as_level(alpha)

    def test(draws: Draws) -> CriticResult:
        blocks, kept = Blocks.of(draws), moving_columns(draws)
        field: Any = critic if kept is None else OnColumns(critic, draws.rows[0], kept)
        moving = blocks.draws if kept is None else blocks.draws._columns(kept)
        t = t_of(moving.rows, moving.scores, field, trace, generator, blocks)
        fields = {"alpha": alpha, "n": len(draws.rows), "critic": critic, **account_of(blocks)}
        return CriticResult(method="Stein identity test", statistic=t, pvalue=2 * upper_tail(abs(t)), **fields)

    return judged(test, draws_to_test(x, score, Run.of(backend), generator, least=FEWEST_FOR_T), generator=generator)


@torch.no_grad()
def t_of(
    x: Tensor,
    scores: Tensor,
    critic: Field,
    trace: Trace,
    generator: torch.Generator | None,
    blocks: Blocks,
    rows: slice | Tensor = slice(None),
) -> float:
    """Standard normal under the model. The points are these `rows` of the blocks."""
    with torch.autocast(x.device.type, enabled=False):
        values = operator_and_field(x, scores, critic, trace, generator)[0]
    check_finite(values[None], "the critic's Stein operator")
    wide = values.double()
    # What varies by a few roundings alone would give an enormous t.
    if wide.std() <= 4 * torch.finfo(values.dtype).eps * wide.abs().max():
        raise ValueError("the critic's Stein operator has zero variance on these points, so t is undefined")
    return float(t_statistic(values)) if blocks.are_rows_independent else standardised_mean(wide, blocks, rows)
