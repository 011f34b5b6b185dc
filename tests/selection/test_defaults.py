"""At their defaults, selections and weights are no worse than the rows that they come from."""

import pytest
import torch
from cases import CHAINS, in_units, kernel_arguments
from torch import distributions

import stein_ext as se
from stein_ext._pairs import Pairs
from stein_ext._util.run import Run
from stein_ext.regions import Modes


def by_thin(x, score, **options):
    return se.thin(x, score, 50, **options), torch.full((50,), 1 / 50)


METHODS = {
    "thin": by_thin,
    "thin, with swaps": lambda x, score: by_thin(x, score, passes=1),
    "compress": lambda x, score: se.compress(x, score, 50),
    "compress equally": lambda x, score: se.compress(x, score, 50, weights="equal"),
    "weights": lambda x, score: (slice(None), se.stein_weights(x, score)),
}
every_method = pytest.mark.parametrize("method", METHODS)


def mean_by(method, x, score, values):
    rows, weights = METHODS[method](x, score)
    return weights.double() @ values[rows].double()


def two_modes(n, d, gap=8.0):
    z, is_light = torch.randn(n, d).double(), torch.arange(n)[torch.randperm(n)] < n // 5
    x = z + gap * is_light[:, None] * torch.eye(d)[0]
    return x, gap * (gap * x[:, :1] - gap**2 / 2 - 1.3863).sigmoid() * torch.eye(d)[0] - x, is_light


@every_method
@pytest.mark.parametrize("correlation", [0, 0.9])
@pytest.mark.exhaustive
def test_the_spread_is_kept(method, correlation):
    x, score = in_units(z := torch.randn(600, 30).double(), -z, correlation)
    standard = x / torch.logspace(-3, 3, 30)
    assert mean_by(method, x, score, standard).square().mean().sqrt() < 0.07
    assert mean_by(method, x, score, standard.square()).mean() == pytest.approx(1, abs=0.06)


@every_method
@pytest.mark.parametrize("gap", [4.5, 30])
@pytest.mark.exhaustive
def test_the_modes_keep_their_shares(method, gap):
    x, score, is_light = two_modes(600, 3, gap)
    assert mean_by(method, *in_units(x, score), is_light) == pytest.approx(0.2, abs=0.035)


@every_method
def test_bounds_that_are_stated_or_only_seen(method):
    x = torch.empty(600).exponential_()
    for score in distributions.Exponential(1.0), -torch.ones(600):
        assert mean_by(method, x, score, x) == pytest.approx(1, abs=0.08)


@every_method
@pytest.mark.exhaustive
def test_a_bias_is_still_removed_and_a_burn_in_is_no_mode(method):
    x = 0.4 + 1.2 * torch.randn(700, 2).double()
    x[:100] = 12 + 0.2 * torch.randn(100, 2)
    assert mean_by(method, x, -x, x).abs().max() < 0.08
    assert mean_by(method, x, -x, x.square()).tolist() == pytest.approx([1, 1], abs=0.15)


def test_importance_weights_give_the_shares():
    x, score, is_light = two_modes(600, 2)
    chosen = se.thin(se.Draws(x, score, weights=1 + 3.0 * is_light), m=50)
    assert is_light[chosen].sum() == 25


def test_modes_are_found_along_any_direction_and_only_where_they_are():
    centres, labels = 12 * torch.randn(4, 6).double(), torch.multinomial(torch.tensor([4.0, 3, 2, 1]), 1000, True)
    x, score = in_units((z := torch.randn(1000, 6).double()) + centres[labels], -z)
    found = Modes.of(se.Draws(x, score))
    assert len(torch.stack([labels, found.labels], 1).unique(dim=0)) == len(found.shares) == 4
    skewed, heavy = torch.empty(1000, 3).exponential_().log(), distributions.StudentT(3.0).sample((1000, 3))
    for rows, scores in (z, -z), (skewed, 1 - skewed.exp()), (heavy, -4 * heavy / (3 + heavy**2)):
        assert Modes.of(se.Draws(rows, scores)) is None


def test_thinning_with_features_is_greedy(target):
    x, features, kernel = torch.randn(300, 2).double(), torch.randn(3, 300).double(), se.IMQ(1.0)
    u, expected = se.stein_gram(x, -x, kernel) + features.T @ features, []
    for _ in range(12):
        expected.append(int((u.diagonal() + 2 * u[expected].sum(0)).argmin()))
    got = target(lambda x, features, backend: Pairs(x, -x, kernel, Run(backend)).thin(12, None, features), x, features)
    assert got.tolist() == expected


def test_under_a_transform_thin_is_as_in_eager_mode_or_refuses():
    x, score = in_units(z := torch.randn(200, 3).double(), -z)
    assert torch.equal(
        torch.compile(lambda *given: se.thin(*given, 9), backend="eager")(x, score), se.thin(x, score, 9)
    )
    with pytest.raises(ValueError, match="name a kernel"):
        torch.vmap(lambda *given: se.thin(*given, 9))(x[None], score[None])
    named = torch.vmap(lambda *given: se.thin(*given, 9, se.IMQ()))(x[None], score[None])
    assert torch.equal(
        named[0], torch.ops.stein_ext.thin(x[None], score[None], 9, *kernel_arguments(se.IMQ(), x, "auto"))[0]
    )


@pytest.mark.skipif(not CHAINS.exists(), reason="the Goodwin chain is not part of the project")
def test_a_real_burn_in_is_thinned_away():
    x, score = (se.read_text(CHAINS / "goodwin" / name) for name in ("theta.csv", "grad.csv"))
    chosen, late = x[se.thin(x, score, 50)], x[10_000:]
    assert ((chosen - late.mean(0)) / late.std(0)).abs().max() < 5
    assert (chosen.std(0) / late.std(0)).tolist() == pytest.approx([1] * 4, abs=0.25)
