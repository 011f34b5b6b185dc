"""Random frequencies from a profile's spectral law.

Each built-in profile is a mixture of Gaussians, so a frequency is a normal vector times a random scale. The quantiles
of its squared length and of that scale are cut into cells, which are drawn by their masses times a need.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from scipy.special import expit, gammainccinv, gammaincinv

_EDGES = np.linspace(-28, 28, 81)  # logits of quantiles. Beyond them lies 1e-12 of the mass
_MATERN_SHAPE = 2.5


def _gamma(shape: float, logits: np.ndarray) -> np.ndarray:
    """Its quantiles, with all their digits in both tails."""
    values, is_low = np.empty_like(logits), logits < 0
    values[is_low], values[~is_low] = (
        gammaincinv(shape, expit(logits[is_low])),
        gammainccinv(shape, expit(-logits[~is_low])),
    )
    return values


def _squared_scales(profile: str, beta: float, logits: np.ndarray) -> np.ndarray:
    if profile == "rbf":
        return np.ones_like(logits)
    return _MATERN_SHAPE / _gamma(_MATERN_SHAPE, logits) if profile == "matern52" else 2 * _gamma(-beta, logits)


@lru_cache(64)
def _cells(profile: str, beta: float, d: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Their typical radii in ascending order, their masses, and the (2, cells) indices of their lower edges."""
    middles = (_EDGES[1:] + _EDGES[:-1]) / 2
    masses = np.abs(np.diff(expit(-np.abs(_EDGES))))
    radii = np.sqrt(np.outer(_squared_scales(profile, beta, middles), 2 * _gamma(d / 2, middles))).ravel()
    order = radii.argsort(kind="stable")
    return radii[order].clip(min=1e-30), np.outer(masses, masses).ravel()[order], np.stack(divmod(order, len(masses)))


def drawn(
    profile: str, beta: float, d: int, count: int, chances_of: Callable[..., np.ndarray], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """(count, d) frequencies, about in order of length, and the shares by which a sum over them estimates a mean.

    `chances_of` maps the cells' radii and masses to their chances. One frequency comes from each equal part of those.
    """
    radii, masses, corners = _cells(profile, beta, d)
    chances = chances_of(radii, masses)
    chances, totals = chances / chances.sum(), np.cumsum(chances) / chances.sum()
    cells = np.searchsorted(totals, (np.arange(count) + rng.random(count)) / count).clip(max=len(totals) - 1)
    low, high = _EDGES[corners[:, cells]], _EDGES[corners[:, cells] + 1]
    side = np.where(low + high < 0, 1, -1)  # from the nearer end of the quantiles
    quantiles = expit(side * low) + rng.random(low.shape) * (expit(side * high) - expit(side * low))
    scale, length = side * np.log(quantiles / (1 - quantiles))
    directions = rng.standard_normal((count, d))
    sizes = np.sqrt(_squared_scales(profile, beta, scale) * 2 * _gamma(d / 2, length))
    return directions * (sizes / np.linalg.norm(directions, axis=1))[:, None], masses[cells] / chances[cells] / count
