"""Control variates, against ZVCV and against the truth."""

import numpy as np
import oracle
import pytest
import torch
from cases import DATA, recorded

import stein_ext as se
from stein_ext.estimation import _regression, control_variates
from stein_ext.estimation._fits import Rows


def assert_near(got, expected):
    torch.testing.assert_close(got.cpu(), torch.tensor(expected, dtype=torch.float64), rtol=1e-8, atol=0)


@recorded("zvcv_polynomial_*")
def test_polynomials_agree_with_zvcv(device, case):
    given, rows = [each.to(device) for each in (case.F, case.X, case.S)], case.rows.long()
    for order in 1, 2, 3:
        assert_near(se.expectation(*given, method="polynomial", order=order).mean, case.expected[f"order{order}"])
    assert_near(
        se.expectation(*(each[rows] for each in given), method="polynomial").mean, case.expected["order2_repeated"]
    )


@recorded("zvcv_[gmr]*")
def test_kernels_agree_with_zvcv(target, case):
    sigma, given = case.sigma, (case.F, case.X, case.S)
    kernel = {"g": se.RBF(sigma / 2**0.5), "m": se.Matern52(sigma), "r": se.IMQ(sigma, beta=-1)}[case.name[5]]

    def mean(*given, **options):
        return target(se.expectation, *given, method="kernel", kernel=kernel, **options).mean

    assert_near(mean(*given, order=0), case.expected["cf"])
    assert_near(mean(*(each[case.rows.long()] for each in given), order=0), case.expected["cf_repeated"])
    for order in 1, 2:
        assert_near(mean(*given, order=order), case.expected[f"secf{order}"])
        assert_near(mean(*given, order=order, landmarks=case.landmarks.long()), case.expected[f"asecf{order}"])


@pytest.mark.parametrize("method", ["polynomial", "kernel"])
def test_held_out_values_are_those_of_fits_without_the_fold(method):
    x, s = oracle.sample(50, 2)
    f, kernel = x.sin(), se.IMQ(2.0)
    sample = control_variates._Sample(
        draws := se.Draws(x, s), Rows.of(draws, None), None, f, "auto", se._util.progress.Progress("", False)
    )
    held_out = sample.named(method, 1, None if method == "polynomial" else kernel, None).held_out
    design, u = torch.cat([torch.ones(50, 1), s], 1), oracle.gram(kernel, x, s)
    metric = u[10:, 10:].inverse() if method == "kernel" else torch.eye(40).double()
    b = torch.linalg.solve(design[10:].T @ metric @ design[10:], design[10:].T @ metric @ f[10:])
    rest = u[:10, 10:] @ metric @ (f[10:] - design[10:] @ b) if method == "kernel" else 0
    torch.testing.assert_close(held_out[:10], f[:10] - s[:10] @ b[1:] - rest)


def south(x):
    return 1 + x[..., 1] + 0.1 * x[..., :3].prod(-1) + x[..., 0].sin() * (-x[..., 1:3].prod(-1).square()).exp()


@pytest.mark.exhaustive
def test_the_gain_and_the_coverage_on_badly_scaled_chains():
    z, units = oracle.ar1(100, 3, 0.7, (60, 2)), torch.tensor([1e-3, 1, 1e3]).double()
    results = [se.expectation(south(each), 50 + each * units, -each / units) for each in z]
    errors, sizes = (torch.stack([getattr(r, name) for r in results]) for name in ("mean", "standard_error"))
    assert ((errors - 1).abs() <= 1.96 * sizes).sum() >= 54
    assert 50 * (errors - 1).square().mean() < (south(z).mean((1, 2)) - 1).square().mean()
    assert sizes.median() < 0.3 * torch.stack([r.plain_standard_error for r in results]).median()


@pytest.mark.parametrize("d", [45, 60])
def test_no_worse_than_the_plain_mean_with_d_near_n(d):
    samples = torch.randn(30, 50, d)
    means = torch.stack([se.expectation(x[:, :8].cos() + x[:, :8], x, -x).mean for x in samples])
    plain = (samples[..., :8].cos() + samples[..., :8]).mean(1)
    assert (means - np.exp(-0.5)).square().mean() < 1.1 * (plain - np.exp(-0.5)).square().mean()


def assert_near_the_truth(result, truth, most_error):
    assert abs(result.mean - truth) < 3 * result.standard_error < 3 * most_error


def test_bounds_that_are_stated_or_only_seen():
    x = torch.empty(500).exponential_()
    assert_near_the_truth(se.expectation(lambda x: x, x, torch.distributions.Exponential(1.0)), 1, 1e-3)
    assert_near_the_truth(se.expectation(x, x, -torch.ones(500)), 1, 0.02)
    assert_near_the_truth(se.expectation(x := torch.randn(100).abs(), x, -x), (2 / np.pi) ** 0.5, 0.04)


