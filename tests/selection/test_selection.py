"""Thinning, and the optimal weights."""

import oracle
import pytest
import scipy.optimize
import torch
from cases import every_kernel, every_layout, make_kernel

import stein_ext as se


def greedy(u, m):
    objective, chosen = u.diagonal().clone(), []
    for _ in range(m):
        chosen.append(int(objective.argmin()))
        objective += 2 * u[:, chosen[-1]]
    return chosen


@every_layout
def test_thinning_is_greedy(target, dtype, name, metric):
    (x, s), kernel = oracle.sample(300, 3, dtype), make_kernel(name, metric, 3)
    x += 1e4
    indices = target(se.thin, x, s, 25, kernel)
    assert indices.dtype == torch.int64
    assert indices.tolist() == greedy(oracle.gram(kernel, x, s), 25)


@every_kernel
def test_a_tie_goes_to_the_first_index_and_rows_repeat(target, name):
    (x, s), kernel = oracle.sample(7, 2), make_kernel(name, "plain", 2)
    copies = torch.randint(7, (3300,))
    first = [int((copies == row).nonzero()[0]) for row in greedy(oracle.gram(kernel, x, s), 12)]
    assert target(se.thin, x[copies], s[copies], 12, kernel).tolist() == first
    assert target(se.thin, x[:1], s[:1], 3, kernel).tolist() == [0, 0, 0]


def test_thinning_finds_the_best_row_anywhere(target):
    x, s = oracle.sample(3300, 2)
    objective = s.square().sum(1) + 2
    for index in target(se.thin, x, s, 8, se.IMQ(1.0)).tolist():
        assert index == objective.argmin()
        objective += 2 * oracle.radial_gram(se.IMQ(1.0), x, s, x[[index]], s[[index]])[:, 0]


def test_thinning_refuses_an_overflow(target):
    x, s = oracle.sample(40, 2)
    with pytest.raises(se.ResultOverflowError):
        target(se.thin, x, s * 1e200, 3, se.IMQ(1.0))


def dense_weights(u):
    """min ½vᵀUv - Σv over v ≥ 0, as a non-negative least-squares problem."""
    root = torch.linalg.cholesky(u + 1e-13 * u.diagonal().diag())
    target = torch.linalg.solve_triangular(root, torch.ones(len(u), 1).double(), upper=False)[:, 0]
    v = scipy.optimize.nnls(root.T.numpy(), target.numpy(), maxiter=100 * len(u))[0]
    return torch.from_numpy(v / v.sum())


@pytest.mark.large
@pytest.mark.parametrize(
    ("d", "kernel"), [(2, se.IMQ(1.0)), (3, se.RBF(2.0)), (20, se.IMQ(6.0)), (1, se.Matern52(1.0))]
)
def test_weights_match_a_dense_solver(target, d, kernel):
    x, s = oracle.sample(200, d)
    u, w = oracle.gram(kernel, x, s), target(se.stein_weights, x, s, kernel)
    best = dense_weights(u)
    assert w.min() >= 0
    assert w.sum() == pytest.approx(1, abs=1e-12)
    assert w @ u @ w <= best @ u @ best + 1e-8 * u.mean()
    assert (w - best).abs().sum() < 0.01


def test_weights_beyond_the_landmarks_with_repeats_and_outliers():
    x = torch.randn(900, 4, dtype=torch.float64) * 1.3 + 0.5
    x[:10] *= 300
    x[500:600] = x[400:500]
    u, w = oracle.gram(se.IMQ(1.0), x, -x), se.stein_weights(x, -x, se.IMQ(1.0), max_steps=100)
    best = dense_weights(u)
    assert w @ u @ w <= best @ u @ best + 1e-8 * u.mean()
    assert (w @ x).abs().max() < 0.05


@pytest.mark.exhaustive
def test_a_burn_in_does_not_stop_the_weights_early():
    x = torch.randn(1200, 4, dtype=torch.float64) + 0.5
    x[:40] = 1000 + 10 * x[:40]
    kernel, w = se.IMQ(2.0), se.stein_weights(x, -x, se.IMQ(2.0))
    u = se.stein_gram(x, -x, kernel)
    best = dense_weights(u)
    assert w @ u @ w - best @ u @ best <= 0.01 / u.diagonal().reciprocal().sum()


def test_weights_of_one_point_and_of_too_few_steps():
    assert se.stein_weights([[1.0]], [[2.0]], se.IMQ(1.0)).tolist() == [1.0]
    x = torch.randn(500, 5)
    with pytest.warns(RuntimeWarning, match="max_steps=1 "):
        assert se.stein_weights(x, 1 - x, max_steps=1).dtype == torch.float32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: se.thin(x, -x, 0), "m must be at least 1"),
        (lambda x: se.thin(x, -x, 10**14), "m=100,000,000,000,000 needs"),
        (lambda x: se.witness(x, -x, at=x[:, :1]), "at has shape"),
        (lambda x: se.witness(x, -x, at=x / 0), "at must be finite"),
        (lambda x: se.stein_weights(x, x / 0), "score must be finite"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.randn(20, 2))
