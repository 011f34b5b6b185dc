"""The kernel Stein discrepancy, its matrix and its witness."""

from stein_ext.discrepancies.base_kernel import kernel_matvec, mmd_squared
from stein_ext.discrepancies.exact import (
    SteinTerms,
    cumulative_ksd,
    ksd,
    ksd_squared,
    stein_gram,
    stein_matvec,
    stein_terms,
    witness,
)

__all__ = [
    "SteinTerms",
    "cumulative_ksd",
    "kernel_matvec",
    "ksd",
    "ksd_squared",
    "mmd_squared",
    "stein_gram",
    "stein_matvec",
    "stein_terms",
    "witness",
]