def test_weights_and_a_biased_sampler():
    x = 0.5 + 1.4 * (z := torch.randn(600, 2).double())
    weighted = se.expectation(x[:, 0].cos(), x, -x, weights=(w := ((z * z - x * x).sum(1) / 2).exp()))
    assert weighted.plain_mean.item() == pytest.approx((w @ x[:, 0].cos() / w.sum()).item())
    for result in weighted, se.expectation(x[:, 0].cos(), x, -x):
        assert_near_the_truth(result, np.exp(-0.5), 0.005)


@pytest.mark.parametrize("n", [150, pytest.param(2500, marks=pytest.mark.exhaustive)])
def test_separate_modes_keep_their_shares_and_those_their_noise(n):
    for _ in range(20 if n < 1000 else 2):
        z, is_light = torch.randn(n).double(), torch.rand(n) < 0.2
        result = se.expectation(x := z + 12 * is_light, x, -z)
        expected = x.mean() if result.methods == ("the plain mean",) else 12 * is_light.double().mean()
        assert result.mean.item() == pytest.approx(expected.item(), abs=0.02)
        assert result.standard_error > 0.8 * result.plain_standard_error


@pytest.mark.exhaustive
def test_the_intervals_allow_for_the_tails_beyond_the_sample():
    truth, covered = torch.tensor([np.exp(-0.5), np.exp(0.5), 3]), 0
    for x in torch.randn(80, 200).double():
        result = se.expectation(torch.stack([x.cos(), x.exp(), x**4], 1), x, -x)
        covered += (result.mean - truth).abs() <= 1.96 * result.standard_error
    assert covered.min() >= 68  # a coverage of 95% falls below this once in 6,000 runs


def test_many_columns_get_their_squares_alone():
    x = torch.randn(1000, 40).double()
    result = se.expectation(x[:, :3].square(), x, -x)
    assert (result.standard_error < result.plain_standard_error / 10).all()


def test_a_real_posterior():
    run = np.load(DATA / "posteriors" / "earnings_nuts.npz")
    whole, part = (se.expectation(lambda x: x, run["x"][:, :n], run["score"][:, :n]) for n in (1000, 50))
    assert "landmarks" in str(whole)
    assert ((part.mean - whole.mean).abs() < 3 * part.standard_error.hypot(whole.standard_error)).all()
    assert (part.standard_error < part.plain_standard_error / 5).all()


def test_the_normal_equations_agree_with_qr(monkeypatch):
    x = torch.randn(3000, 3).double()
    expected = se.expectation(south, x, -x)
    monkeypatch.setattr(_regression, "_MOST_QR_WORK", 0)
    monkeypatch.setattr(_regression, "_BLOCK_VALUES", 1)
    assert se.expectation(south, x, -x).mean.item() == pytest.approx(expected.mean.item(), abs=1e-5)
    assert abs(expected.mean - 1) < 3 * expected.standard_error < 0.02


def test_forms_of_the_values_and_the_chains():
    x = np.random.default_rng(0).normal(size=(2, 60, 2))
    expected = se.expectation(np.sin(x), x, -x)
    for given in (np.sin, x, np.negative), (list(np.sin(x)), list(x), list(-x)), (np.sin(x).reshape(120, 2), x, -x):
        torch.testing.assert_close(se.expectation(*given).mean, expected.mean)
    assert se.expectation(x[..., 0] > 0, x, -x).mean.shape == ()
    assert se.expectation(x[..., None] * x[..., None, :], x, -x).mean.round().tolist() == [[1, 0], [0, 1]]
    assert se.expectation(np.ones(120), x, -x).mean == 1


def test_copies_do_not_shrink_the_error():
    x = torch.randn(100, 2).double()
    once, copied = (se.expectation(each[:, 0] > 1, each, -each).standard_error for each in (x, x.repeat(4, 1)))
    assert copied > 0.7 * once


X = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
ERRORS = {
    "10 features in 3 dimensions, but x has only 6 distinct": lambda: se.expectation(
        X, X[:6].repeat(2, 1), torch.neg, method="kernel"
    ),
    "at least 5 distinct rows": lambda: se.expectation(X[:3], X[:3], torch.neg),
    "a row for each of the 12 points": lambda: se.expectation(X[:5], X, -X),
    "values must be finite": lambda: se.expectation(X.log(), X, -X),
    "neither a kernel": lambda: se.expectation(X, X, -X, method="polynomial", kernel=se.IMQ()),
    "rows from 0 to 11": lambda: se.expectation(X, X, -X, landmarks=[12]),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()


def test_positive_columns_in_rising_units_are_not_taken_for_ordered():
    units = torch.tensor([1e-3, 1, 1e3]).double()
    z = torch.randn(400, 3).double().abs()
    z = z[(z * units).diff().gt(0).all(1)]
    assert_near_the_truth(se.expectation(z[:, 0], z * units, -z / units), (2 / np.pi) ** 0.5, 0.02)


def test_the_squares_of_many_correlated_columns_have_no_bias():
    root = torch.linalg.cholesky(0.9 ** (torch.arange(40.0)[:, None] - torch.arange(40.0)).abs().double())
    x = torch.randn(300, 40).double() @ root.T
    assert_near_the_truth(se.expectation(x[:, 0].square(), x, -x @ torch.cholesky_inverse(root)), 1.0, 0.01)
