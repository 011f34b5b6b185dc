"""From a sampler's finished run to `Draws`. Each adapter imports its library only when it is called."""

from stein_ext.readers.samplers.arviz import from_arviz
from stein_ext.readers.samplers.cmdstanpy import from_cmdstanpy
from stein_ext.readers.samplers.emcee import from_emcee
from stein_ext.readers.samplers.numpyro import from_numpyro
from stein_ext.readers.samplers.pymc import from_pymc
from stein_ext.readers.samplers.pyro import from_pyro

__all__ = ["from_arviz", "from_cmdstanpy", "from_emcee", "from_numpyro", "from_pymc", "from_pyro"]
