"""The witness and the gradients on the tiles, where products take turns with the safe path."""

import oracle
import pytest
import torch
from cases import HARD_CASES, assert_gradients, assert_witness, every_layout, make_kernel

import stein_ext as se
from stein_ext._backends import compact, launcher


@pytest.fixture(autouse=True)
def _on_the_tiles(monkeypatch):
    monkeypatch.setattr(compact, "_FEWEST_POINTS", 2**62)


def assert_all(target, kernel, x, s):
    assert_witness(target, kernel, x, s, x)
    pairs = (1 - torch.eye(len(x)).double()) / (len(x) * (len(x) - 1))
    assert_gradients(
        lambda x, s: target(se.ksd_squared, x, s, kernel),
        lambda x, s: (oracle.radial_gram(kernel, x, s) * pairs).sum(),
        x,
        s,
    )


@pytest.mark.parametrize("d", [1, 7, 26, 33, 50, 64, 65, 139])  # around each kind of step, and the registers' limits
@every_layout
def test_any_width(target, name, metric, d):
    assert_all(target, make_kernel(name, metric, d), *oracle.sample(75, d, torch.float32))


@pytest.mark.parametrize("case", HARD_CASES)
@pytest.mark.parametrize(("name", "metric"), [("rbf", "plain"), ("imq", "plain"), ("imq_general", "dense")])
def test_hard_data(target, dtype, name, metric, case):
    x, s = (value.to(dtype) for value in HARD_CASES[case](*oracle.sample(90, 5)))
    assert_all(target, make_kernel(name, metric, 5).with_bandwidth(1.0), x, s)


@pytest.mark.parametrize("distance", [0.3, 1, 2, 3, 5])
@pytest.mark.parametrize("name", ["rbf", "imq", "matern"])
def test_tight_modes_that_barely_meet(target, name, distance):
    """Each pair can be trusted, but a sum of products of positions cancels."""
    x, s = oracle.sample(80, 3)
    side = (torch.arange(80) % 3 == 0)[:, None]
    assert_all(target, oracle.KERNELS[name](1.0), (1e-4 * x + distance * side).float(), (30 * s * side + 50).float())


@pytest.mark.parametrize("d", [5, 70])
def test_far_rows_in_some_tiles_alone(target, d):
    x, s = oracle.sample(150, d, torch.float32)
    x[[3, 20, 140]] += 1e3
    s[70] *= 1e7
    for name in "rbf", "imq":
        assert_all(target, make_kernel(name, "plain", d), x, s)


@pytest.mark.parametrize("beta", [-3.9, -9.0, -1000.0])
def test_steep_powers(target, beta):
    assert_all(target, se.IMQ(2 * (-beta) ** 0.5, beta=beta), *oracle.sample(60, 3, torch.float32))


@pytest.mark.large
@pytest.mark.native
@pytest.mark.parametrize("d", [20, 100])
@pytest.mark.exhaustive
def test_many_tiles_in_launches_of_bounded_memory(target, monkeypatch, d):
    monkeypatch.setattr(launcher, "_MOST_GPU_SCRATCH", 2**24)
    (x, s), kernel, results = oracle.sample(3100, d), se.IMQ(2 * d**0.5), []
    for dtype in torch.float32, torch.float64:
        leaves = [value.float().to(dtype).requires_grad_() for value in (x, s)]
        value = target(se.ksd, *leaves, kernel)
        results.append([*torch.autograd.grad(value, leaves), target(se.witness, *leaves, kernel).detach()])
    for got, expected in zip(*results, strict=True):
        oracle.assert_dense(got, expected)
