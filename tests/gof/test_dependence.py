"""The default bootstrap, and every other test, on rows that are not independent."""

import pickle
from functools import partial

import numpy as np
import oracle
import pytest
import torch
from scipy.stats import binom

import stein_ext as se
from stein_ext.dependence import Blocks
from stein_ext.gof import SCORE_TESTS


def normal(x, **known):
    return se.Draws(x, -x, **known)


def resampled(n=600, d=3):
    return torch.randn(n, d).double()[torch.randint(n, (n,))]


def weighted(n=600, d=2):
    x = 1.5 * (z := torch.randn(n, d).double()) + 0.3
    return normal(x, weights=((z * z - x * x).sum(1) / 2).exp())


def from_one_seed():
    z = oracle.ar1(400, 2, 0.6)
    return z + (torch.randn(4, 1, 2) - z[0]) * 0.6 ** torch.arange(400.0)[:, None]


def mirrored():
    return torch.cat([z := torch.randn(300, 3), -z])


def by_first_column(x):
    return x[x[:, 0].argsort()]


SAMPLES = {
    "a chain": (lambda: normal(oracle.ar1(1200, 2, 0.8)), "autocorrelation time"),
    "one slow column": (
        lambda: normal(torch.cat([torch.randn(1200, 15), oracle.ar1(1200, 1, 0.8)], 1)),
        "neighbouring",
    ),
    "alternating": (lambda: normal(oracle.ar1(800, 2, -0.8)), "neighbouring"),
    "resampled": (lambda: normal(resampled()), "copies"),
    "resampled and rounded": (lambda: normal(resampled(d=4).round(decimals=2)), "copies"),
    "weighted": (weighted, "weights"),
    "from one seed": (lambda: normal(from_one_seed()), "one seed"),
    "from one seed, end to end": (lambda: normal(from_one_seed().flatten(0, 1)), "400 apart"),
    "mirrored": (lambda: normal(mirrored()), "300 apart"),
    "short chains": (lambda: normal(oracle.ar1(6, 2, 0.95, (120,))), "moves as a whole"),
    "interleaved": (lambda: normal(oracle.ar1(30, 2, 0.8, (40,)).transpose(0, 1).flatten(0, 1)), "interleaved"),
    "emcee's axes": (lambda: normal(oracle.ar1(60, 2, 0.8, (16,)).transpose(0, 1)), "axes may be swapped"),
    "sorted": (lambda: normal(by_first_column(torch.randn(600, 3))), "sorted"),
}
TESTS = {name: partial(entry.run, **entry.options(critic="affine")) for name, entry in SCORE_TESTS.items()}
TESTS |= {"identity": partial(se.stein_identity_test, critic=torch.ones_like)}
every_sample, every_test = pytest.mark.parametrize("sample", SAMPLES), pytest.mark.parametrize("test", TESTS)


def with_a_shift(draws, shift):
    return se.Draws(draws, draws.score + shift)


@every_sample
def test_the_result_says_what_was_found_and_keeps_the_u_statistic(sample):
    draw, words = SAMPLES[sample]
    result = se.ksd_test(draws := draw())
    assert any(words in note for note in result.notes), result
    assert words in str(pickle.loads(pickle.dumps(result)))
    assert (result.inconclusive, result.warnings, result.n) == (False, (), len(draws.rows))
    pairs = torch.ones(result.n, result.n).double() if draws.weights is None else draws.weights.outer(draws.weights)
    u = oracle.radial_gram(result.kernel, draws.rows, draws.scores)
    oracle.assert_sum(result.statistic, u, pairs.fill_diagonal_(0) / pairs.sum(), draws.rows.dtype)
    assert se.ksd_test(with_a_shift(draws, 0.7)).reject


