"""`ksd_test(..., fitted=True)`."""

import oracle
import pytest
import torch
from torch import distributions, nn

import stein_ext as se
from stein_ext._pairs import Pairs
from stein_ext._util.run import Run
from stein_ext._util.windows import TRIANGLE, Window
from stein_ext.gof._fitted import Remainder


class Normal(nn.Module):
    """By likelihood. Its precision has more entries than it needs."""

    def __init__(self, x):
        super().__init__()
        self.mean = nn.Parameter(x.mean(0))
        self.precision = nn.Parameter(x.T.cov(correction=0).view(x.shape[1], -1).inverse())

    def log_prob(self, x):
        return -((x - self.mean) @ self.precision * (x - self.mean)).sum(1) / 2


def corrected(kernel, x, model):
    """The dense u - gᵀH⁺g, with g from the derivatives of the oracle's u."""
    scores, symmetric = (
        se.score_from_log_prob(model.log_prob)(x).detach(),
        (model.precision + model.precision.T).detach() / 2,
    )
    identity, centred = torch.eye(x.shape[1], dtype=x.dtype), x - model.mean.detach()
    directions = [(each @ symmetric).expand_as(x) for each in identity]
    directions += [centred @ (a.outer(b) + b.outer(a)) for a in identity for b in identity]
    u, k = oracle.gram(kernel, x, scores), oracle.terms(kernel, x, scores)[0].detach()
    g = torch.stack([(oracle.gram(kernel, x, scores, x, scores + v) - u).mean(1) for v in directions], 1)
    H = torch.einsum("pid,ij,qjd->pq", torch.stack(directions), k, torch.stack(directions)) / len(x) ** 2
    return u - g @ torch.linalg.pinv(H, rtol=1e-10) @ g.T


@pytest.mark.large
@pytest.mark.parametrize("bootstrap", ["auto", "rademacher", "multinomial"])
def test_the_statistic_is_that_of_the_dense_formula(target, dtype, bootstrap):
    x, kernel = torch.randn(90, 2, dtype=torch.float64).sinh(), se.IMQ(1.5)
    u = corrected(kernel, x, model := Normal(x))
    got = target(se.ksd_test, x.to(dtype), model.to(dtype), kernel, fitted=True, bootstrap=bootstrap, n_resamples=99)
    assert "fitted" in got.method
    assert abs(got.statistic - (u.sum() - u.trace()) / (90 * 89)) < 10 * oracle.TOLERANCE[dtype] * u.abs().mean()


@pytest.mark.parametrize("window", [TRIANGLE, Window(least_lag=4), Window(most_lag=3)])
def test_the_sums_of_the_remainder(window):
    (x, s), features, weights = oracle.sample(70, 2), torch.randn(70, 3).double(), torch.rand(70).double()
    remainder, lags = Remainder(Pairs(x, s, se.IMQ(1.0), Run()), features), torch.arange(70)[:, None] - torch.arange(70)
    u = oracle.gram(se.IMQ(1.0), x, s) - features @ features.T
    inside, bits = u * (lags >= window.least_lag) * (lags <= window.most_lag), torch.randint(2**31, (3, 5)).int()
    signs, members = oracle.unpack(bits, 70), torch.eye(3)[torch.arange(70) // 30] * weights[:, None]
    torch.testing.assert_close(remainder.forms(bits, window), 2 * (inside @ signs * signs).sum(0))
    torch.testing.assert_close(remainder.total(window), 2 * inside.sum())
    torch.testing.assert_close(remainder.diagonal(), u.diagonal())
    torch.testing.assert_close(remainder.block_sums([30, 60, 70], weights), members.T @ u.tril(-1) @ members)


def test_it_mends_the_level_and_the_power():
    plain = fitted = caught = 0
    for _ in range(15):
        x, others = torch.randn(2, 200, 3)
        plain += se.ksd_test(x, Normal(others[:60])).reject
        fitted += se.ksd_test(x, Normal(others[:60]), fitted=True).reject
        heavy = x / torch.randn(200, 4).square().mean(1, keepdim=True).sqrt()
        caught += se.ksd_test(heavy, Normal(heavy), fitted=True).reject
    assert plain >= 8
    assert fitted <= 4
    assert caught >= 11


def test_every_way_to_name_the_parameters():
    x, mean = torch.randn(100, 2).double(), torch.zeros(2, dtype=torch.float64, requires_grad=True)
    scale, model = torch.ones((), requires_grad=True), Normal(x)
    model.precision.requires_grad_(False).copy_(torch.eye(2))
    with torch.no_grad():
        model.mean.zero_()
        expected = se.ksd_test(x, model, fitted=True).statistic
    ways = [
        (distributions.Normal(mean, 1.0), True),
        (distributions.Normal(mean, scale), [mean]),
        (lambda x: mean - x, mean),
        (mean - x, True),
        (model, iter([model.mean])),
    ]
    for score, fitted in ways:
        assert se.ksd_test(x, score, fitted=fitted).statistic == pytest.approx(expected, rel=1e-6)


def test_copies_weights_and_bounds():
    x, rate = torch.empty(300, 1).exponential_(2.0), torch.tensor(2.6, requires_grad=True)
    model = distributions.Exponential(rate)
    assert se.ksd_test(x, model).reject
    for rows, weights in (x, None), (x[torch.randint(300, (600,))], None), (x, torch.rand(300)):
        assert se.ksd_test(rows, model, weights=weights, fitted=True).pvalue > 0.005
    assert se.ksd_test(x.sqrt(), model, fitted=True).reject


def test_a_rejection_stands_on_a_sample_with_edges():
    x = torch.rand(2000, 1) ** 3
    assert se.ksd_test(x, Normal(x), fitted=True).reject


def test_bad_input():
    x = torch.randn(30, 2)
    mistakes = {
        "require a gradient": [
            (-x, True),
            (Normal(x).requires_grad_(False), True),
            (Normal(x), [torch.ones(1, requires_grad=True)]),
        ],
        "at most 1,000 parameters, but the model has 3,002": [
            (se.GaussBernRBM(torch.ones(2, 1000), x[0], torch.ones(1000)), True)
        ],
        "but number 0 does not": [(Normal(x), [torch.ones(1)])],
        "fitted must be True, False, or": [(Normal(x), "yes"), (Normal(x), 3)],
        "leave too little of 30 rows": [(nn.Sequential(nn.Linear(2, 60), nn.ReLU(), nn.Linear(60, 2)), True)],
    }
    for cause, cases in mistakes.items():
        for model, fitted in cases:
            with pytest.raises((ValueError, TypeError), match=cause):
                se.ksd_test(x, model, fitted=fitted)
