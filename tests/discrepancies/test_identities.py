"""Stein's identities, with Gauss-Hermite quadrature as the data distribution q = N(0, I)."""

import numpy as np
import oracle
import pytest
import torch

import stein_ext as se

pytestmark = pytest.mark.large
KERNELS = pytest.mark.parametrize(
    "kernel", [se.RBF(2.0), se.IMQ(4.0), se.IMQ(3.0, preconditioner=[[2, 1], [1, 3]])], ids=repr
)


def quadrature():
    nodes, weights = (torch.from_numpy(part) for part in np.polynomial.hermite_e.hermegauss(30))
    return torch.cartesian_prod(nodes, nodes), torch.outer(weights, weights).flatten() / weights.sum() ** 2


def model_score(x):
    return 0.5 - 1.3 * x + 0.2 * x.flip(1)


@KERNELS
def test_the_true_score_has_no_discrepancy(target, kernel):
    x, w = quadrature()
    assert target(se.stein_matvec, x[465:466], -x[465:466], w, kernel, y=x, score_y=-x).abs() < 1e-10
    assert target(se.ksd_squared, x, -x, kernel, statistic="v", weights=w) < 1e-10


@KERNELS
def test_the_discrepancy_is_the_kernel_norm_of_the_score_difference(target, kernel):
    x, w = quadrature()
    weighted = (model_score(x) + x) * w[:, None]
    k = target(se.stein_terms, x, model_score, kernel).k
    got = target(se.ksd_squared, x, model_score, kernel, statistic="v", weights=w)
    assert got.item() == pytest.approx((k * (weighted @ weighted.T)).sum().item(), rel=1e-8)


@KERNELS
def test_the_stein_operator_sees_only_the_score_difference(target, kernel):
    """E[sᵀf + div f] = E[(s - s_q)ᵀf], for f = t k(., y)."""
    (x, w), (y, t) = quadrature(), oracle.sample(5, 2)
    terms = target(se.stein_terms, x, model_score, kernel, y=y, score_y=t)
    expected = w @ (terms.k * ((model_score(x) + x) @ t.T))
    torch.testing.assert_close(w @ (terms.score_score + terms.grad_score), expected, rtol=0, atol=1e-9)


def test_the_discrepancy_is_the_squared_norm_of_the_witness(target):
    """exp(-|x - y|² / 2) is an inner product of narrower Gaussians, so that norm is an integral."""
    x, s = oracle.sample(40, 1)
    z, step = torch.linspace(-12, 12, 2401, dtype=torch.float64), 0.01
    witness = ((s - 2 * (x - z)) * (2 / torch.pi) ** 0.25 * torch.exp(-((x - z) ** 2))).mean(0)
    got = target(se.ksd_squared, x, s, se.RBF(1.0), statistic="v")
    assert got.item() == pytest.approx(step * witness.square().sum().item(), rel=1e-10)
