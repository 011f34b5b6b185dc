"""`approximate_ksd` against the exact sum."""

import oracle
import pytest
import torch
from cases import COMPOSITES, HARD_CASES, every_kernel, every_metric, gradients, make_kernel

import stein_ext as se
from stein_ext.sketching import approximation

N = 5000
SKETCHABLE = [name for name, kernel in COMPOSITES.items() if "Radial" not in repr(kernel)]


@pytest.fixture
def _sketched(monkeypatch):
    """Even where the exact sum is cheaper, so that a small sample will do."""
    monkeypatch.setattr(approximation, "_MOST_WASTE", 100)


def assert_close(estimate, exact, rtol=0.01):
    """Twice the error is 4.6 standard errors."""
    assert 0 < estimate.error <= rtol * estimate.value
    assert (estimate.value.cpu() - exact).abs() <= 2 * estimate.error.cpu() + oracle.TOLERANCE[torch.float64] * exact


@every_kernel
@every_metric
@pytest.mark.large
@pytest.mark.usefixtures("_sketched")
def test_plain_kernels(target, dtype, name, metric):
    (x, s), kernel = oracle.sample(N, 3, dtype), make_kernel(name, metric, 3)
    estimate = target(se.approximate_ksd, x, s, kernel)
    assert (estimate.value.dtype, estimate.value.device.type) == (dtype, target.device)
    assert_close(estimate, se.ksd(x.double(), s.double(), kernel))


@pytest.mark.parametrize("name", SKETCHABLE)
@pytest.mark.parametrize("least_weight", [None, 0.0, -0.2])
@pytest.mark.usefixtures("_sketched")
def test_composite_kernels_and_weights(name, least_weight):
    x, kernel = torch.randn(N, 3, dtype=torch.float64), COMPOSITES[name]
    weights = None if least_weight is None else 1e200 * (torch.rand(N, dtype=torch.float64) + least_weight)
    assert_close(se.approximate_ksd(x, -x, kernel, weights=weights), se.ksd(x, -x, kernel, weights=weights))


@pytest.mark.parametrize("case", HARD_CASES)
@pytest.mark.usefixtures("_sketched")
def test_hard_samples(case):
    x, s = HARD_CASES[case](*oracle.sample(N, 2, torch.float32))
    estimate, exact = se.approximate_ksd(x, s), se.ksd(x.double(), s.double())
    assert estimate.error <= 0.01 * estimate.value
    assert (estimate.value - exact).abs() <= 2 * estimate.error + oracle.TOLERANCE[x.dtype] * exact


@pytest.mark.exhaustive
@pytest.mark.parametrize("shift", [0.0, 0.1])
@pytest.mark.usefixtures("_sketched")
def test_the_error_covers_and_is_not_idle(shift):
    x = torch.randn(N, 10)
    exact, found = se.ksd(x, shift - x), [se.approximate_ksd(x, shift - x) for _ in range(100)]
    ratios = torch.stack([(each.value - exact).abs() / each.error for each in found])
    assert (ratios > 1).sum() <= 10
    assert ratios.max() > 0.3


@pytest.mark.exhaustive
def test_it_adds_features_or_goes_exact():
    x = torch.randn(40_000, 5)
    far = x + 50 * (torch.rand(40_000, 1) < 0.3)
    for rows, rtol in (x, 0.05), (x, 0.005), (far, 0.05):
        assert_close(se.approximate_ksd(rows, -x, rtol=rtol), se.ksd(rows, -x), rtol)
    for rows, rtol in (x[:500], 0.01), (x[:9000], 1e-8):
        estimate = se.approximate_ksd(rows, -rows, rtol=rtol)
        assert (estimate.value, estimate.error) == (se.ksd(rows, -rows), 0)


