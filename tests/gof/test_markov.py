"""The Markov bootstrap, and the windows of the triangle that it runs on."""

import oracle
import pytest
import torch
from cases import kernel_arguments, random_multipliers

import stein_ext as se
from stein_ext._backends import launcher
from stein_ext._pairs import Pairs
from stein_ext._util import random as _random
from stein_ext._util.run import Run
from stein_ext._util.windows import Window
from stein_ext.gof._resampling import multipliers as _multipliers
from stein_ext.gof._resampling.autocorrelation import integrated_time

CPU = torch.device("cpu")


def assert_window(target, dtype, n, window):
    (x, s), kernel, rows = oracle.sample(n, 2, dtype), se.IMQ(2.0), torch.arange(n)
    lags = rows[:, None] - rows
    inside = (rows[:, None] >= window.first_row) & (rows < window.columns)
    u = oracle.gram(kernel, x, s) * (inside & (lags >= window.least_lag) & (lags <= window.most_lag))
    arguments = kernel_arguments(kernel, x, "auto")
    lower = target(torch.ops.stein_ext.row_sums, x[None], s[None], None, *arguments, window=window)[0, 0]
    assert ((lower - u.sum(1)).abs() <= oracle.TOLERANCE[dtype] * (u.abs().sum(1) + 1)).all()
    for kind in "signs", "counts":
        packed = random_multipliers(kind, n, 3)
        w = oracle.unpack(packed, n)
        got = target(lambda w, *values, backend: Pairs(*values, Run(backend)).forms(w, window), packed, x, s, kernel)
        assert (
            (got - 2 * (u @ w * w).sum(0)).abs() <= 2 * oracle.TOLERANCE[dtype] * (u.abs() @ w.abs() * w.abs()).sum(0)
        ).all()


@pytest.mark.parametrize(
    "window",
    [Window(most_lag=1), Window(most_lag=130), Window(least_lag=70), Window(0, 201, 3, 64), Window(least_lag=999)],
    ids=str,
)
def test_windows(target, dtype, window):
    assert_window(target, dtype, 333, window)


def test_a_window_of_later_rows(target):
    assert_window(target, torch.float32, 850, Window(768, 70))


@pytest.mark.large
@pytest.mark.parametrize("window", [Window(most_lag=20), Window(768, 1500, 100, 900)], ids=str)
def test_windows_over_many_launches(target, monkeypatch, window):
    monkeypatch.setattr(launcher, "_CPU_THREAD_WORK", 1e7)
    monkeypatch.setattr(launcher, "_GPU_WORK", 2e7)
    assert_window(target, torch.float32, 1700, window)


@pytest.mark.parametrize(
    "window", [[1, 9, 1, 9], [0, 9, 0, 9], [0, 9, 5, 4], [0, -1, 1, 9], [0, 9, 1], [0, 9, 1, 2**62]]
)
def test_a_bad_window_is_refused(window):
    x = torch.randn(1, 9, 2)
    with pytest.raises(ValueError, match="window must"):
        torch.ops.stein_ext.row_sums(x, x, None, *kernel_arguments(se.RBF(1.0), x, "auto"), window=window)


@pytest.mark.parametrize("probability", [0.01, 0.5])
def test_signs_flip_at_the_stated_rate_and_chains_start_afresh(device, probability):
    packed = _multipliers.markov_signs(3, range(300), 4000, torch.device(device), probability, [100] * 3).cpu()
    w = oracle.unpack(packed, 300)
    assert (w[:, 0] == 1).all()
    assert (w[0] == 1).all()
    flips = (w[1:, 1:] != w[:-1, 1:]).double()
    expected = torch.full((299,), probability).double().index_fill_(0, torch.tensor([99, 199]), 0.5)
    deviations = (flips - expected[:, None]) / (expected * (1 - expected)).sqrt()[:, None]
    assert deviations.mean(1).abs().max() < 5 / 4000**0.5
    assert deviations.mean().abs() < 4 / flips.numel() ** 0.5
    assert (deviations[1:] * deviations[:-1]).mean().abs() < 4 / flips.numel() ** 0.5


@pytest.mark.parametrize(
    "draw",
    [
        lambda rows: _multipliers.rademacher_signs(5, rows, 30, CPU),
        lambda rows: _multipliers.markov_signs(5, rows, 30, CPU, 0.1, [70] * 3),
        lambda rows: _multipliers.multinomial_counts(5, rows, 30, CPU, 210),
    ],
)
def test_multipliers_do_not_depend_on_how_the_rows_are_cut(draw, monkeypatch):
    whole = oracle.unpack(draw(range(210)), 210)
    monkeypatch.setattr(_multipliers, "_chunk", lambda _: 8)
    assert torch.equal(oracle.unpack(draw(range(96, 170)), 74), whole[96:170])


