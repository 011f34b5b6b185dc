import numpy as np
import oracle
import pytest
import torch
from scipy.spatial.distance import pdist

import stein_ext as se
from stein_ext._backends.planning import plan
from stein_ext._backends.problem import Call
from stein_ext._ops.median import _middle_of_many


@pytest.fixture
def sift(target):
    return plan(Call("sift", torch.zeros(1, 2, 1), target.backend)).sift


@pytest.mark.parametrize(("n", "d"), [(2, 1), (3, 2), (4, 3), (33, 1), (66, 7), (1000, 3), (2345, 2)])
def test_it_is_numpys_median(target, dtype, n, d):
    x = torch.randn(n, d, dtype=dtype) + 1e4
    rows = x.double().numpy()[np.linspace(0, n - 1, min(n, 1000)).astype(int)]
    got = target(se.median_bandwidth, x)
    assert got.dtype == dtype
    assert got.item() == pytest.approx(np.median(pdist(rows)), rel=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_distances_whose_squares_leave_float32(target, scale):
    x = torch.randn(30, 2) * scale
    assert target(se.median_bandwidth, x).item() == pytest.approx(np.median(pdist(x.double())), rel=1e-7, abs=0)


@pytest.mark.parametrize("kind", ["ties", "unlucky probes"])
def test_the_middle_of_many_values(sift, kind):
    values = np.random.default_rng(0).integers(3 if kind == "ties" else 10**6, size=90_112).astype(float)
    values[::11] *= kind == "ties"
    expected = np.median(values)
    assert np.mean(_middle_of_many(values, sift)) == expected


@pytest.mark.parametrize("count", [1, 63, 64, 65, 1001])
def test_a_bracket_holds_both_its_ends(sift, dtype, count):
    values = torch.randint(-4, 5, (count,)).to(dtype)
    values[1::7], values[2::9] = torch.inf, torch.nan
    listed = values.tolist()
    for low, high in [(-1, 2), (0, 0), (-9, 9), (5, 6)]:
        below, places = sift(values.numpy(), low, high)
        assert below == sum(value < low for value in listed)
        assert places.tolist() == [i for i, value in enumerate(listed) if low <= value <= high]


def test_max_points():
    assert se.median_bandwidth([0, 100, 1, 100, 3], max_points=3) == 2


@pytest.mark.parametrize("metric", ["diagonal", "dense"])
def test_it_measures_in_the_preconditioners_metric(target, metric):
    x, matrix = torch.randn(50, 4, dtype=torch.float64), oracle.preconditioner(metric, 4)
    inverse = oracle.precision(se.RBF(1.0, preconditioner=matrix), 4)
    expected = np.median(pdist(x, "mahalanobis", VI=inverse))
    assert target(se.RBF(preconditioner=matrix).resolved, x).bandwidth == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("metric", ["plain", "dense"])
def test_mostly_equal_points_give_the_median_of_the_rest(target, metric):
    x, matrix = torch.randn(100, 3, dtype=torch.float64), oracle.preconditioner(metric, 3)
    x[20:] = x[-1].clone()
    distances = pdist(x, "mahalanobis", VI=oracle.precision(se.RBF(1.0, preconditioner=matrix), 3))
    got = target(se.median_bandwidth, x, preconditioner=matrix)
    assert got.item() == pytest.approx(np.median(distances[distances > 0]), rel=1e-12)


def test_equal_points_have_none(target):
    with pytest.raises(ValueError, match="all 9 points that it uses are equal"):
        target(se.ksd, torch.ones(9, 2), torch.ones(9, 2))
    with pytest.raises(ValueError, match="of problem 1"):
        target(se.median_bandwidth, torch.stack([torch.randn(9, 2), torch.ones(9, 2)]))


def test_it_comes_from_x_alone_and_is_a_constant(device):
    x, y = torch.randn(20, 2, device=device, requires_grad=True), 50 * torch.randn(30, 2, device=device)
    median = se.median_bandwidth(x)
    assert not median.requires_grad
    assert torch.equal(se.stein_gram(x, torch.neg, y=y), se.stein_gram(x, torch.neg, se.IMQ(median), y=y))


@pytest.mark.parametrize("case", ["plain", "shifted", "outlier", "repeats", "lattice", "tiny", "huge"])
@pytest.mark.parametrize(("n", "d"), [(9, 3000), (130, 40), (402, 300)])
def test_wide_data_gets_the_exact_median(target, dtype, n, d, case):
    x = torch.randn(n, d, dtype=torch.float64)
    x = {
        "plain": x,
        "shifted": x + 1e4,
        "outlier": torch.cat([1e3 * x[:1], x[1:]]),
        "repeats": x[torch.arange(n) % 5],
        "lattice": x.sign(),
        "tiny": 1e-25 * x,
        "huge": 1e25 * x,
    }[case].to(dtype)
    expected = np.median(torch.pdist(x.double()).numpy())
    assert target(se.median_bandwidth, x).item() == pytest.approx(expected, rel=2 * torch.finfo(dtype).eps + 1e-14)
    x[n // 2, 3] = torch.nan
    with pytest.raises(ValueError, match=f"NaN in row {n // 2}"):
        target(se.median_bandwidth, x)
