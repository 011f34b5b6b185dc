"""Every op against the oracle, on ordinary data."""

import oracle
import pytest
import torch
from cases import assert_forms, every_kernel, every_layout, every_metric, make_kernel

import stein_ext as se
from stein_ext._backends import launcher


@every_kernel
@every_metric
def test_the_two_oracles_agree(name, metric):
    x, s = oracle.sample(20, 6)
    x[3] = x[2]
    kernel = make_kernel(name, metric, 6)
    expected = oracle.terms(kernel, x, s)[1:].sum(0)
    torch.testing.assert_close(oracle.radial_gram(kernel, x, s), expected, rtol=1e-11, atol=1e-13)


@every_kernel
@every_metric
def test_statistics_gram_and_terms(target, dtype, name, metric):
    (x, s), (y, t) = oracle.sample(67, 3, dtype), oracle.sample(41, 3, dtype)
    kernel = make_kernel(name, metric, 3)
    oracle.assert_statistics(target, kernel, x, s)
    expected = oracle.terms(kernel, x, s, y, t)
    oracle.assert_dense(target(se.stein_gram, x, s, kernel, y=y, score_y=t), expected[1:].sum(0))
    for got, term in zip(target(se.stein_terms, x, s, kernel, y=y, score_y=t), expected, strict=True):
        oracle.assert_dense(got, term)


# Around each kind of tensor-core step, and past what shared memory and L1 hold.
@pytest.mark.parametrize("d", [1, 5, 6, 10, 11, 16, 17, 27, 50, 97, 259])
@every_layout
def test_any_dimension(target, dtype, d, name, metric):
    x, s = oracle.sample(37, d, dtype)
    kernel = make_kernel(name, metric, d)
    oracle.assert_dense(target(se.stein_gram, x, s, kernel), oracle.gram(kernel, x, s))


@pytest.mark.parametrize("n", [2, 3, 31, 32, 33, 48, 95, 96, 97, 193, 257, 321])
@pytest.mark.parametrize("name", ["rbf", "imq"])
def test_ragged_sizes(target, dtype, n, name):
    oracle.assert_statistics(target, make_kernel(name, "plain", 2), *oracle.sample(n, 2, dtype))


@every_layout
def test_weights(target, dtype, name, metric):
    x, s = oracle.sample(101, 3, dtype)
    kernel, w = make_kernel(name, metric, 3), torch.rand(101, dtype=torch.float64).pow(4) * 1e30
    w[::7] = 0
    u, pairs = oracle.gram(kernel, x, s), torch.outer(w, w)
    oracle.assert_sum(target(se.ksd, x, s, kernel, weights=w).double() ** 2, u, pairs / pairs.sum(), dtype)
    pairs.fill_diagonal_(0)
    oracle.assert_sum(target(se.ksd_squared, x, s, kernel, weights=w), u, pairs / pairs.sum(), dtype)


def test_cumulative_ksd(target, dtype):
    x, s = oracle.sample(131, 3, dtype)
    u, counts = oracle.gram(se.IMQ(1.5), x, s), torch.arange(1, 132)
    error = (target(se.cumulative_ksd, x, s, se.IMQ(1.5)).double() * counts) ** 2 - u.cumsum(0).cumsum(1).diagonal()
    assert (error.abs() <= oracle.TOLERANCE[dtype] * u.abs().cumsum(0).cumsum(1).diagonal()).all()


@pytest.mark.parametrize("columns", [(), (1,), (11,)])
@every_layout
def test_matvec(target, dtype, columns, name, metric):
    (x, s), (y, t) = oracle.sample(53, 3, dtype), oracle.sample(139, 3, dtype)
    kernel, v = make_kernel(name, metric, 3), torch.randn(139, *columns, dtype=dtype)
    u = oracle.gram(kernel, x, s, y, t)
    got = target(se.stein_matvec, x, s, v, kernel, y=y, score_y=t)
    oracle.assert_dense(got, u @ v.double(), u.abs() @ v.double().abs())


@pytest.mark.parametrize("kind", ["signs", "counts"])
@every_layout
def test_quadratic_forms(target, dtype, kind, name, metric):
    assert_forms(target, kind, make_kernel(name, metric, 3), *oracle.sample(141, 3, dtype), draws=21)


@pytest.mark.large
@pytest.mark.parametrize("kind", ["signs", "counts"])
@pytest.mark.parametrize(("n", "draws"), [(2200, 40), (70, 4200)])
@pytest.mark.exhaustive
def test_long_quadratic_forms(target, kind, n, draws):
    assert_forms(target, kind, se.IMQ(1.0), *oracle.sample(n, 1, torch.float32), draws)


def test_a_batch_is_its_problems_one_by_one(target, dtype):
    x, s = (value.view(2, 3, 45, 3) for value in oracle.sample(270, 3, dtype))
    x = x * torch.rand(2, 3, 1, 1, dtype=dtype).add(0.5) + 100 * torch.randn(2, 3, 1, 3, dtype=dtype)
    w = torch.rand(2, 3, 45, dtype=torch.float64)
    got, bandwidths = target(se.ksd_squared, x, s, statistic="v", weights=w), target(se.median_bandwidth, x)
    assert got.shape == bandwidths.shape == (2, 3)
    assert torch.equal(got, target(se.ksd_squared, x, s, se.IMQ(bandwidths), statistic="v", weights=w))
    for i, j in torch.cartesian_prod(torch.arange(2), torch.arange(3)):
        u = oracle.gram(se.IMQ(float(torch.pdist(x[i, j].double()).quantile(0.5))), x[i, j], s[i, j])
        pairs = torch.outer(w[i, j], w[i, j])
        oracle.assert_sum(got[i, j], u, pairs / pairs.sum(), dtype)


@pytest.mark.native
def test_work_cut_into_many_launches(target, monkeypatch):
    monkeypatch.setattr(launcher, "_CPU_THREAD_WORK", 2e6)
    monkeypatch.setattr(launcher, "_GPU_WORK", 2e7)
    monkeypatch.setattr(launcher, "_MOST_COLUMNS", 2)
    x, s = oracle.sample(830, 2, torch.float32)
    kernel, v = se.RBF(1.5), torch.randn(150, 3)
    u = oracle.gram(kernel, x, s)
    oracle.assert_statistics(target, kernel, x, s, u)
    assert_forms(target, "signs", kernel, x, s, 3)
    assert_forms(target, "counts", kernel, x[:200], s[:200], 3)
    narrow = {"y": x[:150], "score_y": s[:150]}
    got = target(se.stein_matvec, x, s, v, kernel, **narrow)
    oracle.assert_dense(got, u[:, :150] @ v.double(), u[:, :150].abs() @ v.double().abs())
    oracle.assert_dense(target(se.stein_gram, x[:150], s[:150], kernel, y=x, score_y=s), u[:150])
    oracle.assert_dense(sum(target(se.stein_terms, x[:70], s[:70], kernel, y=x, score_y=s)[1:]), u[:70])
    batch = target(se.ksd_squared, x.view(10, 83, 2), s.view(10, 83, 2), kernel, statistic="v")
    for i, value in enumerate(batch):
        oracle.assert_sum(value, u[83 * i : 83 * i + 83, 83 * i : 83 * i + 83], 1 / 83**2, torch.float32)
