"""u summed over pairs of blocks of rows."""

import oracle
import pytest
import torch
from cases import COMPOSITES, HARD_CASES, every_composite, every_layout, kernel_arguments, make_kernel, on_target
from hypothesis import given, settings
from hypothesis import strategies as st

import stein_ext as se
from stein_ext._backends import launcher
from stein_ext._pairs import Pairs
from stein_ext._util.run import Run
from stein_ext._util.windows import TRIANGLE, Window


def block_sums(x, s, kernel, ends, weights, window, backend):
    return Pairs(x, s, kernel, Run(backend)).block_sums(ends, weights, window)


def assert_blocks(target, kernel, x, s, ends, weights=None, window=TRIANGLE, u=None):
    rows = torch.arange(len(x))
    lags = rows[:, None] - rows
    inside = (rows[:, None] >= window.first_row) & (rows < window.columns)
    u = (oracle.gram(kernel, x, s) if u is None else u) * (
        inside & (lags >= window.least_lag) & (lags <= window.most_lag)
    )
    members = ((rows[:, None] < torch.tensor(ends)) & (rows[:, None] >= torch.tensor([0, *ends[:-1]]))).double()
    members *= 1 if weights is None else weights[:, None]
    error = target(block_sums, x, s, kernel, ends, weights, window) - members.T @ u @ members
    # As for a dense output, since a block may be a single pair.
    sizes = members.abs().T @ (u.abs() + (u != 0) * u.abs().mean()) @ members.abs()
    assert (error.abs() <= oracle.TOLERANCE[x.dtype] * sizes).all()


@every_layout
@pytest.mark.parametrize("ends", [[333], [32, 64, 96, 288, 333], [1, 2, 31, 33, 47, 49, 200, 332, 333]], ids=len)
def test_against_the_oracle(target, dtype, name, metric, ends):
    x, s = oracle.sample(333, 3, dtype)
    assert_blocks(
        target, make_kernel(name, metric, 3), x, s, ends, torch.randn(333).double() if len(ends) > 5 else None
    )


def test_blocks_of_one_row_give_the_matrix(target, dtype):
    assert_blocks(target, se.IMQ(5.0), *oracle.sample(101, 20, dtype), list(range(1, 102)))


@settings(max_examples=8)
@given(st.sets(st.integers(1, 300), min_size=1, max_size=40))
def test_any_blocks(target, ends):
    torch.manual_seed(0)
    assert_blocks(target, se.RBF(1.5), *oracle.sample(max(ends), 2, torch.float32), sorted(ends))


@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_samples(target, case):
    x, s = HARD_CASES[case](*oracle.sample(200, 3, torch.float32))
    assert_blocks(target, se.IMQ(1.5), x, s, [50, 100, 150, 200])


@pytest.mark.parametrize("window", [TRIANGLE, Window(768, 70), Window(0, 500, 3, 64)], ids=str)
def test_windows_over_many_launches(target, monkeypatch, window):
    monkeypatch.setattr(launcher, "_CPU_THREAD_WORK", 2e6)
    monkeypatch.setattr(launcher, "_GPU_WORK", 2e7)
    x, s = oracle.sample(850, 2, torch.float32)
    assert_blocks(target, se.RBF(1.5), x, s, [*range(37, 600, 37), 850], torch.rand(850).double(), window)


def test_a_batch(target):
    x, s = (values.view(3, 90, 2) for values in oracle.sample(270, 2))
    w, kernel = torch.rand(3, 90).double(), se.IMQ(1.0)
    got = target(torch.ops.stein_ext.block_sums, x, s, w, [40, 90], *kernel_arguments(kernel, x, "auto"))
    for item in range(3):
        u = (oracle.gram(kernel, x[item], s[item]) * torch.outer(w[item], w[item])).tril(-1)
        expected = [[u[:40, :40].sum(), 0], [u[40:, :40].sum(), u[40:, 40:].sum()]]
        torch.testing.assert_close(got[item], torch.tensor(expected, dtype=torch.float64))


@every_composite
@pytest.mark.large
def test_every_kernel(target, name):
    x, s = oracle.sample(300, 3)
    kernel = COMPOSITES[name].resolved(x)
    u = se.stein_gram(x, s, kernel, backend="torch")  # which the composites' own tests hold to their oracle
    assert_blocks(on_target(target, kernel), kernel, x, s, [7, 130, 299, 300], torch.rand(300).double(), u=u)


@pytest.mark.parametrize("ends", [[], [8], [10], [0, 9], [5, 5, 9], [6, 3, 9], [-1, 9]], ids=str)
def test_bad_ends_are_refused(ends):
    x = torch.randn(1, 9, 2)
    with pytest.raises(ValueError, match="ends must rise"):
        torch.ops.stein_ext.block_sums(x, x, None, ends, *kernel_arguments(se.RBF(1.0), x, "auto"))
