"""`kernel_matvec` and `mmd_squared`."""

import oracle
import pytest
import torch
from cases import (
    COMPOSITES,
    HARD_CASES,
    assert_gradients,
    every_composite,
    every_layout,
    gradients,
    make_kernel,
    on_target,
)
from hypothesis import given
from hypothesis import strategies as st

import stein_ext as se


def matrix(kernel, x, y):
    differences = x.double()[:, None] - y.double()
    r = (differences @ oracle.precision(kernel, x.shape[1]) * differences).sum(-1)
    return oracle.profile(kernel, r)


def dense_mmd(gram, x, y, statistic):
    def within(points):
        k, n = gram(points, points), len(points)
        return k.mean() if statistic == "v" else (k.sum() - k.trace()) / (n * (n - 1))

    return within(x) + within(y) - 2 * gram(x, y).mean()


def assert_product(target, kernel, x, y, columns):
    v, k = torch.randn(len(x if y is None else y), columns, dtype=x.dtype), matrix(kernel, x, x if y is None else y)
    oracle.assert_dense(target(se.kernel_matvec, x, v, kernel, y=y), k @ v.double(), k @ v.double().abs())


@every_layout
@pytest.mark.parametrize(("m", "columns"), [(None, 1), (None, 5), (77, 1), (1, 2)])
def test_products(target, dtype, name, metric, m, columns):
    x, y = torch.randn(333, 3, dtype=dtype), m and torch.randn(m, 3, dtype=dtype)
    assert_product(target, make_kernel(name, metric, 3), x, y, columns)


@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_samples(target, dtype, case):
    x, _ = HARD_CASES[case](*oracle.sample(150, 3, dtype))
    assert_product(target, se.IMQ(1.5, c=0.7, beta=-0.3), x.to(dtype), None, 2)
    assert_product(target, se.RBF(1.5), x.to(dtype), None, 1)


@pytest.mark.large
def test_any_shape(target, dtype):
    @given(st.integers(1, 200), st.integers(1, 200), st.integers(1, 70), st.integers(1, 12))
    def check(n, m, d, columns):
        assert_product(target, se.IMQ(d**0.5), torch.randn(n, d, dtype=dtype), torch.randn(m, d, dtype=dtype), columns)

    check()


@every_layout
@pytest.mark.parametrize("statistic", ["u", "v"])
def test_the_mmd(target, dtype, name, metric, statistic):
    x, y, kernel = torch.randn(150, 3, dtype=dtype), 0.5 + torch.randn(70, 3, dtype=dtype), make_kernel(name, metric, 3)
    got = target(se.mmd_squared, x, y, kernel, statistic=statistic)
    assert got.dtype == dtype
    assert abs(got - dense_mmd(lambda a, b: matrix(kernel, a, b), x, y, statistic)) <= oracle.TOLERANCE[dtype]


@every_layout
@pytest.mark.parametrize(("columns", "is_square"), [(1, True), (3, True), (1, False), (3, False)])
def test_gradients(target, name, metric, columns, is_square):
    x, y, v, upstream = (torch.randn(50, each, dtype=torch.float64) for each in (3, 3, columns, columns))
    kernel, h = make_kernel(name, metric, 3), torch.tensor(1.7, dtype=torch.float64)

    def ours(x, y, v, h):
        product = target(se.kernel_matvec, x, v, kernel.with_bandwidth(h), y=None if is_square else y)
        return (product * upstream).sum() + target(se.mmd_squared, x, y[:31], kernel.with_bandwidth(h))

    def theirs(x, y, v, h):
        def gram(a, b):
            return matrix(kernel.with_bandwidth(1.0), a / h, b / h)

        return (gram(x, x if is_square else y) @ v * upstream).sum() + dense_mmd(gram, x, y[:31], "u")

    assert_gradients(ours, theirs, x, y, v, h)


@every_composite
@pytest.mark.large
def test_composite_kernels(target, name):
    x, y, v = (torch.randn(n, 3, dtype=torch.float64) for n in (40, 30, 30))
    kernel, target = COMPOSITES[name].resolved(torch.cat([x, y])), on_target(target, COMPOSITES[name])

    def gram(a, b):
        return se.stein_terms(a, 0 * a, kernel, y=b, score_y=0 * b, backend="torch").k

    def loss(x):
        return target(se.mmd_squared, x, y, kernel) + target(se.kernel_matvec, x, v, kernel, y=y).square().mean()

    torch.testing.assert_close(target(se.kernel_matvec, x, v, kernel, y=y), gram(x, y) @ v)
    for statistic in "uv":
        got = target(se.mmd_squared, x, y, COMPOSITES[name], statistic=statistic)
        torch.testing.assert_close(got, dense_mmd(gram, x, y, statistic))
    step = 1e-6 * torch.randn_like(x)
    assert (gradients(loss, x)[0] * step).sum() == pytest.approx((loss(x + step) - loss(x - step)).item() / 2, rel=1e-5)


def test_weights_count_as_copies():
    x, y, counts = torch.randn(20, 2), torch.randn(3, 10, 2), torch.randint(1, 4, (20,))
    copies, weighted = x.repeat_interleave(counts, 0), se.Draws(x, weights=counts)
    expected = se.mmd_squared(copies, y.flatten(0, 1), se.IMQ(1.0), statistic="v")
    for samples in (weighted, y), (y, weighted):
        torch.testing.assert_close(se.mmd_squared(*samples, se.IMQ(1.0), statistic="v"), expected)


def test_bad_input():
    x = torch.randn(20, 2)
    mistakes = {
        "v has 3 rows": lambda: se.kernel_matvec(x, x[:3]),
        "v must be finite": lambda: se.kernel_matvec(x, x / 0),
        "their columns differ": lambda: se.mmd_squared(x, x[:, :1]),
        "y must be finite, but has an infinite value in row 0": lambda: se.mmd_squared(x, x / 0),
        "but y has 1": lambda: se.mmd_squared(x, x[:1]),
        "statistic must be": lambda: se.mmd_squared(x, x, statistic="root"),
    }
    for cause, call in mistakes.items():
        with pytest.raises(ValueError, match=cause):
            call()
