"""Right and wrong runs of samplers, in NumPy. Each gives (trials, chains, n, d) points and their scores."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import signal, special

Array = np.ndarray
Shape = tuple[int, int, int, int]
rng = np.random.default_rng(0)


def reseed(*key: object) -> None:
    rng.bit_generator.state = np.random.default_rng(list(repr(key).encode())).bit_generator.state


def autoregression(coefficients: list[float], shape: Shape) -> Array:
    """Stationary standard normal series."""
    denominator = [1, *(-each for each in coefficients)]
    size = np.linalg.norm(signal.lfilter([1], denominator, np.eye(1, 2000)[0]))
    noise = rng.standard_normal((*shape[:2], shape[2] + 300 * bool(coefficients), shape[3]))
    return signal.lfilter([1 / size], denominator, noise, axis=2)[:, :, -shape[2] :]


def metropolis(shape: Shape) -> Array:
    """A random walk on a standard normal, in blocks of up to five coordinates."""
    width = next(width for width in (5, 4, 3, 2, 1) if shape[3] % width == 0)
    x, states = rng.standard_normal((*shape[:2], shape[3] // width, width)), []
    for _ in range(shape[2]):
        proposal = x + 2.38 / width**0.5 * rng.standard_normal(x.shape)
        gain = (x * x - proposal * proposal).sum(-1, keepdims=True) / 2
        states.append(x := np.where(-rng.standard_exponential(gain.shape) < gain, proposal, x))
    return np.stack(states, 2).reshape(shape)


CHAINS: dict[str, Callable[[Shape], Array]] = {
    "independent": partial(autoregression, []),
    "AR(0.9)": partial(autoregression, [0.9]),
    "antithetic": partial(autoregression, [-0.9]),
    "oscillating": partial(autoregression, [2 * 0.95 * np.cos(np.pi / 6), -(0.95**2)]),  # of period 12
    "Metropolis": metropolis,
}
_GRID = np.linspace(-7, 7, 20_001)
_STUDENT = special.stdtrit(3, special.ndtr(_GRID))
_LOG_GAMMA = np.log(special.gammaincinv(1.0, special.ndtr(_GRID)))


def student(z: Array) -> tuple[Array, Array]:
    x = np.interp(z, _GRID, _STUDENT)
    return x, -4 * x / (3 + x * x)


def log_gamma(z: Array) -> tuple[Array, Array]:
    x = np.interp(z, _GRID, _LOG_GAMMA)
    return x, 1 - np.exp(x)


def funnel(z: Array) -> tuple[Array, Array]:
    """Neal's: v has standard deviation 3, and the others the variance exp(v)."""
    v, rest = 3 * z[..., :1], z[..., 1:]
    to_v = -v / 9 + (rest * rest - 1).sum(-1, keepdims=True) / 2
    return np.concatenate([v, rest * np.exp(v / 2)], -1), np.concatenate([to_v, -rest * np.exp(-v / 2)], -1)


def correlated(z: Array) -> tuple[Array, Array]:
    """Normal, with neighbours correlated at 0.9 and units from 1e-3 to 1e3."""
    lags = np.arange(z.shape[-1])
    root = np.linalg.cholesky(0.9 ** np.abs(lags[:, None] - lags)) * np.logspace(-3, 3, len(lags))[:, None]
    return z @ root.T, -z @ np.linalg.inv(root)


# Each maps standard normal chains to its own.
MODELS: dict[str, Callable[[Array], tuple[Array, Array]]] = {
    "normal": lambda z: (z, -z),
    "correlated": correlated,
    "t3": student,
    "log-gamma": log_gamma,
    "funnel": funnel,
}


class Posterior(NamedTuple):
    score: Callable[[Array], Array]
    exact: Callable[[tuple[int, ...], float], Array]  # draws, with log scale's Jacobian to this power
    start: Array
    units: Array  # rough standard deviations
    log_scale: int  # which coordinate that is


def regression(rows: int = 40, predictors: int = 7) -> Posterior:
    """Flat priors on the coefficients and on σ, with correlated predictors in units from 1e-3 to 1e3."""
    design = correlated(rng.standard_normal((rows, predictors)))[0]
    y, precision = rng.standard_normal(rows), design.T @ design
    root = np.linalg.inv(np.linalg.cholesky(precision)).T
    best = root @ root.T @ design.T @ y
    residual = np.square(y - design @ best).sum()

    def score(x: Array) -> Array:
        offset, inverse = x[..., :-1] - best, np.exp(-2 * x[..., -1:])
        pull = offset @ precision
        return np.concatenate(
            [-pull * inverse, 1 - rows + (residual + (pull * offset).sum(-1, keepdims=True)) * inverse], -1
        )

    def exact(shape: tuple[int, ...], jacobian: float) -> Array:
        sigma = np.sqrt(residual / rng.chisquare(rows - predictors - jacobian, (*shape, 1)))
        return np.concatenate([best + sigma * rng.standard_normal((*shape, predictors)) @ root.T, np.log(sigma)], -1)

    draws = exact((2000,), 1)
    return Posterior(score, exact, draws.mean(0), draws.std(0), predictors)


