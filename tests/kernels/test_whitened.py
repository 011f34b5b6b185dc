"""Whitening, and the estimate of the covariance."""

import matrix_oracle
import oracle
import pytest
import torch
from cases import CHAINS, COVARIANCE, in_units, read

import stein_ext as se
from stein_ext import _ops


def estimate(x, covariance="sample"):
    return se.Whitened(se.IMQ(1.0), covariance=covariance).resolved(x).covariance


def assert_near(got, expected, factor):
    """In every direction."""
    inverse = torch.linalg.cholesky(expected).inverse()
    values = torch.linalg.eigvalsh(inverse @ got @ inverse.T)
    assert 1 / factor < values.min() <= values.max() < factor


def correlated(n, d, correlation=0.999):
    z = torch.randn(n, d, dtype=torch.float64)
    return in_units(z, -z, correlation)[0]


@pytest.mark.parametrize(("n", "d", "factor"), [(2000, 2, 1.001), (2000, 6, 1.01), (20_000, 40, 1.1)])
def test_a_clean_sample_gives_its_covariance(n, d, factor):
    x = correlated(n, d)
    assert_near(estimate(x), x.T.cov(), factor)
    torch.testing.assert_close(estimate(x, "diagonal"), x.var(0), rtol=factor - 1, atol=0)


def test_a_second_mode_is_not_taken_for_a_burn_in():
    x = torch.randn(3000, 2, dtype=torch.float64) + 20 * (torch.rand(3000, 1) < 0.25)
    assert_near(estimate(x), x.T.cov(), 1.01)


@pytest.mark.parametrize("where", ["far", "across the ridge", "in each chain", "scattered"])
def test_wild_rows_do_not_spoil_it(where):
    clean = correlated(4000, 3)
    x, spread = clean.clone(), clean.std(0)
    if where == "far":
        x[:1200] += 1e4 * spread * torch.linspace(1, 0, 1200)[:, None]
    elif where == "across the ridge":
        x[:400] += spread * torch.tensor([1.0, -1.0, 1.0]) * torch.linspace(2, 0.5, 400)[:, None]
    elif where == "in each chain":
        x.view(16, 250, 3)[:, :30] += 300 * spread
    else:
        x[torch.rand(4000) < 0.03] *= 1e5
    assert_near(estimate(x), clean.T.cov(), 1.3)


def test_the_goodwin_chains_burn_in():
    x = read(CHAINS / "goodwin" / "theta.csv")
    for n in 2000, 20_000:
        assert_near(estimate(x[:n]), x[500:].T.cov(), 1.2)


def test_heavy_tails_give_the_scale_of_the_bulk():
    x = torch.distributions.Cauchy(0.0, 1.0).sample((5000, 3))
    assert_near(estimate(x), 8 * torch.eye(3).double(), 4)


def test_correlations_are_shrunk_as_far_as_the_rows_require():
    assert estimate(torch.randn(30, 100)).shape == (100,)
    assert estimate(torch.randn(500, 100)).count_nonzero() == 100
    assert estimate(correlated(500, 100)).count_nonzero() == 100**2
    few = torch.randn(5, 12).repeat_interleave(200, 0)
    spread = estimate(few).diagonal().sqrt()
    assert torch.linalg.eigvalsh(estimate(few) / spread / spread[:, None])[0] > 0.5
    twice = torch.randn(500, 1).repeat(1, 2)
    assert se.ksd(twice, -twice, se.Whitened()).isfinite()


@pytest.mark.parametrize("covariance", ["sample", "diagonal"])
def test_a_constant_column_is_left_out(covariance):
    (x, s), kernel = oracle.sample(300, 3), se.Whitened(covariance=covariance)
    wider, scores = (torch.cat([values[:, :1], torch.full((300, 1), 0.1), values[:, 1:]], 1) for values in (x, s))
    assert kernel.resolved(wider).constant_columns == (1,)
    torch.testing.assert_close(se.ksd(wider, scores, kernel), se.ksd(x, s, kernel))
    field = se.witness(wider, scores, kernel)
    torch.testing.assert_close(field[:, [0, 2, 3]], se.witness(x, s, kernel))
    assert not field[:, 1].any()
    with pytest.raises(ValueError, match="column 1 of x is constant"):
        se.ksd(torch.stack([wider, torch.randn_like(wider)]), torch.neg, kernel)


