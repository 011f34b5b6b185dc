"""The accuracy promise, on the inputs that break naive implementations."""

import math

import oracle
import pytest
import torch
from cases import HARD_CASES, every_kernel, modes_at, repeated

import stein_ext as se

N = 90


def assert_promise(target, kernel, x, s):
    u = oracle.gram(kernel, x, s)
    oracle.assert_statistics(target, kernel, x, s, u)
    oracle.assert_dense(target(se.stein_gram, x, s, kernel), u)


@pytest.mark.parametrize("case", HARD_CASES)
@every_kernel
def test_hard_data(target, dtype, case, name):
    x, s = (value.to(dtype) for value in HARD_CASES[case](*oracle.sample(N, 5)))
    assert_promise(target, oracle.KERNELS[name](1.0), x, s)


@pytest.mark.parametrize("metric", ["diagonal", "dense"])
@pytest.mark.parametrize("distance", [10, 1e4, 1e9])
def test_far_modes_with_a_preconditioner(target, dtype, metric, distance):
    x, s = (value.to(dtype) for value in modes_at(distance)(*oracle.sample(N, 5)))
    assert_promise(target, se.IMQ(1.0, preconditioner=oracle.preconditioner(metric, 5)), x, s)


@pytest.mark.parametrize("d", [1, 12, 64])
@every_kernel
def test_copies_at_every_distance_from_the_centre(target, d, name):
    """Copies share one rounding error, so nothing averages out: the worst case for the product form."""
    kernel = oracle.KERNELS[name](1.0)
    norms = torch.logspace(-1, 3, 8 if target.name == "emulator" else 80)
    far = torch.nn.functional.normalize(torch.randn(len(norms), 1, d), dim=-1) * norms.sqrt()[:, None, None]
    x = torch.cat([torch.zeros(len(norms), 25, d), far.expand(-1, 15, -1)], 1)
    weights = (torch.arange(40) >= 25).double()
    got = target(se.ksd_squared, x, torch.zeros_like(x), kernel, weights=weights)
    expected = oracle.gram(kernel, x[0, :1], x[0, :1])[0, 0]
    assert (got / expected - 1).abs().max() <= 1e-5


@pytest.mark.parametrize(
    "kernel",
    [se.IMQ(1.0, c=0.001), se.IMQ(1e-3), se.IMQ(30.0, beta=-200.0), se.IMQ(2.0, beta=-6.0), se.RBF(1e6), se.RBF(0.1)],
    ids=repr,
)
def test_extreme_kernels_on_repeated_rows(target, dtype, kernel):
    assert_promise(target, kernel, *repeated(*oracle.sample(N, 5, dtype)))


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_extreme_units(target, dtype, scale):
    x, s = oracle.sample(N, 5, dtype)
    assert_promise(target, se.IMQ(2 * scale), x * scale, s / scale)


def test_when_every_pair_is_far_apart(target, dtype):
    assert_promise(target, se.RBF(1.0), *oracle.sample(N, 60, dtype))


def test_one_weight_dwarfs_the_rest(target):
    x, s = oracle.sample(N, 2, torch.float32)
    w = torch.rand(N, dtype=torch.float64) * 1e-60
    w[40] = 1
    pairs = torch.outer(w, w).fill_diagonal_(0)
    got = target(se.ksd_squared, x, s, se.IMQ(1.0), weights=w)
    oracle.assert_sum(got, oracle.gram(se.IMQ(1.0), x, s), pairs / pairs.sum(), torch.float32)


def test_columns_of_any_size_in_a_product(target):
    x, s = oracle.sample(N, 2, torch.float32)
    v, u = torch.randn(N, 3) * torch.tensor([1e-35, 0, 1e35]), oracle.gram(se.RBF(1.0), x, s)
    got = target(se.stein_matvec, x, s, v, se.RBF(1.0))
    for column in range(3):
        oracle.assert_dense(got[:, column], u @ v[:, column].double(), u.abs() @ v[:, column].double().abs())