@pytest.mark.parametrize("n", [50, 3000])
@pytest.mark.usefixtures("_sketched")
def test_a_batch_of_problems(n):
    x, weights = torch.randn(2, 2, n, 2), torch.rand(n)
    estimate, exact = se.approximate_ksd(x, -x, weights=weights), se.ksd(x, -x, weights=weights)
    assert estimate.value.shape == estimate.error.shape == (2, 2)
    assert ((estimate.value - exact).abs() <= 2 * estimate.error).all()


@pytest.mark.parametrize("name", ["whitened", "tilted", "sum", "linear", "burn-in"])
@pytest.mark.usefixtures("_sketched")
def test_gradients_follow_the_exact_ones(name):
    x, s = oracle.sample(N, 3)
    x, s = HARD_CASES["burn_in"](x, s) if name == "burn-in" else (x, s)
    kernel, weights = COMPOSITES.get(name, se.IMQ()).resolved(x), torch.rand(N, dtype=torch.float64)
    ours = gradients(lambda x, s, w: se.approximate_ksd(x, s, kernel, rtol=0.002, weights=w).value, x, s, weights)
    exact = gradients(lambda x, s, w: se.ksd(x, s, kernel, weights=w), x, s, weights)
    for got, wanted in zip(ours, exact, strict=True):
        assert (got - wanted).norm() <= 0.1 * wanted.norm()


@pytest.mark.exhaustive
def test_it_fits_a_model():
    x, mean = 2 + torch.randn(30_000, 2), torch.zeros(2, requires_grad=True)
    for _ in range(12):
        estimate = se.approximate_ksd(x, lambda x: mean - x, rtol=0.05)
        mean.data -= 0.5 * torch.autograd.grad(estimate.value.square(), mean)[0]
    assert estimate.error > 0
    torch.testing.assert_close(mean.detach(), x.mean(0), atol=0.01, rtol=0)


@pytest.mark.parametrize("slope", [0, 1])
@pytest.mark.usefixtures("_sketched")
def test_a_flat_sample_needs_no_more_features(slope):
    x = torch.randn(N, 3)
    x[:, 1] = 2 + slope * x[:, 0]
    assert_close(se.approximate_ksd(x, -x), se.ksd(x.double(), -x.double()), rtol=0.001)


def test_a_generator_fixes_the_result():
    x, state = torch.randn(30_000, 5), torch.get_rng_state()
    values = [se.approximate_ksd(x, -x, generator=torch.Generator().manual_seed(seed)).value for seed in (1, 1, 2)]
    assert values[0] == values[1] != values[2]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("n", [100, 30_000])
def test_bad_input(n):
    x = torch.randn(n, 2)
    for rtol in 0, -1, float("nan"), float("inf"):
        with pytest.raises(ValueError, match="rtol must be"):
            se.approximate_ksd(x, -x, rtol=rtol)
    with pytest.raises(TypeError, match="Radial cannot be sketched"):
        se.approximate_ksd(x, -x, COMPOSITES["mixed"])
    with pytest.raises(ValueError, match="weights must"):
        se.approximate_ksd(x, -x, weights=torch.zeros(n))
    with pytest.raises(ValueError, match=f"score must be finite, but has a NaN in row {n - 3}"):
        se.approximate_ksd(x, x.index_fill(0, torch.tensor(n - 3), torch.nan))


@pytest.mark.parametrize("has_burn_in", [False, True])
@pytest.mark.exhaustive
def test_the_plot_of_a_long_chain(has_burn_in):
    x = torch.randn(35_000, 3) + has_burn_in * 100 * 0.9 ** torch.arange(35_000)[:, None]
    ax = se.plot.cumulative_ksd(x, -x, ax=se.plot.detached_axes())
    sizes, values = map(torch.as_tensor, ax.lines[-1].get_data())
    assert (sizes[0], sizes[-1], len(ax.collections)) == (1, 35_000, 1)
    torch.testing.assert_close(values.float(), se.cumulative_ksd(x, -x)[sizes.long() - 1], rtol=0.01, atol=0)
