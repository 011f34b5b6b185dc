"""The learned Stein discrepancy: critics, their operator, and their training."""

from stein_ext.learned.critics import AffineCritic, MLPCritic
from stein_ext.learned.operators import lsd, stein_operator

__all__ = ["AffineCritic", "MLPCritic", "lsd", "stein_operator"]
