"""The kernel Stein discrepancy, its matrix and its witness."""

from stein_ext._util.inputs import points_like
from stein_ext.discrepancies.exact import (
    SteinTerms,
    cumulative_ksd,
    ksd,
    ksd_squared,
    stein_diagonal,
    stein_gram,
    stein_matvec,
    stein_terms,
    witness,
)

__all__ = [
    "SteinTerms",
    "cumulative_ksd",
    "ksd",
    "ksd_squared",
    "points_like",
    "stein_diagonal",
    "stein_gram",
    "stein_matvec",
    "stein_terms",
    "witness",
]
