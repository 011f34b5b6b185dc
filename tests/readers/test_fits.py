"""The adapters on approximate fits, and on models and runs that are easy to misread. `.ci/samplers` runs them all."""

import pickle

import numpy as np
import pytest
import torch
from cases import import_pyro, library

import stein_ext as se

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.exhaustive]  # the libraries' own warnings
ROWS = np.random.default_rng(0).normal(2, 1, 40)
MEAN, SD = ROWS.sum() / 41, 41**-0.5  # of the posterior of their mean, from a standard normal prior
QUIET = {"progressbar": False, "random_seed": 0}


def assert_full_data(draws):
    torch.testing.assert_close(draws.scores, (MEAN - draws.rows) / SD**2, atol=1e-3, rtol=1e-3)


def test_log_densities_of_one_point():
    x = {"a": torch.randn(2, 200), "b": torch.randn(2, 200, 2)}
    for log_prob in (
        lambda p: -(p["a"] ** 2 + p["b"] @ p["b"]) / 2,
        lambda p: -(p["a"] ** 2 + p["b"] @ p["b"]) / (2 if p["a"] > -99 else 1),  # which cannot be batched
    ):
        draws = se.from_log_prob(x, log_prob)
        torch.testing.assert_close(draws.score, -draws.x)
        assert se.check(draws).modes == ()
    assert torch.equal(pickle.loads(pickle.dumps(draws)).score, draws.score)
    with pytest.raises(ValueError, match="one number for one point"):
        se.from_log_prob(x, lambda p: p["b"])
    with pytest.raises(ValueError, match="torch or JAX function of one point"):
        se.from_log_prob(x, lambda p: p["c"])


def test_blackjax():
    blackjax, jax = library("blackjax"), library("jax")

    def log_density(point):
        return point["log_rate"] - jax.numpy.exp(point["log_rate"]) - (point["w"] ** 2).sum() / 2

    def run(sampler, start):
        def step(state, key):
            return (state := sampler.step(key, state)[0]), state

        return jax.lax.scan(step, sampler.init(start), jax.random.split(jax.random.key(0), 3000))[1]

    start = {"log_rate": jax.numpy.zeros(()), "w": jax.numpy.zeros(2)}
    states = run(blackjax.nuts(log_density, 0.5, jax.numpy.ones(3)), start)
    draws = se.from_log_prob(states, log_density)
    np.testing.assert_allclose(draws.scores[:, 0], states.logdensity_grad["log_rate"], atol=1e-5)
    assert (draws.names, se.check(draws, alpha=0.002).passed) == (("log_rate", "w[0]", "w[1]"), True)
    tempered = run(blackjax.nuts(lambda point: log_density(point) / 2, 0.5, jax.numpy.ones(3)), start).position
    assert se.check(se.from_log_prob(tempered, log_density)).parameters[1].scale == pytest.approx(2**0.5, rel=0.1)


@pytest.mark.parametrize("guide", ["AutoNormal", "AutoLaplaceApproximation"])
def test_numpyros_svi(guide):
    numpyro, jax = library("numpyro"), library("jax")
    from numpyro import distributions, infer

    def model(rows):
        mu = numpyro.sample("mu", distributions.Normal())
        numpyro.deterministic("twice", 2 * mu)
        with numpyro.plate("rows", 40, subsample_size=10 if guide == "AutoNormal" else None):
            numpyro.sample("y", distributions.Normal(mu), obs=numpyro.subsample(rows, 0))

    svi = infer.SVI(model, getattr(infer.autoguide, guide)(model), numpyro.optim.Adam(0.005), infer.Trace_ELBO())
    result = svi.run(jax.random.key(0), 4000, rows := jax.numpy.asarray(ROWS), progress_bar=False)
    assert_full_data(draws := se.from_numpyro(svi, result, rows))
    assert se.check(draws, tolerance=0.6).passed
    assert se.summary(draws)["twice"][:2] == pytest.approx((2 * MEAN, 2 * SD), rel=1e-3)
    with pytest.raises(TypeError, match="holds no fit"):
        se.from_numpyro(svi)


