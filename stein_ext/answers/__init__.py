"""Tables in the user's own terms: of a run's variables, and of several runs."""

from stein_ext.answers.comparison import Comparison, compare
from stein_ext.answers.variables import Summary, summary

__all__ = ["Comparison", "Summary", "compare", "summary"]
