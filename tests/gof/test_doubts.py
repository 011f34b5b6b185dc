"""A verdict that should be doubted says so, in a warning and in the printed result. Clean input is left alone."""

import inspect
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import oracle
import pytest
import torch
from torch import nn

import stein_ext as se
from stein_ext.gof import SCORE_TESTS

RESAMPLING = [name for name, entry in SCORE_TESTS.items() if entry.takes("n_resamples") and entry.takes("kernel")]
plain = partial(se.ksd_test, bootstrap="rademacher", n_resamples=99)
markov = partial(se.ksd_test, bootstrap="markov", n_resamples=99)


@pytest.mark.parametrize("name", RESAMPLING)
def test_the_draws_can_reach_the_level(name):
    test, x = SCORE_TESTS[name].run, torch.randn(200, 2)
    assert test(x, 5 - x, alpha=5e-4).reject
    assert len(test(x, -x, alpha=0.01).null_distribution) == inspect.signature(test).parameters["n_resamples"].default
    for options in {"n_resamples": 10}, {"n_resamples": 1000, "alpha": 5e-4}:
        with pytest.raises(ValueError, match="can never reject"):
            test(x, -x, **options)
    with pytest.raises(ValueError, match="alpha=1e-12 needs over"):
        test(x, -x, alpha=1e-12)


def by_steps(walkers):
    return oracle.ar1(60, 2, 0.8, (walkers,)).transpose(0, 1)


def resampled(n, d):
    return torch.randn(n, d)[torch.randint(n, (n,))]


DOUBTFUL = {
    "alternating": (plain, lambda: oracle.ar1(500, 3, -0.9), "neighbouring rows"),
    "weak but wide": (plain, lambda: oracle.ar1(200, 50, 0.2), "neighbouring rows"),
    "one column": (plain, lambda: torch.cat([torch.randn(300, 40), oracle.ar1(300, 1, 0.9)], 1), "leave it at auto"),
    "resampled": (plain, lambda: resampled(300, 4), "repeated"),
    "resampled, as a chain": (markov, lambda: resampled(300, 4), "repeated"),
    "interleaved": (plain, lambda: by_steps(8).flatten(0, 1), "8 apart"),
    "interleaved, as a chain": (markov, lambda: by_steps(8).flatten(0, 1), "8 chains were interleaved"),
    "emcee's axes": (markov, lambda: by_steps(16), "axes may be swapped"),
    "few, multinomial": (partial(se.ksd_test, bootstrap="multinomial"), lambda: torch.randn(10, 2), "too often"),
    "native, linear": (
        partial(se.linear_ksd_test, backend="native"),
        lambda: torch.randn(99, 2),
        "cannot use the native",
    ),
    "native, FSSD": (partial(se.fssd_test, backend="native"), lambda: torch.randn(99, 2), "cannot use the native"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", DOUBTFUL)
def test_doubts_stand_in_the_result(case):
    test, draw, words = DOUBTFUL[case]
    for _ in range(3):
        with pytest.warns(Warning, match=words):
            test(x := draw(), -x)
    result = test(x, -x)  # though the warning itself is now ignored
    assert words in str(pickle.loads(pickle.dumps(result)))
    assert any(words in message for message in result.warnings)


@pytest.mark.filterwarnings("ignore::stein_ext.AutocorrelationWarning")
@pytest.mark.parametrize("test", [markov, se.ksd_test])
def test_the_level_on_a_chain_that_oscillates(test):
    z, turn = torch.randn(500, 200, 2, dtype=torch.complex64), 0.98 * complex(math.cos(math.pi / 6), 0.5)
    for t in range(1, 500):
        z[t] = turn * z[t - 1] + (1 - 0.98**2) ** 0.5 * z[t]
    assert sum(test(x, -x).reject for x in 2**0.5 * z.real.transpose(0, 1)) <= 20  # 5% exceeds this once in 800


def test_a_frozen_chain_is_named_and_rejected():
    x = oracle.ar1(500, 2, 0.5, (4,))
    x[2] = torch.tensor([0.8, -0.5])
    with pytest.warns(se.AutocorrelationWarning, match="chain 2 .* stood still") as caught:
        assert markov(x, -x).reject
    assert not any("for longer" in str(each.message) for each in caught)


def test_dropout_in_threads_repeats_and_spares_the_global_generator():
    x, critic = torch.randn(200, 2), nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 2))
    state = torch.get_rng_state()

    def run(seed):
        return se.lsd_test(x, -x, critic=critic, steps=20, generator=torch.Generator().manual_seed(seed)).statistic

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, [0, 1, 2] * 2)) == [run(seed) for seed in range(3)] * 2
    assert torch.equal(state, torch.get_rng_state())


def test_huge_critics_are_refused_at_once():
    x = torch.randn(100, 100_000)
    with pytest.raises(ValueError, match="an affine critic in 100,000 dimensions needs"):
        se.lsd_test(x, -x, critic="affine")
    with pytest.raises(ValueError, match="hidden=1000000000 needs"):
        se.lsd_test(x[:, :2], torch.neg, hidden=10**9)
    with pytest.raises(ValueError, match="a critic with hidden"):
        se.MLPCritic(2, (10**6, 10**6))
