"""The forms in which a sample and its model are given, and the models that the package brings."""

from stein_ext.models.binary import BernoulliRBM, Ising
from stein_ext.models.log_densities import score_from_log_prob
from stein_ext.models.rbm import GaussBernRBM
from stein_ext.models.samples import adapted, flatten_events, take_chains, take_sample
from stein_ext.models.scores import is_model, scores_at
from stein_ext.models.unconstraining import unconstrain

__all__ = [
    "BernoulliRBM",
    "GaussBernRBM",
    "Ising",
    "adapted",
    "flatten_events",
    "is_model",
    "score_from_log_prob",
    "scores_at",
    "take_chains",
    "take_sample",
    "unconstrain",
]
