"""What `Draws` knows, and what it gives back."""

import io
import pickle
import subprocess
import sys

import numpy as np
import oracle
import pandas as pd
import pytest
import torch

import stein_ext as se
from stein_ext.gof import SCORE_TESTS

X = torch.randn(3, 40, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
ROWS, WEIGHTS = X.flatten(0, 1), torch.arange(120, dtype=torch.float64) % 3


def negated(point):
    return {name: -value for name, value in point.items()}


def test_the_chosen_rows_keep_what_is_known_of_them():
    draws = se.Draws(X, -X, ["a", "b"], weights=WEIGHTS.view(3, 40), divergences=[0, 1, 2], constrain=torch.exp)
    for indices in [50, 3, -1], np.array([50, 3, 119], np.uint32), torch.tensor([50, 3, 119]):
        few = draws.take(indices)
        torch.testing.assert_close((few.x, few.score, few.weights), (ROWS[[50, 3, 119]], -few.x, WEIGHTS[[50, 3, 119]]))
        torch.testing.assert_close(few.to_dict(), {"a": few.x[:, 0].exp(), "b": few.x[:, 1].exp()})
    assert torch.equal(draws.take(WEIGHTS > 1).x, ROWS[2::3])
    for bad in [], [120], [0.5], WEIGHTS > 5:
        with pytest.raises(ValueError, match="indices"):
            draws.take(bad)


def test_variables_come_back_by_name():
    given = {"mu": X[..., 0], "w": torch.randn(3, 40, 2, 2).double()}
    draws = se.Draws(given, negated)
    assert draws.names == ("mu", "w[0, 0]", "w[0, 1]", "w[1, 0]", "w[1, 1]")
    torch.testing.assert_close(draws.to_dict(), given)
    posterior = se.Draws(draws, constrain=lambda z: {"sigma": z[:, 0].exp()}).to_arviz()["posterior"]
    assert posterior["sigma"].dims == ("chain", "draw")
    assert np.array_equal(posterior["sigma"], X[..., 0].exp())
    assert torch.equal(se.from_arviz(draws.to_arviz(), torch.neg).x, draws.x)
    with pytest.raises(ValueError, match="chains of one length"):
        se.Draws([X[0], X[1, :9]]).to_arviz()


def test_it_is_stored_whole_and_torch_need_allow_only_it():
    draws = se.Draws({"mu": X[..., 0]}, {"mu": X[..., 1]}, weights=WEIGHTS, divergences=[0, 1, 2])
    torch.save(draws, file := io.BytesIO())
    with torch.serialization.safe_globals([se.Draws]):
        loaded = torch.load(io.BytesIO(file.getvalue()))
    for each in loaded, pickle.loads(pickle.dumps(draws)):
        assert (repr(each), each.divergences, se.ksd(each)) == (repr(draws), (0, 1, 2), se.ksd(draws))
        torch.testing.assert_close(each.to_dict(), draws.to_dict())
    x, score, names, from_stan = loaded
    assert (x.shape, score.shape, names, from_stan) == ((3, 40, 1), (3, 40, 1), ("mu",), False)


def test_a_model_is_asked_afresh():
    mean = torch.zeros(2, requires_grad=True)
    draws = se.Draws(X, lambda x: mean - x)
    se.ksd(draws).backward()
    with torch.no_grad():
        mean += 3
    assert se.ksd(draws) == se.ksd(ROWS, 3 - ROWS)


def test_weights_count_as_copies_of_rows():
    draws, copies, kernel = se.Draws(X, -X, weights=WEIGHTS), ROWS.repeat_interleave(WEIGHTS.long(), 0), se.IMQ(1.0)
    for function in (
        lambda *given: se.ksd(*given, kernel=kernel),
        lambda *given: se.cumulative_ksd(*given, kernel=kernel)[-1],
        lambda *given: se.witness(*given, kernel=kernel, at=ROWS[:3]),
        lambda *given: se.lsd(*given, critic=torch.tanh, penalty=0.1),
    ):
        torch.testing.assert_close(function(draws), function(copies, -copies))
    ising, options = se.Ising(torch.zeros(2, 2), torch.ones(2)), {"statistic": "v"}
    weighted = se.discrete_ksd_squared(se.Draws(X > 0, weights=WEIGHTS), ising, **options)
    torch.testing.assert_close(weighted, se.discrete_ksd_squared(copies > 0, ising, **options))


def test_weights_are_never_ignored():
    with pytest.raises(ValueError, match="x has weights"):
        se.ksd_diagnostics(se.Draws(X, -X, weights=WEIGHTS))


def test_the_v_statistic_takes_the_signed_weights_of_compress():
    rows, weights = se.compress(X, -X, 60, se.RBF(2.0), weights="signed")
    assert weights.min() < 0
    expected = weights @ oracle.gram(se.IMQ(1.0), ROWS[rows], -ROWS[rows]) @ weights
    torch.testing.assert_close(se.ksd(se.Draws(X, -X).take(rows), kernel=se.IMQ(1.0), weights=weights) ** 2, expected)


def test_a_table_in_any_order_has_its_chains_and_results_in_its_own_order():
    table = pd.DataFrame(ROWS.numpy(), columns=["a", "b"])
    table = table.assign(**{".chain": np.repeat(list("pqr"), 40), ".iteration": np.arange(120) % 40, "lp__": 0.5})
    table = table.sample(frac=1, random_state=0)
    values = torch.tensor(table[["a", "b"]].values)
    draws = se.Draws(table, -values, weights=values[:, 0].abs())
    assert (draws.names, draws.dropped_columns) == (("a", "b"), (".chain", ".iteration", "lp__"))
    torch.testing.assert_close((draws.x, draws.score, draws.weights), (X, -X, ROWS[:, 0].abs()))
    assert torch.equal(se.thin(table, torch.neg, 5), se.thin(values, -values, 5))
    estimates = se.expectation(table["a"] ** 3, table, torch.neg), se.expectation(X[..., 0] ** 3, X, -X)
    assert estimates[0].standard_error == pytest.approx(estimates[1].standard_error)


def test_chains_in_different_modes_of_a_table_do_not_pass():
    modes = torch.tensor([-9.0, 9.0]).repeat(500)
    x = modes + torch.randn(1000)
    assert not se.check(pd.DataFrame({"chain": np.arange(1000) % 2, "mu": x}), modes - x).passed


def test_a_dict_that_may_be_read_in_two_ways():
    given = {"w": torch.randn(30, 40)}
    with pytest.raises(ValueError, match=r"30 chains of 40 draws, or 30 draws.*chains=True"):
        se.ksd(given, negated)
    assert se.Draws(given, chains=True).x.shape == (30, 40, 1)
    assert se.Draws(given, chains=False).x.shape == (30, 40)
    assert se.Draws({"w": list(torch.randn(30, 2))}).x.shape == (30, 2)


def test_what_svgd_returns_is_a_sample():
    particles = se.svgd({"a": torch.randn(40), "b": torch.randn(40, 2, 2)}, negated, steps=60)
    rows = torch.cat([particles["a"][:, None], particles["b"].flatten(1)], 1)
    assert se.ksd(particles, negated) == se.ksd(rows, -rows)
    swapped = dict(reversed(particles.items()))
    assert torch.equal(se.stein_gram(particles, negated, y=swapped), se.stein_gram(rows, -rows, y=rows, score_y=-rows))
    assert torch.equal(se.witness(particles, negated, at=swapped), se.witness(rows, -rows, at=rows.clone()))


@pytest.mark.parametrize("name", SCORE_TESTS)
def test_chains_of_one_parameter_are_not_taken_for_four_points(name):
    x = torch.randn(4, 500)
    with pytest.raises(ValueError, match=r"4 chains of one parameter|at least 10 points"):
        SCORE_TESTS[name].run(x, 1 - x)
    assert SCORE_TESTS[name].run(se.Draws(x, 1 - x, chains=True)).reject


@pytest.mark.parametrize("name", [*SCORE_TESTS, "named", "identity"])
@pytest.mark.parametrize("scale", [1.0, 100.0])
def test_a_fixed_column_is_left_out(name, scale):
    x = torch.randn(400, 2) * (scales := torch.tensor([1.0, scale]))
    fixed = torch.tensor(0.3).expand(400, 1).nextafter(torch.randn(400, 1))
    whole, scores = torch.cat([fixed, x], 1), torch.cat([0 * fixed, -x / scales**2], 1)

    def run(x, scores):
        torch.manual_seed(0)
        if name == "named":
            return se.ksd_test(x, scores, se.Whitened(se.RBF()) if scale > 1 else se.RBF(preconditioner=x[0] * 0 + 2))
        if name == "identity":
            return se.stein_identity_test(x, scores, torch.tanh)
        return SCORE_TESTS[name].run(x, scores, **{"lsd": {"steps": 5}, "fssd": {"locations": x[:3]}}.get(name, {}))

    with pytest.warns(se.ScalingWarning, match="constant in column 0, which is left out"):
        result = run(whole, scores)
    share = 2 / 3 if name == "fssd" else 1  # whose statistic is divided by d
    assert result.statistic == pytest.approx(share * run(x, scores[:, 1:]).statistic, rel=1e-3, abs=1e-6)
    assert "constant in column x[0]" in se.check(whole, scores).warnings[0]


@pytest.mark.exhaustive
def test_jax_trees_and_numpyros_distributions():
    program = """
import dataclasses, jax, jax.numpy as jnp, numpyro.distributions as dist, pytest, stein_ext as se, torch
x = torch.randn(50, 3)
expected = se.ksd(x, 1 - x)

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    a: jax.Array
    b: dict

state = State(jnp.asarray(x[:, 0]), {"w": jnp.asarray(x[:, 1:])})
log_prob = lambda p: -((p.a - 1) ** 2 + jnp.sum((p.b["w"] - 1) ** 2)) / 2
assert se.Draws(state).names == ("a", "b['w'][0]", "b['w'][1]")
assert se.ksd(state, jax.vmap(jax.grad(log_prob))) == expected
assert se.ksd(state, jax.tree.map(lambda leaf: 1 - leaf, state)) == expected
assert se.ksd(state, se.score_from_log_prob(jax.vmap(log_prob))) == expected
for points in x, x.numpy(), jnp.asarray(x):
    for model in dist.Normal(1.0), dist.MultivariateNormal(jnp.ones(3), jnp.eye(3)):
        torch.testing.assert_close(se.ksd(points, model), expected)
with pytest.raises(ValueError, match="vmap"):
    se.ksd(jnp.asarray(x), jax.grad(lambda p: -jnp.log1p(jnp.sum(p**2))))
with pytest.raises(ValueError, match="discrete"):
    se.ksd(x, dist.Poisson(1.0))
torch.testing.assert_close(*(se.unconstrain(x.exp(), each.Exponential(2.0)) for each in (dist, torch.distributions)))
"""
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program], check=True)
