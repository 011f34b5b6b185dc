"""The base kernels, and the ways to whiten, tilt and combine them."""

from stein_ext._ops import KernelArguments
from stein_ext._util.spacing import MEDIAN_POINTS
from stein_ext.kernels.bandwidth import Bandwidth, median_bandwidth
from stein_ext.kernels.base import Kernel, Multiple, Sum
from stein_ext.kernels.linear import Linear
from stein_ext.kernels.radial import IMQ, RBF, Matern52, Radial, as_kernel, kernel_arguments
from stein_ext.kernels.tilted import Tilted
from stein_ext.kernels.whitened import Whitened

__all__ = [
    "IMQ",
    "MEDIAN_POINTS",
    "RBF",
    "Bandwidth",
    "Kernel",
    "KernelArguments",
    "Linear",
    "Matern52",
    "Multiple",
    "Radial",
    "Sum",
    "Tilted",
    "Whitened",
    "as_kernel",
    "kernel_arguments",
    "median_bandwidth",
]
