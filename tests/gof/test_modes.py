"""The test of the modes' weights, alone and within `check`."""

import json

import numpy as np
import pytest
import torch
from torch import distributions

import stein_ext as se


def mixture(weights, d=2, units=1.0, device="cpu"):
    centres = (9 * torch.eye(max(d, 3) + 1)[: len(weights), 1 : d + 1] * units).to(device)
    scales = (torch.tensor([1.0, 0.8, 1.2])[: len(weights), None] * units).to(device)
    parts = distributions.Independent(distributions.Normal(centres, scales), 1)
    return distributions.MixtureSameFamily(distributions.Categorical(torch.tensor(weights, device=device)), parts)


def test_a_missing_mode_is_found_and_weighed_in_mixed_units(device):
    units = torch.logspace(-3, 3, 20)
    model, x = mixture([0.5, 0.3, 0.2], 20, units, device), mixture([0.6, 0.4, 1e-9], 20, units, device).sample((200,))
    result = se.mode_weight_test(x, model)
    assert result.reject
    assert result.sample_shares[2] == 0
    assert result.model_shares.tolist() == pytest.approx([0.5, 0.3, 0.2], abs=0.01)
    assert ((result.modes - model.component_distribution.mean).cpu() / units).abs().max() < 0.05
    assert "0.0% of the sample and 20.0% of the model" in str(result)


@pytest.mark.parametrize("light", [0.5, 0.004])
@pytest.mark.exhaustive
def test_the_level_with_poor_given_modes(light):
    model = mixture([1 - light, light])
    null = [
        se.mode_weight_test(x, model, modes=[[0.5, 0.5], [8, -1]], n_resamples=99) for x in model.sample((200, 100))
    ]
    assert sum(result.reject for result in null) <= 20  # a level of 5% exceeds this once in 800 runs


@pytest.mark.exhaustive
def test_level_and_power_with_the_search():
    model = mixture([0.5, 0.5])
    assert sum(se.mode_weight_test(x, model.log_prob).reject for x in model.sample((40, 200))) <= 7
    assert all(se.mode_weight_test(x, model.log_prob).reject for x in mixture([0.7, 0.3]).sample((5, 300)))


def test_chains_that_switch_slowly():
    model, centres = mixture([0.5, 0.5]), [[0, 0], [9, 0]]
    x = model.sample((100, 2, 60)).repeat_interleave(10, 2)
    assert sum(se.mode_weight_test(each, model, modes=centres, n_resamples=99).reject for each in x) <= 13
    assert se.mode_weight_test(x[0, 0], model, modes=centres).autocorrelation_time > 5


def test_a_numpy_density_with_cusps():
    x = np.random.default_rng(0).laplace(size=300)
    result = se.mode_weight_test(x, lambda a: np.logaddexp(-np.abs(a.astype(float)), -np.abs(a - 20) + np.log(3)))
    assert result.model_shares.tolist() == pytest.approx([0.75, 0.25], abs=0.01)


def test_check_sees_the_modes_wherever_it_has_the_log_density():
    model, x = mixture([0.5, 0.5]), torch.randn(4, 300, 2)
    assert se.check(x, model, modes=False, alpha=0.001).passed
    assert se.check(x, model).findings[0].kind == "mode"
    report = se.check(x, log_prob=model.log_prob)
    assert (report.verdict, report.findings[0].kind) == ("fail", "mode")
    assert "has 0.0% of the draws, but 50.0%" in str(report)
    assert len(json.loads(json.dumps(report.to_dict()))["modes"]) == 2
    assert se.check(model.sample((4, 300)), log_prob=model, alpha=0.001).passed
    assert "no second mode" in str(se.check(x, -x, log_prob=lambda x: -x.square() / 2, alpha=0.001))


def test_a_narrow_component_is_found_from_its_mean():
    means, sizes = torch.stack([torch.zeros(10), 6 * torch.randn(10)]), torch.tensor([[1.0], [0.05]])
    parts = torch.distributions.Independent(torch.distributions.Normal(means, sizes), 1)
    model = torch.distributions.MixtureSameFamily(torch.distributions.Categorical(torch.ones(2)), parts)
    assert se.check(torch.randn(1000, 10), model).findings[0].kind == "mode"


def test_the_modes_of_a_bounded_mixture_are_in_its_own_units():
    parts = torch.distributions.LogNormal(torch.tensor([0.0, 4.0]), 0.2)
    model = torch.distributions.MixtureSameFamily(torch.distributions.Categorical(torch.ones(2)), parts)
    report = se.check(parts.sample((500,))[:, 0], model)
    assert sorted(mode.location[0] for mode in report.modes) == pytest.approx([1, 54.6], rel=0.02)
    assert report.verdict == "fail"
    assert se.check(model.sample((500,)), model, alpha=0.001).passed


def test_a_log_density_that_fails_away_from_the_draws_does_not_stop_the_check():
    x = torch.randn(300, 1)
    box = torch.distributions.Uniform(-9, 9, validate_args=True)  # torch.compile turns the default off
    score = se.score_from_log_prob(lambda at: box.log_prob(at) - at**2 / 2)
    report = se.check(x, score, alpha=0.001)
    assert (report.verdict, report.modes) == ("pass", None)
    assert "no search for other modes" in report.notes[0]


def banana(x):
    return -(x[:, 0] ** 2) / 2 - (x[:, 1] - x[:, 0] ** 2) ** 2 * 5


@pytest.mark.parametrize(
    ("log_prob", "options", "message"),
    [
        (lambda x: -x.square(), {}, "only one mode"),
        (lambda x: -2 * x.square().sum(1).log1p(), {}, "only one mode"),
        (banana, {}, "only one mode"),
        (banana, {"modes": [[0, 0]]}, "modes has only one"),
        (banana, {"modes": [[0, 0], [0, 0]]}, "distinct"),
        (torch.log, {}, "log_prob must be finite"),
        (torch.sum, {}, "one value per point"),
    ],
)
def test_errors_name_their_cause(log_prob, options, message):
    with pytest.raises(ValueError, match=message):
        se.mode_weight_test(torch.randn(200, 2), log_prob, **options)
