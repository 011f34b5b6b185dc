"""The forms in which a model is given, and the models that the package brings."""

from stein_ext.models.binary import BernoulliRBM, Ising
from stein_ext.models.log_densities import score_from_log_prob
from stein_ext.models.rbm import GaussBernRBM
from stein_ext.models.scores import is_model

__all__ = ["BernoulliRBM", "GaussBernRBM", "Ising", "is_model", "score_from_log_prob"]
