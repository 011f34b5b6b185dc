"""Binary models and their discrepancy."""

import itertools

import oracle
import pytest
import torch
from cases import assert_matches, recorded

import stein_ext as se
from stein_ext._util import random as _random
from stein_ext.gof._resampling import multipliers


def by_definition(x, log_mass, gamma):
    """Yang et al.'s u, for rows in ±1, with each flip taken in turn."""

    def k(a, b):
        return (-gamma * (a[:, None] != b).sum(2).double()).exp()

    x, u = x.double(), 0
    for flip in 1 - 2 * torch.eye(x.shape[1]).double():
        a = (log_mass(x * flip) - log_mass(x)).exp()
        u = u + k(x, x) * (1 + a * a[:, None]) - a[:, None] * k(x, x * flip) - a * k(x * flip, x)
    return u


def random_ising(d, size):
    coupling = size * torch.randn(d, d) / d**0.5
    return se.Ising(coupling + coupling.T, size * torch.randn(d))


@recorded("discrete_*")
def test_kdsd(target, case):
    model = se.Ising(case.coupling, case.field) if "ising" in case.name else se.BernoulliRBM(case.W, case.b, case.c)
    assert_matches(1 - model.log_ratios(case.X).exp().detach(), case.expected["score"])
    for given, statistic in itertools.product([model, lambda x: model.log_prob(x)], "uv"):
        assert_matches(
            target(se.discrete_ksd_squared, case.X, given, statistic=statistic).detach(),
            case.expected[f"{statistic}stat"],
        )
        model.to(target.device)


@pytest.mark.parametrize(("d", "gamma"), [(1, None), (7, None), (100, None), (40, 1e-4), (12, 0.3), (6, 3.0)])
@pytest.mark.parametrize(("size", "sweeps"), [(0, 0), (0.02, 0), (0.5, 5), (3, 20), (2, 0)])
def test_the_accuracy_promise(target, dtype, d, gamma, size, sweeps):
    model = random_ising(d, size).requires_grad_(False)
    x = model.sample(70, burn_in=sweeps).to(dtype)
    u = by_definition(x, model.log_prob, gamma or 1 / d)
    oracle.assert_sum(
        target(se.discrete_ksd_squared, x, model, gamma=gamma), u, (1 - torch.eye(70).double()) / (70 * 69), dtype
    )


def test_the_draws_and_the_gradient(device):
    model = random_ising(5, 0.3).double()
    x = model.sample(40, burn_in=0)
    u = by_definition(x, model.log_prob, 0.2) * (1 - torch.eye(40)) / (40 * 39)
    expected = torch.autograd.grad(u.sum(), [model.coupling, model.field])
    got = torch.autograd.grad(se.discrete_ksd_squared(x.to(device), model.to(device)), [model.coupling, model.field])
    torch.testing.assert_close(got, expected, check_device=False)
    result = se.discrete_ksd_test(
        x.to(device), model, n_resamples=19, bootstrap="rademacher", generator=torch.Generator()
    )
    w = oracle.unpack(multipliers.rademacher_signs(_random.draw_seed(torch.Generator()), range(40), 19, x.device), 40)
    torch.testing.assert_close(result.null_distribution.cpu(), (u.detach() @ w * w).sum(0)[1:])


@pytest.mark.parametrize("size", [0.7, 200])
def test_the_models_ratios_and_samplers(size):
    states = torch.cartesian_prod(*[torch.tensor([0.0, 1.0]).double()] * 4)
    for model in random_ising(4, size / 2), se.BernoulliRBM(size * torch.randn(4, 7), torch.randn(4), torch.randn(7)):
        flips = torch.stack([model.log_prob((states - flip).abs()) for flip in torch.eye(4)], 1)
        torch.testing.assert_close(model.log_ratios(2 * states - 1), flips - model.log_prob(states)[:, None])
        if size < 1:
            codes = ((model.sample(20_000, burn_in=40) > 0) * torch.tensor([8, 4, 2, 1])).sum(1)
            assert (codes.bincount(minlength=16) / 20_000 - model.log_prob(states).softmax(0)).abs().max() < 0.015


def test_level_and_power():
    model = se.Ising.lattice(5, 5.0)
    null = [se.discrete_ksd_test(x, model, n_resamples=99) for x in model.sample(200 * 150, burn_in=30).split(150)]
    assert sum(result.reject for result in null) <= 20  # a level of 5% exceeds this once in 800 runs
    assert all(
        se.discrete_ksd_test(x, model).reject for x in se.Ising.lattice(5, 8.0).sample(1500, burn_in=30).split(500)
    )
    chains = model.sample(300, burn_in=30).repeat_interleave(3, 0).view(3, 300, 25)
    assert se.discrete_ksd_test(chains > 0, model, bootstrap="markov").autocorrelation_time > 2


def test_low_temperature():
    model, x = se.Ising.lattice(4, 0.05), torch.randn(100, 16).sign().double()
    oracle.assert_sum(
        se.discrete_ksd_squared(x, model).detach(),
        by_definition(x, model.log_prob, 1 / 16).detach(),
        (1 - torch.eye(100).double()) / 9900,
        x.dtype,
    )
    assert se.discrete_ksd_test(x.float(), model).reject
    with pytest.warns(UserWarning, match="were cut to 300"):
        assert se.discrete_ksd_test(x, se.Ising.lattice(4, 0.001)).reject
    with pytest.raises(se.ResultOverflowError, match="less likely than a neighbour"):
        se.discrete_ksd_squared(x, se.Ising.lattice(4, 0.001))
    cold = se.discrete_ksd_test(torch.ones(100, 16), model)
    assert cold.inconclusive
    assert "too cold for 100 rows" in cold.warnings[0]


def test_an_entry_that_seldom_flips_is_left_out_unless_the_sample_flips_it_often():
    chances = torch.tensor([0.5] * 9 + [0.002]).double()

    def test(rare):
        return se.discrete_ksd_test(torch.rand(200, 10) < chances.clamp(min=rare), lambda x: x @ chances.logit())

    results = [test(0) for _ in range(100)]
    assert sum(result.reject or result.inconclusive for result in results) <= 13  # 5% exceeds this once in 2,000 runs
    assert "left out: x[9]" in str(results[0])
    assert test(0.2).reject


ERRORS = {
    "row 1 has 0.5": lambda: se.discrete_ksd_squared([[0, 1], [0.5, 1]], torch.zeros_like),
    "row 1 has -1": lambda: se.discrete_ksd_test([[0, 1], [-1, 1]], torch.zeros_like),
    "only ones": lambda: se.discrete_ksd_squared([[1], [1]], torch.zeros_like),
    "positive probability": lambda: se.discrete_ksd_squared([[0], [1]], torch.log),
    "one value per point": lambda: se.discrete_ksd_squared([[0], [1]], torch.sum),
    "the model has d = 9": lambda: se.discrete_ksd_squared([[0], [1]], se.Ising.lattice(3, 1)),
    "must be symmetric": lambda: se.Ising([[0, 1], [0, 0]], [0, 0]),
    "W must be": lambda: se.BernoulliRBM(torch.ones(3, 2), torch.ones(2), torch.ones(3)),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()
