"""Each adapter on a real run. `.ci/samplers` installs the libraries that the `test` extra leaves out.

The models have a positive, a bounded and a simplex parameter. Scores are held to finite differences of the library's
own log density, and `check` then holds the Jacobians to the draws.
"""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from cases import import_pyro, library

import stein_ext as se
from stein_ext import cli

xarray = pytest.importorskip("xarray")
pytestmark = pytest.mark.filterwarnings("ignore")  # the libraries' own
Y, COUNTS = np.array([0.3, 1.9, -0.4, 1.1, 2.5, 0.8]), np.array([3, 5, 2])


def assert_scores(draws, log_density, step=1e-5, tolerance=1e-5):
    for chain, row in (0, 0), (-1, -7):
        point = draws.x[chain, row].double().numpy()
        slopes = [
            (log_density(point + each) - log_density(point - each)) / (2 * step) for each in step * np.eye(len(point))
        ]
        np.testing.assert_allclose(draws.score[chain, row], np.array(slopes, float), rtol=tolerance, atol=tolerance)


def assert_passes(draws):
    report = se.check(draws, alpha=0.002)
    assert report.passed, report
    assert [each.name for each in report.parameters] == list(draws.names)


@pytest.fixture(scope="module")
def pymc_model():
    pm = library("pymc")
    with pm.Model(coords={"side": ["left", "right"]}) as model:
        mu, sigma = pm.Normal("mu", 0, 2, dims="side"), pm.HalfNormal("sigma", 2)
        pm.Beta("p", 2, 3)
        pm.Uniform("below", 0, sigma)  # its bound moves
        pm.Multinomial("counts", 10, pm.Dirichlet("w", np.full(3, 2.0)), observed=COUNTS)
        pm.Deterministic("twice", 2 * sigma)
        pm.Normal("y", mu[0], sigma, observed=Y)
    return model


def pymc_density(model):
    log_p, start = model.compile_logp(), model.initial_point()
    ends = np.cumsum([np.size(value) for value in start.values()])[:-1]
    return lambda z: log_p(
        {name: part.reshape(np.shape(start[name])) for name, part in zip(start, np.split(z, ends), strict=True)}
    )


PYMC_NAMES = (
    "mu[left]",
    "mu[right]",
    "log sigma",
    "logit p",
    "unconstrained below",
    "log-ratio w[0]",
    "log-ratio w[1]",
)


@pytest.mark.parametrize("sampler", ["pymc", "nutpie"])
def test_pymc(pymc_model, sampler):
    pm, _ = library("pymc"), library(sampler)
    with pymc_model:
        trace = pm.sample(nuts_sampler=sampler, chains=2, cores=1, progressbar=False, random_seed=0)
        draws = se.from_pymc(trace)
    assert (draws.names, draws.x.shape, len(draws.divergences)) == (PYMC_NAMES, (2, 1000, 7), 2)
    assert_scores(draws, pymc_density(pymc_model))
    assert_passes(draws)
    tree = trace if isinstance(trace, xarray.DataTree) else trace.to_datatree()
    assert torch.equal(se.from_pymc(tree, pymc_model).score, draws.score)
    few = draws.take(rows := se.thin(draws, m=5)).to_arviz().posterior
    for name in "mu", "below", "w", "twice":
        np.testing.assert_allclose(few[name][0], np.concatenate(trace.posterior[name].values)[rows], rtol=1e-6)
    assert few["mu"]["side"].values.tolist() == ["left", "right"]
    assert se.summary(draws, variables=["mu", "p"])["p"][:2] == pytest.approx((0.4, 0.2), rel=0.01)
    with pytest.raises(TypeError, match="needs the model"):
        se.from_pymc(trace)
    with pytest.raises(ValueError, match=r"no gradients.*from_pymc"):
        se.from_arviz(trace)


def test_advi_loses_a_correlation():
    pm = library("pymc")
    with pm.Model() as model:
        pm.Normal("b", pm.Normal("a") + pm.HalfNormal("c"), 0.3)
        fit = pm.fit(progressbar=False, random_seed=0)
    for draws in se.from_pymc(fit), se.from_pymc(fit.sample(2000), model):
        assert_scores(draws, pymc_density(model))
        report = se.check(draws)
        assert (report.verdict, "correlation" in [finding.kind for finding in report.findings]) == ("fail", True)


