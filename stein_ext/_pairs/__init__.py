"""The one door to the ops."""

from stein_ext._pairs.calls import directly, through_pairs
from stein_ext._pairs.pairs import Pairs
from stein_ext._pairs.windows import TRIANGLE, Window, equal_parts, whole_tiles

__all__ = ["TRIANGLE", "Pairs", "Window", "directly", "equal_parts", "through_pairs", "whole_tiles"]
