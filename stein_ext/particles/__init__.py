"""Moving particles towards a model."""

from stein_ext.particles._arrival import NotArrivedError
from stein_ext.particles.descent import ksd_descent
from stein_ext.particles.variational import svgd

__all__ = ["NotArrivedError", "ksd_descent", "svgd"]