def test_numpyros_unusual_runs():
    numpyro, jax = library("numpyro"), library("jax")
    from numpyro import distributions, infer

    def run(kernel, **options):
        mcmc = infer.MCMC(kernel, num_warmup=50, num_samples=50, progress_bar=False)
        mcmc.run(jax.random.key(0), **options)
        return mcmc

    def improper():
        x = numpyro.sample("x", distributions.ImproperUniform(distributions.constraints.real, (), ()))
        _, half = jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] / 2), (0, (x - 50) ** 2))
        numpyro.factor("near", jax.numpy.where(x > 20, -half, -np.inf))

    start = infer.init_to_value(values={"x": 50.0})
    draws = se.from_numpyro(run(infer.NUTS(improper, init_strategy=start, forward_mode_differentiation=True)))
    torch.testing.assert_close(draws.scores, 50 - draws.rows)
    kernel = infer.NUTS(potential_fn=lambda z: (z[0] ** 2 + z[1] @ z[1]) / 2)
    draws = se.from_numpyro(run(kernel, init_params=(jax.numpy.ones(()), jax.numpy.ones(2))))
    torch.testing.assert_close(draws.scores, -draws.rows)

    def in_batches():
        mu = numpyro.sample("mu", distributions.Normal())
        with numpyro.plate("rows", 40, subsample_size=10):
            numpyro.sample("y", distributions.Normal(mu), obs=numpyro.subsample(jax.numpy.asarray(ROWS), 0))

    with pytest.raises(ValueError, match=r"HMCECS.*from_log_prob"):
        se.from_numpyro(run(infer.HMCECS(infer.NUTS(in_batches))))


def test_pyros_svi():
    pyro = import_pyro()
    from pyro import distributions, infer

    def model(batch=None):
        mu = pyro.sample("mu", distributions.Normal(0.0, 1.0))
        with pyro.plate("rows", 40, subsample_size=batch) as rows:
            pyro.sample("y", distributions.Normal(mu, 1), obs=torch.tensor(ROWS).float()[rows])

    pyro.clear_param_store()
    svi = infer.SVI(model, infer.autoguide.AutoNormal(model), pyro.optim.Adam({"lr": 0.05}), infer.Trace_ELBO())
    for _ in range(20):
        svi.step()
    assert_full_data(draws := se.from_pyro(svi))
    assert se.check(draws).parameters[0].shift == pytest.approx((draws.rows.mean().item() - MEAN) / SD, rel=1e-3)
    with pytest.raises(ValueError, match="'rows' is subsampled"):
        se.from_pyro(svi, 10)


def test_pyros_unusual_runs():
    pyro = import_pyro()
    from pyro import distributions, infer

    def run(kernel, **options):
        mcmc = infer.MCMC(kernel, num_samples=10, warmup_steps=10, disable_progbar=True, **options)
        mcmc.run()
        return mcmc

    def model():
        x = pyro.sample("x", distributions.ImproperUniform(distributions.constraints.real, (), ()))
        pyro.sample("y", distributions.Exponential(1.0))
        pyro.sample("count", distributions.Poisson(x.exp()), obs=torch.tensor(2.5))  # which validation refuses

    start = infer.autoguide.init_to_value(values={"x": torch.tensor(1.0)})
    draws = se.from_pyro(run(infer.NUTS(model, init_strategy=start, max_tree_depth=3, max_plate_nesting=0)))
    torch.testing.assert_close(draws.scores, torch.tensor([2.5, 1]) - draws.rows.exp())
    with pytest.raises(ValueError, match=r"lack the parameter 'y'.*save_params"):
        se.from_pyro(
            run(infer.NUTS(model, init_strategy=start, max_tree_depth=3, max_plate_nesting=0), save_params=["x"])
        )
    transforms = {"y": distributions.transforms.SoftplusTransform().inv}
    kernel = infer.NUTS(
        lambda: pyro.sample("y", distributions.Exponential(1.0)), transforms=transforms, max_tree_depth=3
    )
    assert se.from_pyro(run(kernel)).names == ("unconstrained y",)


def test_pymcs_angles():
    pm = library("pymc")
    with pm.Model():
        pm.VonMises("angle", 3.0, 2.0)
        draws = se.from_pymc(trace := pm.sample(chains=2, cores=1, nuts_sampler="pymc", **QUIET))
    assert se.check(draws, alpha=0.002).pvalue > 0.002
    np.testing.assert_allclose(draws.to_dict()["angle"], trace.posterior["angle"], atol=1e-6)


def test_pymcs_minibatches_and_other_data():
    pm = library("pymc")
    with pm.Model():
        pm.Normal("y", pm.Normal("mu"), observed=pm.Minibatch(ROWS, batch_size=10), total_size=40)
        assert_full_data(se.from_pymc(pm.fit(500, **QUIET)))
    with pm.Model():
        pm.Normal("y", pm.Normal("mu"), observed=pm.Data("rows", ROWS))
        draws = se.from_pymc(trace := pm.sample(50, tune=50, chains=1, nuts_sampler="pymc", **QUIET))
        pm.set_data({"rows": ROWS + 1})
        assert_full_data(se.Draws(draws.rows + 1, draws.model))
        with pytest.raises(ValueError, match="set_data"):
            se.from_pymc(trace)


def test_an_interrupted_run():
    xarray, x = library("xarray"), np.random.default_rng(0).normal(size=(2, 30))
    x[1, 20:] = np.nan
    with pytest.raises(ValueError, match="chain 1 is padded with NaN from draw 20"):
        se.from_arviz(
            xarray.DataTree.from_dict({"posterior": xarray.Dataset({"a": (("chain", "draw"), x)})}), torch.neg
        )