def test_pymc_refuses_a_discrete_parameter():
    pm = library("pymc")
    with pm.Model():
        pm.Normal("x", pm.Bernoulli("switch", 0.5))
        with pytest.raises(ValueError, match="'switch' is discrete"):
            se.from_pymc(pm.sample(20, tune=20, chains=1, progressbar=False, random_seed=0))


def test_nutpies_stored_gradients(pymc_model, tmp_path, capsys):
    nutpie = library("nutpie")
    options = {"chains": 2, "seed": 0, "progress_bar": False, "store_unconstrained": True, "store_gradient": True}
    trace = nutpie.sample(nutpie.compile_pymc_model(pymc_model), **options)
    draws, again = se.from_arviz(trace), se.from_pymc(trace, pymc_model)
    torch.testing.assert_close((draws.x, draws.score), (again.x, again.score))
    assert {"log sigma", "logit p"} <= set(draws.names)
    trace.to_netcdf(tmp_path / "run.nc")
    assert cli.main(["check", str(tmp_path / "run.nc"), "--alpha", "0.002", "--fail-on-reject"]) == 0
    assert "log sigma" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_numpyro():
    numpyro, jax = library("numpyro"), library("jax")
    from numpyro import distributions, infer

    def model(y, *, counts):
        mu, sigma = (
            numpyro.sample("mu", distributions.Normal(0, 2).expand([2])),
            numpyro.sample("sigma", distributions.HalfNormal(2)),
        )
        numpyro.sample("below", distributions.Uniform(0, sigma))
        w = numpyro.sample("w", distributions.Dirichlet(np.full(3, 2.0)))
        numpyro.deterministic("twice", 2 * sigma)
        numpyro.sample("counts", distributions.Multinomial(10, w), obs=counts)
        numpyro.sample("y", distributions.Normal(mu[0], sigma), obs=y)

    mcmc = infer.MCMC(infer.NUTS(model), num_warmup=500, num_samples=1000, num_chains=2, progress_bar=False)
    with pytest.raises(ValueError, match="run method"):
        se.from_numpyro(mcmc)
    mcmc.run(jax.random.PRNGKey(0), Y, counts=COUNTS)
    draws = se.from_numpyro(mcmc)
    assert draws.names == ("mu[0]", "mu[1]", "log sigma", "logit below", "stick-breaking w[0]", "stick-breaking w[1]")
    assert len(draws.divergences) == 2

    def log_density(z):
        point = {"mu": z[:2], "sigma": z[2], "below": z[3], "w": z[4:]}
        return -infer.util.potential_energy(model, (Y,), {"counts": COUNTS}, point)

    assert_scores(draws, log_density, 1e-2, 2e-3)  # in float32
    np.testing.assert_allclose(draws.x[:, -1, 3], mcmc.last_state.z["below"], atol=1e-4)
    assert_passes(draws)


@pytest.mark.exhaustive
def test_numpyro_with_a_potential_or_a_discrete_site():
    numpyro, jax = library("numpyro"), library("jax")
    from numpyro import distributions, infer

    options = {"num_warmup": 100, "num_samples": 100, "progress_bar": False}
    mcmc = infer.MCMC(infer.NUTS(potential_fn=lambda z: (z * z).sum() / 2), **options)
    mcmc.run(jax.random.PRNGKey(0), init_params=np.ones(2, np.float32))
    torch.testing.assert_close((draws := se.from_numpyro(mcmc)).score, -draws.x)

    def model():
        numpyro.sample("x", distributions.Normal(numpyro.sample("switch", distributions.Bernoulli(0.5))))

    mcmc = infer.MCMC(infer.DiscreteHMCGibbs(infer.NUTS(model)), **options)
    mcmc.run(jax.random.PRNGKey(0))
    with pytest.raises(ValueError, match="'switch' is discrete"):
        se.from_numpyro(mcmc)


