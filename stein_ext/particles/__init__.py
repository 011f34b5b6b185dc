"""Moving particles towards a model."""

from stein_ext.particles.descent import ksd_descent, loss_and_gradient, minimise
from stein_ext.particles.variational import svgd

__all__ = ["ksd_descent", "loss_and_gradient", "minimise", "svgd"]