def test_units_do_not_matter(target, dtype):
    (x, s), units = oracle.sample(200, 3), torch.tensor([2.0**-40, 1.0, 2.0**30])
    x, s, units = x.to(dtype), s.to(dtype), units.to(dtype)
    torch.testing.assert_close(target(se.ksd, x * units, s / units, se.Whitened()), se.ksd(x, s, se.Whitened()))
    field = target(se.witness, x * units, s / units, se.Whitened())
    torch.testing.assert_close(field / units, se.witness(x, s, se.Whitened()))


def test_nor_does_a_rotation():
    (x, s), matrix = oracle.sample(2000, 3), torch.linalg.cholesky(COVARIANCE)
    got = se.ksd(x @ matrix.T, s @ matrix.inverse(), se.Whitened())
    torch.testing.assert_close(got, se.ksd(x, s, se.Whitened()), rtol=1e-5, atol=0)


@pytest.mark.parametrize("case", ["shifted", "far modes", "burn-in", "repeats"])
def test_the_accuracy_promise_on_hard_data(target, dtype, case):
    x, s = oracle.sample(80, 3)
    x = {
        "shifted": x + 1e4,
        "far modes": x + 1e4 * torch.randn(80, 1).sign(),
        "burn-in": torch.cat([x[:10] + 3000, x[10:]]),
        "repeats": x[:8].repeat(10, 1),
    }[case]
    x, s, kernel = x.to(dtype), s.to(dtype), se.Whitened(se.RBF(1.0), covariance=COVARIANCE)
    oracle.assert_statistics(target, kernel, x, s, matrix_oracle.gram(kernel, x, s).detach())


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 130, 9), (140, 300, 31), (9, 5, 50)], ids=str)
def test_the_product_and_its_equal_rows(target, shape):
    a, b = torch.randn(2, *shape[:2]).double(), torch.randn(2, *shape[1:]).double()
    a[:, -1] = a[:, 0]
    for first, second in (a, b), (a.mT.contiguous().mT, b.mT.contiguous().mT), (a, b[:1].expand_as(b)):
        got = target(_ops.product, first, second)
        torch.testing.assert_close(got, (first[..., None] * second[:, None]).sum(2))
        assert target.name not in ("portable", "avx2", "avx512") or torch.equal(got[:, -1], got[:, 0])


def test_the_factors_of_a_large_covariance(target):
    covariance = correlated(500, 75, 0.9).T.cov()
    root, inverse = target(_ops.cholesky, covariance[None])[0]
    torch.testing.assert_close(root, torch.linalg.cholesky(covariance), rtol=1e-8, atol=0)
    torch.testing.assert_close(inverse @ root, torch.eye(75).double())


X = torch.randn(12, 2, generator=torch.Generator().manual_seed(0))
ERRORS = {
    "'sample' or 'diagonal', not 'full'": lambda: se.Whitened(covariance="full"),
    r"shape \(d, d\) or \(d,\)": lambda: se.Whitened(covariance=torch.ones(2, 3)),
    "covariance must be finite": lambda: se.Whitened(covariance=[1, torch.nan]),
    "has 0.0 on its diagonal": lambda: se.Whitened(covariance=[1, 0]),
    "not symmetric": lambda: se.Whitened(covariance=[[2, 1], [0, 2]]),
    "is singular": lambda: se.Whitened(covariance=[[1, 1], [1, 1]]),
    r"covariance has shape \(3,\), but x": lambda: se.ksd(X, -X, se.Whitened(covariance=[1, 1, 1])),
    "all the rows of x are equal": lambda: se.ksd(X[:1].repeat(9, 1), torch.neg, se.Whitened()),
    "variances overflow": lambda: se.ksd(X.double() * 1e200, -X, se.Whitened()),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()