@pytest.mark.exhaustive
def test_pyro():
    pyro = import_pyro()
    from pyro import distributions, infer

    def model(y):
        two = y.new_tensor(2.0)
        sigma = pyro.sample("sigma", distributions.HalfNormal(two))
        pyro.sample("p", distributions.Beta(two, 3))
        pyro.sample("w", distributions.Dirichlet(two.expand(3)))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", distributions.Normal(0, sigma), obs=y)

    mcmc = infer.MCMC(infer.NUTS(model), num_samples=300, warmup_steps=100, disable_progbar=True)
    with pytest.raises(ValueError, match="run method"):
        se.from_pyro(mcmc)
    mcmc.run(y := torch.from_numpy(Y))
    state, draws = torch.get_rng_state(), se.from_pyro(mcmc)
    assert torch.equal(state, torch.get_rng_state())
    assert draws.names == ("log sigma", "logit p", "stick-breaking w[0]", "stick-breaking w[1]")
    assert len(draws.divergences) == 1
    potential = infer.mcmc.util.initialize_model(model, (y,))[1]
    assert_scores(draws, lambda z: -potential({"sigma": (z := torch.tensor(z))[0], "p": z[1], "w": z[2:]}))
    assert_passes(draws)


STAN = """
data { array[6] real y; array[3] int counts; }
parameters { vector[2] mu; real<lower=0> sigma; real<lower=0, upper=1> p; simplex[3] w; }
model {
  mu ~ normal(0, 2); sigma ~ normal(0, 2); p ~ beta(2, 3); w ~ dirichlet(rep_vector(2, 3));
  counts ~ multinomial(w); y ~ normal(mu[1], sigma);
}"""


def test_cmdstanpy(tmp_path):
    cmdstanpy = library("cmdstanpy")
    (tmp_path / "model.stan").write_text(STAN)
    model, data = cmdstanpy.CmdStanModel(stan_file=tmp_path / "model.stan"), {"y": Y, "counts": COUNTS}
    with pytest.raises(ValueError, match="save_diagnostics=True"):
        se.from_cmdstanpy(plain := model.sample(data, chains=2, seed=0, show_progress=False))
    fit = model.sample(data, chains=2, seed=0, save_diagnostics=True, show_progress=False)
    draws = se.from_cmdstanpy(fit)
    assert draws.names == ("mu[1]", "mu[2]", "log sigma", "logit p", "unconstrained w[1]", "unconstrained w[2]")
    assert draws.divergences == tuple(fit.divergences)

    def log_density(z):
        (tmp_path / "z.json").write_text(json.dumps({"params_r": z.tolist()}))
        cmdstanpy.write_stan_json(str(tmp_path / "data.json"), data)
        command = [model.exe_file, "log_prob", "unconstrained_params=z.json", "data", "file=data.json"]
        subprocess.run(
            [*command, "output", "file=lp.csv", "sig_figs=17"], cwd=tmp_path, check=True, capture_output=True
        )
        return float((tmp_path / "lp.csv").read_text().split()[-1].split(",")[0])

    assert_scores(draws, log_density, tolerance=1e-4)
    assert_passes(draws)
    live = se.from_cmdstanpy(plain, model, data)
    assert (live.names, live.divergences) == (draws.names, draws.divergences)
    torch.testing.assert_close((live.x, live.score), (draws.x, draws.score), atol=1e-3, rtol=1e-3)
    assert se.summary(live)["w[2]"].mean == pytest.approx(7 / 16, rel=0.002)
    with pytest.raises(ValueError, match="not this model's"):
        se.from_cmdstanpy(plain, model, data | {"y": 3 * Y})
    fits = {"NUTS": live}
    for method in "pathfinder", "laplace_sample", "variational":
        fits[method] = se.from_cmdstanpy(getattr(model, method)(data=data, seed=0), model, data)
        assert_scores(fits[method], log_density, tolerance=1e-4)
    assert se.compare(fits).ranking[0] == "NUTS"
    laplace = fits["laplace_sample"]
    shifts = (laplace.rows.mean(0) - live.rows.mean(0)) / live.rows.std(0)
    assert [each.shift for each in se.check(laplace).parameters] == pytest.approx(shifts.tolist(), abs=0.15)


