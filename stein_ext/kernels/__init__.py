"""The base kernels."""

from stein_ext.kernels.bandwidth import MEDIAN_POINTS, Bandwidth, median_bandwidth
from stein_ext.kernels.radial import IMQ, RBF, Kernel, Matern52, as_kernel, kernel_arguments

__all__ = [
    "IMQ",
    "MEDIAN_POINTS",
    "RBF",
    "Bandwidth",
    "Kernel",
    "Matern52",
    "as_kernel",
    "kernel_arguments",
    "median_bandwidth",
]
