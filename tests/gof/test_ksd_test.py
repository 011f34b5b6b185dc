import dataclasses
from functools import partial

import oracle
import pytest
import torch
from scipy.stats import binom, chisquare

import stein_ext as se
from stein_ext._util import random as _random
from stein_ext.gof._resampling import multipliers as _multipliers

both_bootstraps = pytest.mark.parametrize("bootstrap", ["rademacher", "multinomial"])


def seeded(seed=1):
    return torch.Generator().manual_seed(seed)


@both_bootstraps
def test_the_draws_are_the_stated_forms(target, dtype, bootstrap):
    n, (x, s), signs = 75, oracle.sample(75, 3, dtype), bootstrap == "rademacher"
    result = target(se.ksd_test, x, s, se.IMQ(2.0), n_resamples=30, bootstrap=bootstrap, generator=seeded())
    draw = _multipliers.rademacher_signs if signs else partial(_multipliers.multinomial_counts, n=n)
    w = oracle.unpack(draw(_random.draw_seed(seeded()), range(n), 30, torch.device("cpu")), n)[:, 1:]
    u = oracle.gram(se.IMQ(2.0), x, s).fill_diagonal_(0)
    null = (u @ w * w).sum(0) / (n * (n - 1) if signs else n * n)
    oracle.assert_sum(result.statistic, u, 1 / (n * (n - 1)), dtype)
    torch.testing.assert_close(
        result.null_distribution.cpu(), null, rtol=0, atol=oracle.TOLERANCE[dtype] * u.abs().mean()
    )
    assert result.pvalue == (1 + (null >= u.sum() / (n * (n - 1))).sum().item()) / 31


def test_signs_are_fair_independent_and_a_function_of_row_and_draw(device):
    packed = _multipliers.rademacher_signs(7, range(200), 4000, torch.device(device)).cpu()
    assert torch.equal(packed[:2, :11], _multipliers.rademacher_signs(7, range(50), 10, torch.device("cpu")))
    w = oracle.unpack(packed, 200)
    assert (w[:, 0] == 1).all()
    assert (w[:, 1:] @ w[:, 1:].T / 4000).fill_diagonal_(0).abs().max() < 5.5 / 4000**0.5
    assert (w[:, 1:300].T @ w[:, 1:300] / 200).fill_diagonal_(0).abs().max() < 5.5 / 200**0.5


def test_counts_are_multinomial(device):
    counts = (
        oracle.unpack(_multipliers.multinomial_counts(7, range(50), 4000, torch.device(device), 50).cpu(), 50)[:, 1:]
        + 1
    )
    assert (counts.sum(0) == 50).all()
    assert chisquare(counts.sum(1)).pvalue > 1e-3
    assert (counts == 0).double().mean().item() == pytest.approx((49 / 50) ** 50, abs=0.004)


@both_bootstraps
def test_a_grossly_wrong_model_gets_the_least_pvalue(target, bootstrap):
    x = torch.randn(100, 2)
    result = target(se.ksd_test, x, 5 - x, n_resamples=99, bootstrap=bootstrap)
    assert (result.pvalue, result.reject) == (0.01, True)


def test_equal_signs_tie_with_the_statistic(target, dtype):
    for seed in range(4):
        x = torch.randn(5, 2, dtype=dtype)
        result = target(
            se.ksd_test, x, 30 - x, n_resamples=999, alpha=0.5, bootstrap="rademacher", generator=seeded(seed)
        )
        w = oracle.unpack(_multipliers.rademacher_signs(_random.draw_seed(seeded(seed)), range(5), 999, x.device), 5)
        assert result.pvalue == (w.sum(0).abs() == 5).sum().item() / 1000
        for each in result, target(se.ksd_test, x, 30 - x, alpha=0.5):
            assert each.pvalue == pytest.approx(1 / 16, abs=0.03)


@both_bootstraps
@pytest.mark.exhaustive
def test_level_and_power(device, bootstrap):
    def rejections(trials, draw):
        options = {"n_resamples": 199, "alpha": 0.1, "bootstrap": bootstrap}
        return sum(se.ksd_test(draw().to(device), torch.neg, **options).reject for _ in range(trials))

    low, high = binom.interval(0.999, 600, 0.1)
    assert low <= rejections(600, lambda: torch.randn(200, 3)) <= high
    assert rejections(40, lambda: torch.randn(200, 3) + 0.25) >= 36
    assert rejections(40, lambda: torch.distributions.Laplace(0.0, 0.5**0.5).sample((1000, 1))) >= 36


def test_an_rbm_passes_as_the_score(device):
    model = se.GaussBernRBM.random(20, 10, device=device)
    samples = model.sample(40 * 300, burn_in=100).view(40, 300, 20)
    assert sum(se.ksd_test(x, model, n_resamples=99).reject for x in samples) <= binom.ppf(0.999, 40, 0.05)
    assert sum(se.ksd_test(x, model.perturbed(0.3), n_resamples=99).reject for x in samples) >= 38


def test_a_generator_leaves_the_global_one_alone():
    x, state = torch.randn(50, 2), torch.get_rng_state()
    first, second = (se.ksd_test(x, -x, generator=seeded()).null_distribution for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.equal(se.ksd_test(x, -x).null_distribution, se.ksd_test(x, -x).null_distribution)


def test_the_result_is_frozen_and_readable():
    x = torch.randn(60, 2)
    result = se.ksd_test(x, 3 - x, n_resamples=19)
    assert (result.pvalue, result.alpha, result.reject) == (0.05, 0.05, True)
    assert result.kernel.bandwidth == se.median_bandwidth(x).item()
    assert str(result).startswith("KSD test (auto bootstrap): reject the model at alpha = 0.05\n")
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.pvalue = 1.0
