"""Which rows of a sample move together. docs/dependence.md describes the method."""

from stein_ext.dependence.arrangement import in_order
from stein_ext.dependence.blocks import Blocks

__all__ = ["Blocks", "in_order"]
