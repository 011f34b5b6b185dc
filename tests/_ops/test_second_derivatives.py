"""Second derivatives in the scores, against those of the dense formula."""

import oracle
import pytest
import torch
from cases import COMPOSITES, random_rbm
from torch import func

import stein_ext as se

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script")
WAYS = {
    "autograd": lambda loss: lambda at: torch.autograd.functional.hessian(loss, at),
    "hessian": func.hessian,
    "reverse twice": lambda loss: func.jacrev(func.grad(loss)),
    "forward twice": lambda loss: func.jacfwd(func.jacfwd(loss)),
    "reverse over forward": lambda loss: func.jacrev(func.jacfwd(loss)),
}
THETA = torch.tensor([0.3, 0.8, -0.4], dtype=torch.float64)


def model(theta, x):
    return theta[0] - theta[1].exp() * x + (theta[2] * x.flip(1)).sin()


def by_differences(loss, theta, step=1e-4):
    steps = step * torch.eye(len(theta), dtype=torch.float64)

    def entry(a, b):
        return loss(theta + a + b) - loss(theta + a - b) - loss(theta - a + b) + loss(theta - a - b)

    return torch.tensor([[entry(a, b) for a in steps] for b in steps], dtype=torch.float64) / (2 * step) ** 2


def assert_hessian(way, loss, theta=THETA):
    torch.testing.assert_close(WAYS[way](loss)(theta), by_differences(loss, theta), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("way", ["autograd", "hessian"])
@pytest.mark.parametrize("statistic", ["u", "v", "root"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_against_the_oracle(target, way, statistic, is_weighted):
    x, kernel = torch.randn(40, 3, dtype=torch.float64), se.IMQ(1.5, c=0.8)
    w = torch.rand(40, dtype=torch.float64) if is_weighted else torch.ones(40, dtype=torch.float64)
    pairs = w.outer(w).fill_diagonal_(0) if statistic == "u" else w.outer(w)

    def ours(theta):
        function, options = (se.ksd, {}) if statistic == "root" else (se.ksd_squared, {"statistic": statistic})
        return target(function, x, model(theta, x), kernel, weights=w if is_weighted else None, **options)

    def theirs(theta):
        mean = (oracle.gram(kernel, x, model(theta, x)) * pairs).sum() / pairs.sum()
        return mean.sqrt() if statistic == "root" else mean

    torch.testing.assert_close(WAYS[way](ours)(THETA), by_differences(theirs, THETA), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["default", "whitened", "nested", "sum", "linear"])
def test_every_way_and_kernel(way, name):
    x, kernel = torch.randn(30, 3, dtype=torch.float64), COMPOSITES.get(name)
    assert_hessian(
        way, lambda theta: se.ksd(x, model(theta, x), kernel) + se.witness(x, model(theta, x), kernel).sin().sum()
    )


@pytest.mark.parametrize("way", WAYS)
def test_an_rbm(way):
    x, rbm = torch.randn(30, 2, dtype=torch.float64), random_rbm(2, 1)

    def loss(theta):
        B, b, c = theta[None, :2, None], theta[None, 2:4], theta[None, 4:]
        return se.ksd_squared(x, torch.ops.stein_ext.rbm_score(x[None], B, b, c, 0.7)[0])

    assert_hessian(way, loss, torch.cat([rbm.B.flatten(), rbm.b, rbm.c]))


@pytest.mark.exhaustive
def test_one_newton_step_fits_a_normal_mean_through_its_log_density_at_many_rows():
    x, start = 2 + torch.randn(17_000, 1), torch.zeros(1, requires_grad=True)

    def loss(mean):
        return se.ksd_squared(x, torch.distributions.Normal(mean, 1.0), se.RBF(30.0))

    slope, curvature = torch.autograd.functional.jacobian(loss, start), torch.autograd.functional.hessian(loss, start)
    assert -slope / curvature == pytest.approx(x.mean().item(), abs=0.005)
    (gradient,) = torch.autograd.grad(se.ksd_squared(x, lambda x: start - x, se.RBF(30.0)), start, create_graph=True)
    assert torch.autograd.grad(gradient, start)[0].item() == pytest.approx(curvature.item(), rel=1e-4)
