"""The one way in for a sample: whatever form `x` and `score` have, they become `Draws` here."""

from stein_ext.intake.events import flatten_events
from stein_ext.intake.log_prob import from_log_prob
from stein_ext.intake.samples import (
    as_draws,
    batch_of,
    checked,
    in_the_tables_order,
    is_batch,
    other_draws,
    other_points,
    points_of,
    refuse_weights,
    relative_weights,
    scored,
    unscored,
)
from stein_ext.intake.unconstraining import unconstrain

__all__ = [
    "as_draws",
    "batch_of",
    "checked",
    "flatten_events",
    "from_log_prob",
    "in_the_tables_order",
    "is_batch",
    "other_draws",
    "other_points",
    "points_of",
    "refuse_weights",
    "relative_weights",
    "scored",
    "unconstrain",
    "unscored",
]
