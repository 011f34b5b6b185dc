"""The KSD in linear time, to a stated error."""

from stein_ext.sketching.approximation import approximate_ksd
from stein_ext.sketching.features import Estimate
from stein_ext.sketching.sketch import Sketch

__all__ = ["Estimate", "Sketch", "approximate_ksd"]
