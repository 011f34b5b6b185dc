"""NumPyro models of real data: the eight schools of Rubin (1981), and public data sets that statsmodels ships."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro import plate, sample
from statsmodels import datasets

EFFECTS, ERRORS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def _table(name: str) -> Any:
    return getattr(datasets, name).load_pandas()


def _standard(values: Any) -> np.ndarray:
    values = np.asarray(values, float)
    return (values - values.mean(0)) / values.std(0)


def _line(x: np.ndarray, scale: float = 2.5) -> Any:
    return sample("alpha", dist.Normal(0, 5)) + x @ sample("beta", dist.Normal(0, scale).expand(x.shape[1:]).to_event())


def schools(is_centred: bool = False) -> None:
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    with plate("school", 8):
        theta = sample("theta", dist.Normal(mu, tau)) if is_centred else mu + tau * sample("eta", dist.Normal())
        sample("y", dist.Normal(theta, ERRORS), obs=EFFECTS)


def linear(x: np.ndarray, y: np.ndarray, noise: Any = dist.Normal) -> None:
    sample("y", noise(_line(x), sample("sigma", dist.Exponential(1))), obs=y)


def logistic(x: np.ndarray, y: np.ndarray) -> None:
    sample("y", dist.Bernoulli(logits=_line(x)), obs=y)


def counts(x: np.ndarray, y: np.ndarray) -> None:
    sample("y", dist.NegativeBinomial2(jnp.exp(_line(x, 1)), sample("phi", dist.Gamma(2, 0.2))), obs=y)


def uneven(x: np.ndarray, y: np.ndarray) -> None:
    spread = jnp.exp(sample("level", dist.Normal(0, 2)) + x[:, 0] * sample("growth", dist.Normal()))
    sample("y", dist.Normal(_line(x), spread), obs=y)


def grouped(x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> None:
    tau = sample("tau", dist.HalfNormal(1))
    with plate("group", groups.max() + 1):
        offsets = sample("offset", dist.Normal(0, tau))
    sample("y", dist.Normal(_line(x) + offsets[groups], sample("sigma", dist.Exponential(1))), obs=y)


def process(x: np.ndarray, y: np.ndarray) -> None:
    length, size = sample("length", dist.InverseGamma(5, 3)), sample("size", dist.HalfNormal(1))
    covariance = size**2 * jnp.exp(-(((x - x[:, None]) / length) ** 2) / 2)
    sample(
        "y",
        dist.MultivariateNormal(
            np.zeros(len(x)), covariance_matrix=covariance + sample("sigma", dist.HalfNormal(1)) ** 2 * np.eye(len(x))
        ),
        obs=y,
    )


def models() -> dict[str, Callable[[], None]]:
    def regression(model: Any, name: str, rows: slice = slice(None), is_standard: bool = True, **more: Any) -> Any:
        x, y = (np.asarray(each, float)[rows] for each in (_table(name).exog, _table(name).endog))
        return partial(model, _standard(x), _standard(y) if is_standard else y, **more)

    spots, firms, flow = (
        _standard(_table("sunspots").endog),
        _table("grunfeld").data,
        _table("nile").data["volume"][::4],
    )
    invested = _standard(np.log(firms[["value", "capital", "invest"]]))
    return {
        "schools": schools,
        "stack loss": regression(linear, "stackloss", noise=partial(dist.StudentT, 4)),
        "longley": regression(linear, "longley"),
        "sunspots": partial(linear, np.stack([spots[5 - lag : -lag] for lag in range(1, 6)], 1), spots[5:]),
        "spector": regression(logistic, "spector", is_standard=False),
        "affairs": partial(logistic, _standard(_table("fair").exog[::16]), np.asarray(_table("fair").endog[::16] > 0)),
        "executions": regression(counts, "cpunish", is_standard=False),
        "engel": regression(uneven, "engel"),
        "grunfeld": partial(grouped, invested[:, :2], invested[:, 2], np.unique(firms["firm"], return_inverse=True)[1]),
        "nile": partial(process, _standard(np.arange(len(flow))), _standard(flow)),
    }
