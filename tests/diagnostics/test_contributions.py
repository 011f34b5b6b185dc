"""Each point's share of the statistic, and its standard error."""

import oracle
import pytest
import torch

import stein_ext as se


def test_contributions_and_the_jackknife(target, dtype):
    (x, s), kernel, n = oracle.sample(50, 2, dtype), se.IMQ(1.0), 50
    u, got = oracle.gram(kernel, x, s).fill_diagonal_(0), target(se.ksd_diagnostics, x, s, kernel)
    oracle.assert_dense(got.contributions, u.sum(1) / (n - 1), u.abs())
    oracle.assert_sum(got.statistic, u, 1 / (n * (n - 1)), dtype)
    left_out = (u.sum() - 2 * u.sum(1)) / ((n - 1) * (n - 2))
    expected = ((n - 1) * left_out.var(correction=0)).sqrt().item()
    assert got.standard_error.item() == pytest.approx(expected, rel=oracle.TOLERANCE[dtype])


def test_the_standard_error_is_the_statistics_spread():
    results = [se.ksd_diagnostics(x, 0.5 - x, se.IMQ(1.5))[:2] for x in torch.randn(300, 200, 2)]
    statistics, errors = torch.tensor(results).T
    assert errors.mean().item() == pytest.approx(statistics.std().item(), rel=0.15)