def test_emcee():
    emcee, widths = library("emcee"), np.array([0.01, 30.0])

    def log_density(z):
        return -0.5 * np.square(z / widths).sum(-1)

    sampler = emcee.EnsembleSampler(16, 2, log_density, vectorize=True)
    sampler.random_state = np.random.RandomState(0).get_state()
    sampler.run_mcmc(1e-4 * torch.randn(16, 2).double().numpy(), 2000)
    draws = se.from_emcee(sampler, lambda x: -x / torch.from_numpy(widths) ** 2)
    assert torch.equal(draws.x[3], torch.from_numpy(sampler.get_chain()[1000:, 3]))
    assert_scores(draws, log_density)
    assert se.check(draws, alpha=0.002).passed
    assert se.from_emcee(sampler, torch.neg, discard=0, thin=10).x.shape == (16, 200, 2)
    with pytest.raises(TypeError, match="stores no gradients"):
        se.from_emcee(sampler, draws.score)
    named = emcee.EnsembleSampler(
        8, 3, lambda p: -(p["a"] ** 2) - p["b"] @ p["b"], parameter_names={"b": [0, 2], "a": 1}
    )
    named.run_mcmc(torch.randn(8, 3).numpy(), 4)
    assert se.from_emcee(named, torch.neg).names == ("b[0]", "a", "b[1]")


def tree(x, with_gradients=True):
    """Laid out as nutpie's."""
    dimensions, coordinates = (
        ("chain", "draw", "unconstrained_parameter"),
        {"unconstrained_parameter": ["a", "tau_log__"]},
    )
    stats = {"diverging": (dimensions[:2], x[..., 0] > 3)}
    stats |= {"unconstrained_draw": (dimensions, x), "gradient": (dimensions, -x)} if with_gradients else {}
    posterior = xarray.Dataset({"a": (("draw", "chain", "side"), x.swapaxes(0, 1))}, {"side": ["l", "r"]})
    return xarray.DataTree.from_dict({"posterior": posterior, "sample_stats": xarray.Dataset(stats, coordinates)})


def test_a_data_tree_and_its_file(tmp_path):
    x = torch.randn(3, 400, 2).double().numpy()
    tree(x).to_netcdf(tmp_path / "run.nc")
    for draws in se.from_arviz(tree(x)), se.read_draws(tmp_path / "run.nc"):
        points, score, names, _ = pickle.loads(pickle.dumps(draws))
        assert (points.tolist(), score.tolist(), names) == (x.tolist(), (-x).tolist(), ("a", "log tau"))
        assert pickle.loads(pickle.dumps(draws)).divergences == tuple((x[..., 0] > 3).sum(1))
    plain = se.from_arviz(tree(x, False), torch.neg)
    assert (plain.score.tolist(), plain.names) == ((-x).tolist(), ("a[l]", "a[r]"))


def test_data_that_cannot_serve(tmp_path):
    x = torch.randn(2, 9, 2).numpy()
    tree(x, False).to_netcdf(tmp_path / "run.nc")
    with pytest.raises(ValueError, match=r"run\.nc: the data hold no gradients.*store_gradient"):
        se.read_draws(tmp_path / "run.nc")
    (tmp_path / "cut.nc").write_bytes((tmp_path / "run.nc").read_bytes()[:3000])
    with pytest.raises(ValueError, match="cannot be read as NetCDF"):
        se.read_draws(tmp_path / "cut.nc")
    with pytest.raises(FileNotFoundError):
        se.read_draws(tmp_path / "missing.nc")
    with pytest.raises(ValueError, match="'a' is discrete"):
        se.from_arviz(tree(x.astype(int), False), torch.neg)
    for adapter in se.from_arviz, se.from_cmdstanpy, lambda x: se.from_emcee(x, torch.neg):
        with pytest.raises(TypeError, match="ndarray"):
            adapter(x)


@pytest.mark.exhaustive
def test_no_sampler_is_imported_unasked():
    program = (
        "import sys, stein_ext; print({'pymc', 'jax', 'pyro', 'emcee', 'xarray', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
