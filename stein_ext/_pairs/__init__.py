"""From any kernel to the ops."""

from stein_ext._pairs.base_pairs import BasePairs
from stein_ext._pairs.pairs import Pairs, in_one_wait

__all__ = ["BasePairs", "Pairs", "in_one_wait"]
