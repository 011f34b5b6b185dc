"""The tests beyond `ksd_test`."""

import oracle
import pytest
import torch

import stein_ext as se
from stein_ext._util import random as _random
from stein_ext.dependence import Blocks
from stein_ext.gof import SCORE_TESTS, _streaming
from stein_ext.gof._resampling import multipliers as _multipliers

FAMILY = [name for name, entry in SCORE_TESTS.items() if entry.takes("kernel")]
every_test = pytest.mark.parametrize("entry", [SCORE_TESTS[name] for name in FAMILY], ids=FAMILY)


def default_signs(n, draws):
    return oracle.unpack(
        _multipliers.rademacher_signs(_random.draw_seed(torch.Generator()), range(n), draws, torch.device("cpu")), n
    )


def all_values(result):
    return torch.cat([torch.tensor([result.statistic], dtype=torch.float64), result.null_distribution.cpu()])


@pytest.mark.large
@pytest.mark.parametrize("band", [1, 37, 800, 5000])
def test_incomplete_statistic_and_draws(target, monkeypatch, band):
    monkeypatch.setattr(_streaming, "_SCRATCH_BYTES", 1)
    (x, s), kernel = oracle.sample(1700, 2), se.IMQ(1.0)
    result = target(
        se.incomplete_ksd_test, x, s, kernel, subdiagonals=band, n_resamples=4, alpha=0.5, generator=torch.Generator()
    )
    pairs, w = torch.ones(1700, 1700).tril(-1).triu(-band), default_signs(1700, 4)
    torch.testing.assert_close(all_values(result), ((oracle.gram(kernel, x, s) * pairs) @ w * w).sum(0) / pairs.sum())


@pytest.mark.large
def test_nystrom_statistic_and_draws(target, monkeypatch):
    monkeypatch.setattr(_streaming, "_SCRATCH_BYTES", 1)
    (x, s), kernel, rows = oracle.sample(1700, 3), se.IMQ(1.0), list(range(0, 1700, 90))
    result = target(
        se.nystrom_ksd_test,
        x,
        s,
        kernel,
        landmarks=rows,
        n_resamples=4,
        alpha=0.5,
        bootstrap="rademacher",
        generator=torch.Generator(),
    )
    block = oracle.gram(kernel, x, s, x[rows], s[rows])
    beta = block.T @ default_signs(1700, 4) / 1700
    torch.testing.assert_close(all_values(result), (torch.linalg.solve(block[rows], beta) * beta).sum(0))
    by_blocks = target(se.nystrom_ksd_test, x, s, kernel, landmarks=rows, n_resamples=20_000)
    sums = Blocks.of(se.Draws(x, s)).sums(block) / 1700
    assert by_blocks.statistic == pytest.approx(result.statistic, rel=1e-7)
    assert by_blocks.null_distribution.mean().item() == pytest.approx(
        (sums @ torch.linalg.solve(block[rows], sums.T)).trace().item(), rel=0.05
    )


@pytest.mark.parametrize(("n", "d"), [(20, 9), (3000, 70)], ids=["few points", "many chunks"])
def test_fssd_statistic_and_null(device, n, d):
    (x, s), at, kernel = oracle.sample(n, d), torch.randn(4, d).double(), se.IMQ(3.0, preconditioner=torch.rand(d) + 1)
    result = se.fssd_test(x.to(device), s.to(device), kernel, locations=at.to(device), n_resamples=20_000)
    tau = sum(oracle.witness_terms(kernel, x, s, at)).detach().transpose(0, 1).flatten(1) / (4 * d) ** 0.5
    assert result.statistic == pytest.approx((tau @ tau.T).fill_diagonal_(0).sum().item() / (n - 1), rel=1e-9)
    variance = 2 * tau.T.cov(correction=0).square().sum().item()
    assert result.null_distribution.var().item() == pytest.approx(variance, rel=0.1)


def test_fssd_locations_show_where_the_model_is_wrong():
    x = torch.randn(4000, 2)
    x[:300] = 0.3 * x[:300] + torch.tensor([1.5, -1.5])
    x = x[torch.randperm(4000)]
    with torch.inference_mode():
        result = se.fssd_test(x.clone(), torch.neg, se.RBF(0.7))
    assert result.reject
    assert (result.locations[0] - torch.tensor([1.5, -1.5])).norm() < 1