def eight_schools() -> Posterior:
    """Non-centred, with the data of Rubin (1981): μ ~ N(0, 5²), τ ~ Cauchy⁺(0, 5), and x = (μ, log τ, η)."""
    y, error = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def score(x: Array) -> Array:
        mu, tau, eta = x[..., :1], np.exp(x[..., 1:2]), x[..., 2:]
        pull = (y - mu - tau * eta) / error**2
        to_tau = tau * (pull * eta).sum(-1, keepdims=True) + 1 - 2 * tau**2 / (25 + tau**2)
        return np.concatenate([pull.sum(-1, keepdims=True) - mu / 25, to_tau, tau * pull - eta], -1)

    def exact(shape: tuple[int, ...], jacobian: float) -> Array:
        grid = np.linspace(-14, 5, 40_001)[:, None]  # without its Jacobian the density is improper, so this cuts it
        weights = 1 / (error**2 + np.exp(2 * grid))
        precision, pull = weights.sum(1) + 1 / 25, (weights * y).sum(1)
        log_p = (np.log(weights).sum(1) - (weights * y * y).sum(1) + pull**2 / precision - np.log(precision)) / 2
        mass = np.exp(log_p + jacobian * grid[:, 0]) / (25 + np.exp(2 * grid[:, 0]))
        at = rng.choice(len(grid), (*shape, 1), p=mass / mass.sum())
        mu, tau = (pull[at] + rng.standard_normal(at.shape) * precision[at] ** 0.5) / precision[at], np.exp(grid[at, 0])
        sharpness = 1 + (tau / error) ** 2
        eta = (tau * (y - mu) / error**2 + rng.standard_normal((*shape, 8)) * sharpness**0.5) / sharpness
        return np.concatenate([mu, np.log(tau), eta], -1)

    draws = exact((2000,), 1)
    return Posterior(score, exact, draws.mean(0), draws.std(0), 1)


def _laplace(posterior: Posterior, shape: tuple[int, ...]) -> Array:
    def pull(z: Array) -> Array:
        return posterior.score(posterior.start + z * posterior.units) * posterior.units

    z, steps = np.zeros(len(posterior.start)), 1e-5 * np.eye(len(posterior.start))
    for _ in range(300):  # Newton's method, damped
        values, vectors = np.linalg.eigh((pull(z - steps) - pull(z + steps)) / 2e-5)
        z = z + 0.2 * np.clip(vectors @ (pull(z) @ vectors / np.abs(values)), -1, 1)
    return (
        posterior.start
        + (z + rng.standard_normal((*shape, len(z))) / np.abs(values) ** 0.5 @ vectors.T) * posterior.units
    )


def _mean_field(posterior: Posterior, shape: tuple[int, ...]) -> Array:
    """The optimum of the evidence bound, by its fixed point on common draws."""
    mean, noise = posterior.start, rng.standard_normal((4000, len(posterior.start)))
    spread, noise = posterior.units / 10, np.concatenate([noise, -noise])
    for _ in range(150):
        scores = posterior.score(mean + spread * noise)
        mean = mean + 0.3 * spread**2 * scores.mean(0)
        spread = spread * np.abs(spread * (scores * noise).mean(0)) ** -0.25
    return mean + spread * rng.standard_normal((*shape, len(mean)))


def _langevin(posterior: Posterior, shape: tuple[int, ...]) -> Array:
    """Unadjusted, and preconditioned. Its step makes a normal target about 10% too wide."""
    root, step = np.linalg.cholesky(np.cov(posterior.exact((4000,), 1).T)), 0.35
    x, states = posterior.exact(shape[:-1], 1), []
    for _ in range(shape[-1]):
        drift = np.clip(step * posterior.score(x) @ root, -4, 4)  # or a rare jump would never return
        states.append(x := x + (drift + (2 * step) ** 0.5 * rng.standard_normal(x.shape)) @ root.T)
    return np.stack(states, -2)


def _shifted(posterior: Posterior, shape: tuple[int, ...]) -> Array:
    which = rng.integers(len(posterior.start))
    return posterior.exact(shape, 1) + 0.15 * posterior.units * (np.arange(len(posterior.start)) == which)


def _frozen(posterior: Posterior, shape: tuple[int, ...]) -> Array:
    x = posterior.exact(shape, 1)
    x[-1] = x[-1, 0]
    return x


# Each gives (chains, n, d) draws.
SAMPLERS: dict[str, Callable[[Posterior, tuple[int, ...]], Array]] = {
    "exact": lambda posterior, shape: posterior.exact(shape, 1),
    "mean-field": _mean_field,
    "Laplace": _laplace,
    "Langevin": _langevin,
    "lost Jacobian": lambda posterior, shape: posterior.exact(shape, 0),
    "shift": _shifted,
    "frozen chain": _frozen,
}
