import copy

import pytest
import torch
from scipy.stats import binom, norm
from torch import nn

import stein_ext as se
from stein_ext.learned import critics


def seeded(seed=1):
    return torch.Generator().manual_seed(seed)


def by_jacobians(x, scores, critic):
    jacobians = torch.stack([torch.autograd.functional.jacobian(lambda row: critic(row[None])[0], row) for row in x])
    return (scores * critic(x)).sum(1) + jacobians.diagonal(dim1=1, dim2=2).sum(1)


def make_critic(kind, x):
    if kind == "affine":
        return se.AffineCritic.fit(x, x.sin())
    if kind == "module":
        return nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 3)).to(x)
    return se.MLPCritic(3, kind).adopt(critics.Units.of(x, x.sin()))


@pytest.mark.parametrize("kind", [5, (5, 4), "affine", "module"], ids=str)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_operator_is_the_trace_of_the_jacobian(device, kind, mode):
    x = (torch.randn(12, 3, dtype=torch.float64) * torch.tensor([1, 0.1, 50]) + 3).to(device)
    critic = make_critic(kind, x)
    expected = by_jacobians(x, x.cos(), critic).detach()
    with mode():
        torch.testing.assert_close(se.stein_operator(x.clone(), torch.cos, critic), expected, rtol=1e-10, atol=1e-12)


def test_a_batch_of_critics_acts_one_by_one():
    batch, one, x = se.MLPCritic(3, (5, 4), batch=(4,)), se.MLPCritic(3, (5, 4)), torch.randn(4, 9, 3)
    one.load_state_dict({name: value[2] for name, value in batch.state_dict().items()})
    for got, expected in zip(batch.value_and_divergence(x), one.value_and_divergence(x[2]), strict=True):
        torch.testing.assert_close(got[2], expected)


def test_hutchinsons_trace_is_unbiased():
    x = torch.randn(1, 3)
    critic = make_critic("module", x)
    estimates = se.stein_operator(x.expand(20_000, 3), torch.neg, critic, trace="hutchinson")
    assert estimates.std() > 0
    assert (estimates.mean() - se.stein_operator(x, torch.neg, critic)).abs() < 4 * estimates.std() / 20_000**0.5


@pytest.mark.parametrize("kind", [5, (5, 4), "module"], ids=str)
def test_lsd_is_differentiable_in_the_points_the_model_and_the_critic(kind):
    x, mean = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((6, 3), 3))
    critic = make_critic(kind, x.detach())

    def estimate(x, mean, *_):
        return se.lsd(x, torch.distributions.Normal(mean, 2.0), critic, penalty=0.3)

    expected = by_jacobians(x, (mean - x) / 4, critic).mean() - 0.3 * critic(x).square().sum(1).mean()
    torch.testing.assert_close(estimate(x, mean), expected)
    assert torch.autograd.gradcheck(estimate, (x, mean, *critic.parameters()))


@pytest.mark.parametrize("penalty", [0.1, 1.0])
@pytest.mark.parametrize("hidden", [32, (16, 16)], ids=str)
@pytest.mark.exhaustive
def test_the_critic_approaches_the_score_difference(penalty, hidden):
    x, mean, variance = torch.randn(30_000, 2), torch.tensor([0.5, -0.3]), torch.tensor([2.0, 0.6])
    # Without validation, which picks the critic of best t and not that of the best objective.
    options = {"penalty": penalty, "hidden": hidden, "steps": 300, "batch_size": 1000, "split": (0.9, 0, 0.1)}
    critic = se.lsd_test(x, lambda x: (mean - x) / variance, **options).critic
    optimum = ((mean - x) / variance + x) / (2 * penalty)
    assert (critic(x) - optimum).norm() < 0.2 * optimum.norm()


def test_the_affine_critic_is_the_stated_ridge_estimate():
    x, s = torch.randn(2, 50, 3, dtype=torch.float64)
    centred, eye = x - x.mean(0), torch.eye(3, dtype=torch.float64)
    covariance = x.T.cov(correction=0)
    matrix = (covariance + 3 * x.T.cov().trace() / 3 * eye).inverse() @ (centred.T @ s / 50 + eye)
    torch.testing.assert_close(se.AffineCritic.fit(x, s)(x), centred @ matrix + s.mean(0))


@pytest.mark.parametrize("options", [{"steps": 20}, {"critic": "affine"}], ids=str)
@pytest.mark.exhaustive
def test_level(options):
    low, high = binom.interval(0.999, 200, 0.1)
    assert (
        low <= sum(se.lsd_test(torch.randn(400, 3), torch.neg, alpha=0.1, **options).reject for _ in range(200)) <= high
    )


@pytest.mark.parametrize("objective", ["mean", "ratio"])
@pytest.mark.exhaustive
def test_power_on_laplace_against_gaussian(device, objective):
    laplace = torch.distributions.Laplace(0.0, 0.5**0.5)
    results = [se.lsd_test(laplace.sample((2000, 3)).to(device), torch.neg, objective=objective) for _ in range(6)]
    assert sum(result.reject for result in results) >= 5