def test_aggregation_of_one_bandwidth_is_the_single_test():
    x = torch.randn(200, 2)
    one = se.aggregated_ksd_test(x, 0.1 - x, bandwidths=[1.5], generator=torch.Generator())
    assert one.pvalue == se.ksd_test(x, 0.1 - x, se.IMQ(1.5), generator=torch.Generator()).pvalue
    many = se.aggregated_ksd_test(x, 0.1 - x)
    best = min(many.singles, key=lambda single: single.pvalue)
    assert best.pvalue <= many.pvalue <= len(many.singles) * best.pvalue
    assert many.kernel is best.kernel


@every_test
@pytest.mark.exhaustive
def test_level_and_power(entry):
    test, options = entry.run, entry.options(n_resamples=99, optimise=False)
    null = torch.tensor([test(x, -x, **options).pvalue for x in torch.randn(200, 150, 2)])
    assert (null <= 0.1).sum() <= 34  # a level of 10% exceeds this once in 1,000 runs
    assert 0.42 < null.mean() < 0.58
    assert all(test(x, 1 - x).reject for x in torch.randn(3, 400, 2))


@pytest.mark.exhaustive
def test_fssd_level_at_its_defaults():
    skewed = torch.empty(100, 300, 2).exponential_().log()
    null = torch.tensor([se.fssd_test(x, 1 - x.exp()).pvalue for x in skewed])
    assert (null <= 0.1).sum() <= 20  # a level of 10% exceeds this once in 1,000 runs
    assert 0.4 < null.mean() < 0.6


@pytest.mark.parametrize("name", ["ksd", "aggregated", "nystrom", "incomplete", "fssd", "lsd"])
@pytest.mark.exhaustive
def test_power_where_the_first_two_moments_are_right(name):
    samples = torch.distributions.Laplace(0.0, 0.5**0.5).sample((10, 3000, 3))
    assert sum(SCORE_TESTS[name].run(x, -x).reject for x in samples) >= 8


def test_the_linear_tests_power_on_a_wrong_scale():
    assert sum(se.linear_ksd_test(x, -x / 2).reject for x in torch.randn(10, 100_000, 3)) >= 8


@every_test
def test_units_do_not_matter_and_the_generator_is_obeyed(device, entry):
    x = torch.randn(200, 2, dtype=torch.float64, device=device)
    state = torch.get_rng_state()
    first, second = (
        entry.run(x * unit + 50 * unit, (0.1 - x) / unit, **entry.options(generator=torch.Generator()))
        for unit in (1, 1e-6)
    )
    assert first.pvalue == pytest.approx(second.pvalue, abs=0.002)
    assert torch.equal(state, torch.get_rng_state())
    assert first.method in str(first)


@every_test
def test_bad_input(entry):
    test, x = entry.run, torch.randn(100, 2)
    with pytest.raises(ValueError, match="score must be finite, but has a NaN in row 77"):
        test(x, x.index_fill(0, torch.tensor(77), torch.nan))
    with pytest.raises(ValueError, match="needs at least"):
        test(x[:1], x[:1], se.IMQ(1.0))
    with pytest.raises(ValueError, match="alpha"):
        test(x, -x, alpha=1)


@pytest.mark.parametrize(
    ("test", "options", "message"),
    [
        (se.incomplete_ksd_test, {"subdiagonals": 0}, "subdiagonals must be at least 1"),
        (se.nystrom_ksd_test, {"landmarks": [0, 40]}, "rows from 0 to 39"),
        (se.nystrom_ksd_test, {"landmarks": []}, "non-empty"),
        (se.nystrom_ksd_test, {"n_resamples": 10**12}, "GB"),
        (se.fssd_test, {}, "too few points to optimise"),
        (se.fssd_test, {"locations": [[1e3, 1e3]], "kernel": se.RBF(1.0)}, "no variance"),
        (se.linear_ksd_test, {"kernel": se.RBF(1e-6)}, "zero on every pair"),
        (se.aggregated_ksd_test, {"bandwidths": [1.0, -1.0]}, "bandwidth must be positive"),
    ],
)
def test_bad_options(test, options, message):
    with pytest.raises(ValueError, match=message):
        test(torch.randn(40, 2), torch.neg, **options)
