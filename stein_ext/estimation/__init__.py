"""Expectations under the model, with control variates made from the scores."""

from stein_ext.estimation.control_variates import Expectation, expectation

__all__ = ["Expectation", "expectation"]