@every_sample
@pytest.mark.parametrize("test", [se.ksd_test, se.check])
@pytest.mark.exhaustive
def test_the_level(sample, test):
    results = [test(SAMPLES[sample][0](), alpha=0.1) for _ in range(80)]
    assert sum(each.pvalue <= 0.1 for each in results) <= binom.ppf(0.9995, 80, 0.1)
    if sample != "emcee's axes":  # which check asks to have put right
        assert (
            sum(
                getattr(each, "inconclusive", None) or getattr(each, "verdict", "") == "inconclusive"
                for each in results
            )
            <= 4
        )


@every_test
@pytest.mark.parametrize("sample", ["a chain", "resampled", "weighted", "from one seed"])
@pytest.mark.exhaustive
def test_the_level_of_the_other_tests(test, sample):
    trials = 15 if test == "fssd" else 50
    results = [TESTS[test](SAMPLES[sample][0](), alpha=0.1) for _ in range(trials)]
    assert sum(each.reject or each.inconclusive for each in results) <= binom.ppf(0.9995, trials, 0.1)


@every_test
@pytest.mark.parametrize("sample", ["a chain", "weighted"])
def test_every_test_sees_a_fault_in_such_rows(device, test, sample):
    draws = with_a_shift(SAMPLES[sample][0](), 2.0)._mapped(
        lambda each: each.to(device), ("rows", "_scores", "weights")
    )
    result = TESTS[test](draws)
    assert result.reject
    assert result.notes


@every_test
def test_a_chain_that_is_too_short_is_inconclusive(test):
    result = TESTS[test](normal(oracle.ar1(500, 3, 0.995)))
    assert (result.inconclusive, result.reject) == (True, False)
    assert "too short" in result.warnings[0]
    assert "inconclusive" in str(result).splitlines()[0]
    assert "no evidence" not in str(result)


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (lambda: normal(torch.randn(8, 2)[torch.randint(8, (500,))]), "so many copies"),
        (lambda: normal(torch.randn(500, 2), weights=(6 * torch.randn(500)).exp()), "uneven weights"),
        (lambda: normal(torch.randn(5, 2)), "cannot reject"),
    ],
)
def test_other_samples_that_are_worth_too_little(draw, words):
    result = se.ksd_test(draw())
    assert result.inconclusive
    assert words in result.warnings[0]


def test_a_draw_flips_whole_blocks_and_leaves_neighbours_as_they_are(target, dtype):
    x, kernel = oracle.ar1(200, 2, 0.8).to(dtype), se.IMQ(1.0)
    blocks, result = Blocks.of(normal(x)), target(se.ksd_test, x, -x, kernel)
    members = torch.nn.functional.one_hot(blocks.labels).double()
    sums = members.T @ oracle.gram(kernel, x, -x).tril(-1) @ members / (200 * 199 / 2)
    signs = torch.cartesian_prod(*[torch.tensor([1.0, -1.0]).double()] * result.blocks)
    possible = blocks.inflation * (signs @ sums.tril(-2) * signs).sum(1) + sums.triu(-1).sum()
    gaps = (result.null_distribution.cpu()[:, None] - possible).abs().amin(1)
    assert gaps.max() <= 10 * oracle.TOLERANCE[dtype] * sums.abs().sum()
    assert result.null_distribution.std().item() == pytest.approx(possible.std().item(), rel=0.2)


def test_weights():
    x, counts = torch.randn(300, 2).double(), torch.randint(3, (300,))
    same = partial(se.ksd_test, score=torch.neg, kernel=se.IMQ(1.0), n_resamples=99)
    plain, scaled = (same(x, weights=w, generator=torch.Generator()) for w in (None, torch.full((300,), 1e-30)))
    assert (plain.statistic, plain.pvalue) == (scaled.statistic, scaled.pvalue)
    x[counts == 0] = 1e6  # which have no say
    assert same(x, weights=counts).statistic == pytest.approx(se.ksd_squared(x, -x, se.IMQ(1.0), weights=counts).item())
    for weights, message in (
        (-counts, "must not be negative"),
        (0 * counts, "positive in at least 2"),
        (counts[1:], "row for each"),
    ):
        for test in se.ksd_test, se.check:
            with pytest.raises(ValueError, match=message):
                test(x, -x, weights=weights)
    with pytest.raises(ValueError, match="bootstrap='markov' cannot take"):
        same(x, weights=counts, bootstrap="markov")


