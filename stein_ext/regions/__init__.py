"""What a sample's scores cannot show, and an estimate must therefore take from the sample: its bounds and its modes."""

from stein_ext.regions.bounds import Unbounded
from stein_ext.regions.modes import Modes

__all__ = ["Modes", "Unbounded"]