@pytest.mark.parametrize("critic", ["mlp", "affine"])
@pytest.mark.parametrize(("location", "scale"), [(1e6, 1.0), (0.0, 1e-9), (-1e12, 1e9)])
def test_location_and_scale_change_nothing(critic, location, scale):
    x = torch.randn(400, 3, dtype=torch.float64)
    s = 0.3 - x
    expected = se.lsd_test(x, s, critic=critic, steps=40, generator=seeded()).statistic
    got = se.lsd_test(x * scale + location, s / scale, critic=critic, steps=40, generator=seeded()).statistic
    assert got == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("critic", ["mlp", "affine"])
def test_a_narrow_coordinate_does_not_drown_a_wide_one(critic):
    z, scale = torch.randn(1500, 3), torch.tensor([1e-4, 1.0, 1e4])
    assert se.lsd_test(z * scale, (torch.tensor([0, 0, 1.0]) - z) / scale, critic=critic).pvalue < 1e-3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(mode):
    x = torch.randn(200, 2)
    expected = se.lsd_test(x, torch.neg, steps=10, generator=seeded()).statistic
    with mode():
        assert se.lsd_test(x.clone(), torch.neg, steps=10, generator=seeded()).statistic == expected


@pytest.mark.parametrize("trace", ["exact", "hutchinson"])
def test_the_users_model_critic_and_global_generator_are_untouched(trace):
    model = se.GaussBernRBM.random(3, 2)
    critic = nn.Sequential(nn.Linear(3, 16), nn.SiLU(), nn.Dropout(0.2), nn.Linear(16, 3))
    x, before = model.sample(500, burn_in=20) + 3, copy.deepcopy([model.state_dict(), critic.state_dict()])
    state = torch.get_rng_state()
    first, second = (se.lsd_test(x, model, critic=critic, trace=trace, steps=40, generator=seeded()) for _ in range(2))
    assert first.reject
    assert first.statistic == second.statistic
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close([model.state_dict(), critic.state_dict()], before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in [*model.parameters(), *critic.parameters()])
    assert critic.training


def test_the_result_holds_the_best_critic_and_the_curves():
    x = torch.randn(500, 2)
    result = se.lsd_test(x, 0.3 - x, steps=45, generator=seeded())
    _, validation, test = x[torch.randperm(500, generator=seeded())].split([300, 50, 150])
    t_at = [se.stein_identity_test(rows, 0.3 - rows, result.critic).statistic for rows in (validation, test)]
    assert t_at == pytest.approx([result.curves.validation_t.max().item(), result.statistic], rel=1e-4)
    assert result.pvalue == pytest.approx(norm.sf(result.statistic))
    assert (len(result.curves.objective), result.curves.validation_steps[-1]) == (45, 45)


def test_the_identity_test_is_two_sided():
    x = torch.randn(300, 2, dtype=torch.float64)
    values = (0.1 - x).sum(1)
    t = (300**0.5 * values.mean() / values.std()).item()
    for sign in 1, -1:
        result = se.stein_identity_test(x, 0.1 - x, lambda x, sign=sign: torch.full_like(x, sign))
        assert (result.statistic, result.pvalue) == pytest.approx((sign * t, 2 * norm.sf(abs(t))))


X = torch.randn(200, 2, generator=seeded())
ERRORS = {
    "too few points for the split: 50 give 30 for training, 5 for": lambda: se.lsd_test(X[:50], torch.neg),
    "add up to 1": lambda: se.lsd_test(X, -X, split=(80, 10, 10)),
    r"returned shape \(120, 1\)": lambda: se.lsd_test(X, -X, critic=nn.Linear(2, 1)),
    r"returned shape \(200,\)": lambda: se.stein_operator(X, -X, lambda x: x.sum(1)),
    "critic has d = 3": lambda: se.stein_operator(X, -X, se.MLPCritic(3)),
    "critic is torch.float32 on cpu, but x is torch.float64": lambda: se.lsd(X.double(), -X, nn.Linear(2, 2)),
    "differentiable torch operations": lambda: se.stein_operator(X, -X, lambda x: x.detach()),
    "no parameters to train": lambda: se.lsd_test(X, -X, critic=nn.Tanh()),
    "diverged": lambda: se.lsd_test(X, -X, learning_rate=1e20),
    "zero variance": lambda: se.lsd_test(torch.ones(200, 2), torch.neg),
    "zero variance on these points": lambda: se.stein_identity_test(X, -X, torch.zeros_like),
    "operator must be finite": lambda: se.stein_identity_test(X, -X, torch.log),
    "score must be finite, but has a NaN in row 0": lambda: se.lsd_test(X, X * torch.nan),
    "penalty must be positive": lambda: se.lsd_test(X, -X, penalty=0),
    "critic must be 'mlp', 'affine' or": lambda: se.lsd_test(X, -X, critic="linear"),
    "one or two layers": lambda: se.lsd_test(X, -X, hidden=(4, 4, 4)),
    "at least 10 points": lambda: se.stein_identity_test(X[:3], -X[:3], torch.sin),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()
