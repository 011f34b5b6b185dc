"""Choosing or weighting the points of a sample so that they represent the model better."""

from stein_ext.selection.compression import Compression, compress
from stein_ext.selection.thinning import thin
from stein_ext.selection.weights import stein_weights

__all__ = ["Compression", "compress", "stein_weights", "thin"]