def test_check_takes_weights_for_the_sample_that_they_make():
    draws = weighted(3000)
    assert se.check(draws, alpha=0.001).passed
    assert not se.check(draws.x, draws.score).passed
    first = se.check(draws.x, draws.score + torch.tensor([0.0, 0.3]), weights=draws.weights).findings[0]
    assert (first.name, first.kind, first.size) == ("x[1]", "location", pytest.approx(-0.3, abs=0.08))


def test_check_judges_chains_from_one_seed_as_one():
    report = se.check(normal(from_one_seed()), alpha=0.001)
    assert (report.verdict, [chain.draws for chain in report.chains]) == ("pass", [400] * 4)
    assert "one seed" in report.warnings[0]
    assert report.ess < 400


def test_check_passes_many_short_chains_unless_they_have_not_arrived():
    x = oracle.ar1(10, 3, 0.9, (512,))
    report = se.check(normal(x), alpha=0.001)
    assert (report.verdict, report.warnings) == ("pass", ())
    assert se.check(normal(x + 0.8 * 0.9 ** torch.arange(10.0)[:, None])).verdict == "fail"


def test_a_warm_up_that_blinds_the_test_is_no_pass():
    result = se.ksd_test(normal(oracle.ar1(1000, 3, 0.5) + 30 * 0.5 ** torch.arange(1000.0)[:, None]), alpha=0.002)
    assert result.inconclusive
    assert "warm-up" in result.warnings[0]


def test_a_frozen_chain_is_rejected():
    x = oracle.ar1(500, 2, 0.5, (4,))
    x[2] = torch.tensor([0.8, -0.5])
    assert se.ksd_test(x, -x).reject


INDEPENDENT = {
    "normal": torch.randn,
    "Cauchy": lambda n, d: torch.randn(n, d) / torch.randn(n, 1),
    "skewed and correlated": lambda n, d: (torch.randn(n, d) + 3 * torch.randn(n, 1)).exp(),
    "rounded": lambda n, d: torch.randn(n, d).round(decimals=1),
    "sparse": lambda n, d: torch.cat([torch.randn(n, 1), torch.randn(n, d) * (torch.rand(n, d) < 0.02)], 1),
}


@pytest.mark.parametrize("kind", INDEPENDENT)
def test_independent_rows_are_seldom_taken_for_anything_else(kind):
    shapes = [(15, 1), (60, 2), (400, 1), (400, 8), (3000, 2), (40, 600)] * 15
    samples = [se.Draws(x := INDEPENDENT[kind](*shape), -x / (1 + x.square())) for shape in shapes]
    assert sum(not Blocks.of(draws).are_rows_independent for draws in samples) <= 5
    assert all(Blocks.of(draws, margin=2).are_rows_independent for draws in samples)


@pytest.mark.parametrize(("rho", "n"), [(0.1, 20_000), (0.5, 5000), (0.95, 40_000)])
def test_the_longest_autocorrelation_time_errs_on_the_long_side(rho, n):
    x = 1e4 + oracle.ar1(n, 2, rho)
    assert 0.8 < Blocks.of(se.Draws(x, 1e4 - x)).time * (1 - rho) / (1 + rho) < 2


def test_relative_and_discrete_tests_allow_for_copies():
    x = torch.randn(200, 2).double()
    once, copied = (se.relative_ksd_test(rows, 0.3 - rows, -0.3 - rows, se.IMQ(1.0)) for rows in (x, x.repeat(9, 1)))
    assert copied.standard_error == pytest.approx(once.standard_error, rel=0.25)
    bits = np.random.default_rng(0).integers(2, size=(200, 20))
    assert "copies" in str(se.discrete_ksd_test(bits[torch.randint(200, (400,))], lambda x: 0 * x.sum(1)))
    assert "copies" not in str(se.discrete_ksd_test(bits[:, :5], lambda x: 0 * x.sum(1)))