def test_huge_scores_give_the_right_value_or_an_overflow_error(target):
    x, s = oracle.sample(N, 2, torch.float32)
    u = oracle.gram(se.IMQ(1.0), x, s * 1e21)
    oracle.assert_sum(target(se.ksd, x, s * 1e21, se.IMQ(1.0)).double() ** 2, u, 1 / N**2, torch.float32)
    for function in se.ksd_squared, se.stein_gram, se.stein_terms:
        with pytest.raises(OverflowError, match="float64"):
            target(function, x, s * 1e21, se.IMQ(1.0))
    assert target(se.ksd_test, x, (1 - x) * 1e21, n_resamples=19).pvalue == 0.05
    with pytest.raises(OverflowError, match="rescale"):
        target(se.ksd, x.double(), s.double() * 1e200, se.IMQ(1.0))


def test_a_huge_bandwidth_does_not_overflow(target):
    assert_promise(target, se.RBF(1e25), *oracle.sample(N, 2, torch.float32))


def test_repeated_rows_at_a_narrow_bandwidth(target, dtype):
    x, s = (value.repeat_interleave(2, 0) for value in oracle.sample(30, 3, dtype))
    pairs = target(se.stein_gram, x, s, se.RBF(1e-3)).diagonal(1)[::2]
    torch.testing.assert_close(pairs, s[::2].square().sum(1) + 3e6, rtol=oracle.TOLERANCE[dtype], atol=0)


def test_one_point(target, dtype):
    x, s = torch.tensor([[5.0, -2.0]], dtype=dtype), torch.tensor([[3.0, 4.0]], dtype=dtype)
    assert target(se.ksd_squared, x, s, se.IMQ(1.0), statistic="v").item() == pytest.approx(27, rel=1e-12)
    with pytest.raises(ValueError, match="at least 2 points"):
        target(se.ksd_squared, x, s, se.IMQ(1.0))


@pytest.mark.large
@pytest.mark.parametrize("n", [46_342, 65_537])
@pytest.mark.exhaustive
def test_pair_counts_past_32_bits(target, n):
    if target.name == "torch" and n > 50_000:
        pytest.skip("the smaller size covers the twin, which has no 32-bit index")
    x, s = torch.full((n, 1), 0.7), torch.full((n, 1), 1.1)
    expected = float(s[0].double() ** 2) + 0.25
    assert target(se.ksd_squared, x, s, se.RBF(2.0)).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["rbf", "imq"])
def test_signal_in_the_last_of_1025_columns(target, dtype, name):
    x, s = torch.zeros(2, 35, 1025, dtype=dtype)
    x[:, -1:], s[:, -1:] = oracle.sample(35, 1, dtype)
    kernel = oracle.KERNELS[name](1.5)
    oracle.assert_dense(target(se.stein_gram, x, 30 * s, kernel), oracle.gram(kernel, x, 30 * s))


@pytest.mark.large
@pytest.mark.parametrize("name", ["rbf", "imq"])
@pytest.mark.exhaustive
def test_long_dot_products_of_one_sign(target, name):
    """Truncating additions, as tensor cores do, would add up to a bias here."""
    x, s = torch.randn(40, 8000), torch.rand(40, 8000) + 1
    assert_promise(target, oracle.KERNELS[name](130.0), x, s)


@pytest.mark.native
def test_underflow_gives_zero_not_denormals(target):
    x, y = torch.zeros(40, 1), (2 * torch.linspace(80, 110, 200)).sqrt()[:, None]
    u = target(se.stein_gram, x, x, se.RBF(1.0), y=y, score_y=0 * y)
    assert (u[:, -1] == 0).all()
    assert ((u == 0) | (u.abs() >= torch.finfo(torch.float32).tiny)).all()


def test_tf32_and_autocast_change_nothing(target):
    x, s = oracle.sample(N, 20, torch.float32)
    expected = target(se.stein_gram, x, s)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(target.device, dtype=torch.bfloat16):
            assert torch.equal(target(se.stein_gram, x, s), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.large
@pytest.mark.exhaustive
def test_rounding_is_small_beside_the_null_spread(target):
    """Under the null the sum cancels almost wholly, which shows a bias that the promise would allow."""
    n = 3000 if target.name == "torch" else 12_000
    x = torch.randn(n, 10)
    for kernel in se.RBF(4.0), se.IMQ(4.0):
        spread = target(se.stein_gram, x[:300], -x[:300], kernel).fill_diagonal_(0).std() * math.sqrt(2) / n
        error = target(se.ksd_squared, x, -x, kernel) - target(se.ksd_squared, x.double(), -x.double(), kernel)
        assert error.abs() < 0.01 * spread
