"""Bounded supports."""

import math

import pytest
import torch
from torch import distributions
from torch.distributions import biject_to, constraints

import stein_ext as se

ONE = torch.ones((), dtype=torch.float64)
SHIFTED = distributions.TransformedDistribution(
    distributions.Exponential(ONE), distributions.AffineTransform(1.0, -2.0)
)
MODELS = {
    "exponential": (distributions.Exponential(ONE * torch.tensor([1e-3, 1e3])), None),
    "beta": (distributions.Beta(0.5 * ONE.expand(2), 2.0), None),
    "uniform": (distributions.Uniform(-ONE.expand(2), 3.0), None),
    "Dirichlet": (distributions.Dirichlet(ONE * torch.tensor([0.5, 1, 3])), None),
    "shifted": (SHIFTED.expand([1]), constraints.less_than(1.0)),
    "von Mises": (distributions.VonMises(ONE.expand(1), 1.0), constraints.interval(-math.pi, math.pi)),
    "LKJ": (distributions.LKJCholesky(3, 2 * ONE), None),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_map_is_biject_to_and_the_score_has_its_jacobian(name):
    model, support = MODELS[name]
    x, transform = model.sample((30,)), biject_to(support or model.support)
    z = transform.inv(x).requires_grad_()
    (model.log_prob(transform(z)).sum() + transform.log_abs_det_jacobian(z, transform(z)).sum()).backward()
    torch.testing.assert_close(se.unconstrain(x, model), (z.detach(), z.grad))


@pytest.mark.parametrize("name", ["exponential", "beta", "Dirichlet"])
@pytest.mark.exhaustive
def test_the_level(name):
    model = MODELS[name][0]
    results = [se.ksd_test(*se.unconstrain(x, model), n_resamples=99) for x in model.sample((200, 100))]
    assert sum(result.reject for result in results) <= 20  # a level of 5% exceeds this once in 800 runs


def test_a_truncated_normal_as_chains_with_an_array_or_a_function(device):
    x = torch.randn(40_000, 2, device=device)
    x = x[(x[:, 0] > 0) & (x[:, 1].abs() < 1)][:4000].view(4, 1000, 2)
    z, scores = se.unconstrain(x, -x, [constraints.positive, constraints.interval(-1, 1)])
    assert se.check(z, scores, alpha=0.001).passed
    assert (
        se.check(
            *se.unconstrain(x, 0.3 - x, constraints.interval(torch.tensor([0, -1.0]), torch.tensor([math.inf, 1])))
        ).verdict
        == "fail"
    )
    support = constraints.stack([constraints.positive, constraints.interval(-1, 1)], -1)
    assert torch.equal(torch.stack(se.unconstrain(list(x), torch.neg, support)[1]), scores)


def test_a_tiny_share_of_a_simplex_keeps_its_digits():
    model = distributions.Dirichlet(torch.tensor([2.0, 2.0, 0.1]))
    z, scores = se.unconstrain(torch.tensor([[0.5, 0.5, 1e-20]]), model)
    torch.testing.assert_close(torch.cat([z, scores]), torch.tensor([[math.log(2), math.log(5e19)], [-0.05, -0.1]]))


@pytest.mark.parametrize(
    ("x", "support", "message"),
    [
        ([0.5, 0.0], constraints.positive, "row 1 of x lies on the boundary"),
        ([1.0], constraints.unit_interval, "row 0 of x lies on the boundary"),
        ([0.5, -1.0], constraints.positive, "row 1 of x lies outside"),
        ([[0.0, 1.0]], constraints.simplex, "on the boundary"),
        ([[0.5, 0.6]], constraints.simplex, "outside"),
        ([[0.5, 0.6]], [constraints.positive], "describes 1 columns"),
        ([[[1.0]]], constraints.positive_definite, "has no map"),
        ([1.0], constraints.boolean, "is discrete"),
        ([1.0], None, "needs the support"),
    ],
)
def test_errors_name_their_cause(x, support, message):
    with pytest.raises((ValueError, TypeError), match=message):
        se.unconstrain(torch.tensor(x), torch.neg, support)


def test_the_warning_names_it():
    with pytest.warns(UserWarning, match="unconstrain"):
        se.ksd([0.5, 1.0], distributions.Exponential(1.0))
