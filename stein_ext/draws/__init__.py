"""The one type of sample, and the forms from which it is made."""

from stein_ext.draws.sample import Draws

__all__ = ["Draws"]
