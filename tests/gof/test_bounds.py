"""Bounded models, sharp edges and rounded draws."""

import math
from functools import partial

import oracle
import pytest
import torch
from scipy.stats import binom
from torch import distributions as D

import stein_ext as se
from stein_ext.gof import SCORE_TESTS

ONES = torch.ones(2)
MODELS = {
    "Exponential": (D.Exponential(torch.tensor([1e-3, 1e3])), D.Exponential(torch.tensor([2e-3, 1e3]))),
    "HalfNormal": (D.HalfNormal(ONES), D.HalfNormal(1.5 * ONES)),
    "Uniform": (D.Uniform(-ONES, 3), D.Uniform(-ONES, 4)),
    "Beta": (D.Beta(0.5 * ONES, 2.0), D.Beta(ONES, 2.0)),
    "Dirichlet": (D.Dirichlet(torch.tensor([0.5, 1, 3])), D.Dirichlet(torch.tensor([1.0, 1, 3]))),
    "VonMises": (D.VonMises(3 * ONES, 1.0), D.VonMises(2 * ONES, 1.0)),
    "LKJCholesky": (D.LKJCholesky(2, 2.0), D.LKJCholesky(2, 6.0)),  # torch's sampler is biased from 3 up
}
every_model = pytest.mark.parametrize("name", MODELS)


@every_model
def test_a_bounded_model_is_unconstrained_unasked(name):
    model, wrong = MODELS[name]
    x = model.sample((500,))
    result, report = se.ksd_test(x, model, alpha=0.001), se.check(x, model, alpha=0.001)
    assert (result.reject, result.inconclusive, result.warnings, report.verdict) == (False, False, (), "pass")
    assert all("unconstrained" in str(each) for each in (result, report))
    assert result.statistic == pytest.approx(se.ksd_squared(*se.unconstrain(x, model), result.kernel).item(), abs=1e-5)
    assert se.ksd_test(x, wrong).reject
    assert se.check(x, wrong).verdict == "fail"


@every_model
@pytest.mark.exhaustive
def test_the_level(name):
    model = MODELS[name][0]
    results = [se.ksd_test(model.sample((200,)), model, alpha=0.1) for _ in range(150)]
    assert sum(each.reject or each.inconclusive for each in results) <= binom.ppf(0.9995, 150, 0.1)


@pytest.mark.parametrize("name", SCORE_TESTS)
def test_every_test_unconstrains(name):
    entry, model = SCORE_TESTS[name], D.Exponential(ONES)
    result = entry.run(model.sample((300,)), model, alpha=0.002, **entry.options(critic="affine"))
    assert (result.reject, result.inconclusive) == (False, False)
    assert "unconstrained" in result.notes[0]


def test_places_and_names_are_in_the_users_terms():
    model = D.Exponential(ONES)
    x, at = model.sample((600,)), torch.tensor([[0.5, 2.0]])
    torch.testing.assert_close(se.fssd_test(x, model, locations=at).locations, at)
    assert se.check(x * torch.tensor([1, 2]), model, names=["a", "b"]).findings[0].name == "log b"
    assert se.relative_ksd_test(x, D.Normal(1.0, 1.0), model).reject


def test_the_ksd_itself_with_its_gradient_and_in_a_batch():
    rate = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    x, kernel = D.Exponential(1.0).sample((3, 100, 2)).double(), se.IMQ(1.0)
    with pytest.warns(UserWarning, match="unconstrained scale"):
        batch, one, prefixes = (
            f(each, D.Exponential(rate), kernel) for f, each in ((se.ksd, x), (se.ksd, x[0]), (se.cumulative_ksd, x[0]))
        )
    expected = se.ksd(x.log(), 1 - rate * x, kernel)
    torch.testing.assert_close([batch, one, prefixes[-1]], [expected, expected[0], expected[0]])
    torch.testing.assert_close(*(torch.autograd.grad(each, rate) for each in (one, expected[0])))


def test_points_on_the_boundary_and_beyond_it():
    model = D.Beta(2.0, 0.2)
    x = model.sample((400,)).index_fill_(0, torch.tensor(3), 1.0)
    assert math.isfinite(se.ksd_test(x, model).statistic)
    with pytest.raises(ValueError, match="row 3 of x lies outside the support"):
        se.ksd_test(x.index_fill(0, torch.tensor(3), 1.01), model)
    angles = D.VonMises(3.0, 2.0)
    assert not se.ksd_test(angles.sample((400,)) % (2 * math.pi), angles, alpha=0.001).reject


def cut_off(n=500):
    x = torch.randn(n, 2)
    x[:, 1] = torch.special.ndtri(torch.empty(n).uniform_(0.1587, 1))
    return x, -x


def angles():
    return (x := D.VonMises(3.0, 2.0).sample((600, 2))), -2 * (x - 3).sin()


def on_a_simplex():
    return (x := D.Dirichlet(3 * torch.ones(3)).sample((500,))), 2 / x


def rounded():
    z = oracle.ar1(500, 2, 0.3, (4,))
    return (se.Draws((3138.7 + 0.01 * z).round(decimals=2), -100 * z, from_stan=True),)


DOUBTFUL = {
    "x[1] stops at a sharp edge, at -0.99": cut_off,
    "at -3.1": angles,
    "adds up to 1": on_a_simplex,
    "x[1] - x[0] stops": lambda: (x := torch.randn(500, 2).sort().values, -x),
    "sig_figs": rounded,
}


@pytest.mark.parametrize("words", DOUBTFUL)
@pytest.mark.parametrize("test", [se.ksd_test, partial(se.nystrom_ksd_test, bootstrap="markov"), se.check])
def test_a_right_sample_that_would_be_rejected_is_inconclusive(words, test):
    result = test(*DOUBTFUL[words]())
    assert result.verdict == "inconclusive" if test is se.check else (result.inconclusive and not result.reject)
    assert words in result.warnings[0]
    assert "wrong sign" not in str(result)


@pytest.mark.filterwarnings("ignore:Wishart has bounded", "ignore:Singular sample")
def test_a_support_without_a_map_is_inconclusive():
    model = D.Wishart(torch.tensor(4.0), torch.eye(2), validate_args=False)
    result = se.ksd_test(model.sample((500,)), model)
    assert result.inconclusive
    assert "Wishart has no map" in result.warnings[0]


def test_an_edge_is_no_excuse_for_another_fault_nor_under_a_model_without_bounds():
    x, scores = cut_off(1000)
    for arguments in (
        (x, scores + torch.tensor([0.4, 0])),
        (x, D.Normal(0.0, 1.0)),
        (torch.rand(1000) * 4 - 2, torch.neg),
    ):
        assert se.ksd_test(*arguments).reject
        assert se.check(*arguments).verdict == "fail"


def test_rounding_that_is_too_fine_to_matter_is_left_alone():
    x = torch.randn(2000, 2).round(decimals=1)
    assert not se.ksd_test(x, -x).inconclusive
    x = (2 * torch.randn(2000, 2)).round() / 2
    assert se.ksd_test(x, 1 - x).reject
