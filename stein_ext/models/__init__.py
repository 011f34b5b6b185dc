"""Models, and the forms in which their scores may be given."""

from stein_ext.models.rbm import GaussBernRBM
from stein_ext.models.scores import is_model, score_from_log_prob, scores_at

__all__ = ["GaussBernRBM", "is_model", "score_from_log_prob", "scores_at"]
