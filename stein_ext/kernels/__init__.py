"""The base kernels, and the ways to whiten, tilt and combine them."""

from stein_ext.kernels.bandwidth import Bandwidth, median_bandwidth
from stein_ext.kernels.base import Kernel, Multiple, Sum
from stein_ext.kernels.linear import Linear
from stein_ext.kernels.radial import IMQ, RBF, Matern52, Radial, as_kernel
from stein_ext.kernels.tilted import Tilted
from stein_ext.kernels.whitened import Whitened

__all__ = [
    "IMQ",
    "RBF",
    "Bandwidth",
    "Kernel",
    "Linear",
    "Matern52",
    "Multiple",
    "Radial",
    "Sum",
    "Tilted",
    "Whitened",
    "as_kernel",
    "median_bandwidth",
]
