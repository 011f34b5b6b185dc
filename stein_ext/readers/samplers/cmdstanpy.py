"""CmdStanPy's fits."""

from typing import Any

import numpy as np

from stein_ext.draws import Draws
from stein_ext.readers.stan import read_stan


def from_cmdstanpy(fit: Any) -> Draws:
    """The draws of `fit = model.sample(..., save_diagnostics=True)`, whose diagnostic files hold the gradients.

    Stan names an unconstrained parameter as it does the constrained one, so here the name gains its scale.

    >>> import cmdstanpy
    >>> with open("scale.stan", "w") as file:
    ...     print("parameters { real<lower=0> sigma; } model { sigma ~ exponential(1); }", file=file)
    >>> fit = cmdstanpy.CmdStanModel(stan_file="scale.stan").sample(save_diagnostics=True, show_progress=False)
    >>> from_cmdstanpy(fit).names
    ('log sigma',)
    """
    if type(fit).__name__ != "CmdStanMCMC":
        raise TypeError(f"fit must be what CmdStanModel.sample returned, not a {type(fit).__name__}")
    files = getattr(getattr(fit, "runset", fit), "diagnostic_files", None)
    if not files or not all(files):
        raise ValueError(
            "the fit holds no gradients: sample again with save_diagnostics=True (save_latent_dynamics=True before "
            "CmdStanPy 2.0)"
        )
    draws = read_stan(*files)
    columns, constrained = list(fit.column_names), fit.draws()
    names = []
    for k, name in enumerate(draws.names or ()):
        stem, *indices = name.split(".")
        name = f"{stem}[{','.join(indices)}]" if indices else stem
        values = constrained[:, :, columns.index(name)].T if name in columns else None
        names.append(_scale(draws.x[..., k].numpy(), values) + name)
    return Draws(draws, names=names)


def _scale(free: np.ndarray, values: np.ndarray | None) -> str:
    if values is not None:
        with np.errstate(over="ignore"):
            for word, mapped in ("", free), ("log ", np.exp(free)), ("logit ", 1 / (1 + np.exp(-free))):
                if np.allclose(mapped, values, rtol=1e-3, atol=1e-12):
                    return word
    return "unconstrained "