def test_draws_resample_the_distant_pairs_alone(target, dtype):
    chains = oracle.ar1(60, 2, 0, (2,)).to(dtype)
    options = {
        "bootstrap": "markov",
        "flip_probability": 0.1,
        "n_resamples": 9,
        "alpha": 0.5,
        "generator": torch.Generator(),
    }
    result = target(se.ksd_test, chains, -chains, se.IMQ(1.0), **options)
    w = oracle.unpack(
        _multipliers.markov_signs(_random.draw_seed(torch.Generator()), range(120), 9, CPU, 0.1, [60, 60]), 120
    )
    x = chains.flatten(0, 1)
    u = oracle.gram(se.IMQ(1.0), x, -x).tril(-1) / (120 * 119 / 2)
    far = u.tril(-1 - int(torch.tensor(2 * result.autocorrelation_time).ceil()))
    got = torch.cat([torch.tensor([result.statistic], dtype=torch.float64), result.null_distribution.cpu()])
    assert ((got - (far @ w * w).sum(0) - (u - far).sum()).abs() <= oracle.TOLERANCE[dtype] * u.abs().sum()).all()
    assert (result.flip_probability, result.n) == (0.1, 120)
    assert "probability 0.1" in str(result)


@pytest.mark.parametrize(("rho", "expected"), [(0, 1), (0.5, 3), (0.9, 19)])
def test_the_autocorrelation_time(rho, expected):
    assert integrated_time(1e5 + 1e-3 * oracle.ar1(50_000, 1, rho, (4,))[..., 0]) == pytest.approx(expected, rel=0.1)


@pytest.mark.exhaustive
def test_level_and_power_on_chains():
    def rejections(shift, trials):
        chains = oracle.ar1(1000, 3, 0.8, (trials,)).float()
        return sum(se.ksd_test(x, shift - x, bootstrap="markov", n_resamples=199).reject for x in chains)

    assert rejections(0, 200) <= 20  # a level of 5% exceeds this once in 800 runs
    assert rejections(0.5, 20) >= 18


def test_a_model_scores_several_chains():
    chains, model = oracle.ar1(200, 2, 0.5, (3,)), torch.distributions.Normal(0.0, 1.0)
    statistic = se.ksd_test(chains, model, bootstrap="markov", n_resamples=9, alpha=0.5).statistic
    assert statistic == pytest.approx(se.ksd_squared(chains.flatten(0, 1), model).item(), rel=1e-9)


@pytest.mark.parametrize("stuck", [False, True])
def test_chains_too_short_for_their_autocorrelation_are_inconclusive(stuck):
    x = oracle.ar1(300, 2, 0 if stuck else 0.99, (2,)) + stuck * torch.tensor([-3, 3])[:, None, None]
    with pytest.warns(se.AutocorrelationWarning, match="too short"):
        assert se.ksd_test(x, -x, bootstrap="markov").inconclusive


@pytest.mark.parametrize("test", [se.ksd_test, se.nystrom_ksd_test, se.aggregated_ksd_test])
def test_the_rademacher_bootstrap_warns_on_a_chain(test):
    x = oracle.ar1(300, 2, 0.7)
    with pytest.warns(se.AutocorrelationWarning, match="leave it at auto") as caught:
        test(x, -x, bootstrap="rademacher")
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bootstrap": "rademacher", "flip_probability": 0.1}, "belongs to bootstrap='markov'"),
        ({"bootstrap": "markov", "flip_probability": 0.6}, "at most 0.5"),
        ({"bootstrap": "markov", "flip_probability": 0}, "above 0"),
    ],
)
def test_bad_options(options, message):
    x = torch.randn(2, 50, 2)
    with pytest.raises(ValueError, match=message):
        se.ksd_test(x, -x, **options)


@pytest.mark.parametrize("test", [se.aggregated_ksd_test, se.nystrom_ksd_test])
@pytest.mark.exhaustive
def test_the_other_tests_on_chains(test):
    def results(shift, trials):
        return [test(x, shift - x, bootstrap="markov", n_resamples=99) for x in oracle.ar1(300, 3, 0.8, (trials, 3))]

    assert sum(result.reject for result in results(0, 150)) <= 17  # a level of 5% exceeds this once in 2,000 runs
    wrong = results(0.5, 20)
    assert sum(result.reject for result in wrong) >= 17
    assert wrong[0].autocorrelation_time > 4
    with pytest.raises(ValueError, match="bootstrap must be one of 'auto', 'rademacher', 'markov'"):
        test(torch.randn(9, 2), torch.neg, bootstrap="multinomial")
