"""Real gloo processes on loopback give the single-process results."""

import multiprocessing
import os
import sys
import warnings
from datetime import timedelta

import oracle
import pytest
import torch
import torch.distributed as dist
from cases import COMPOSITES, burn_in, in_units

import stein_ext as se
from stein_ext.distributed import _blocks

RANKS, N = 4, 3300
SPLITS = {"even": [825] * 4, "uneven": [1, 0, 2000, 1299], "three": [0, 3001, 299], "two": [3300, 0], "one": [3300]}


def serve(rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), RANKS, rank)
    groups = {size: dist.new_group(range(RANKS - size, RANKS)) for size in range(1, RANKS)}
    warnings.simplefilter("error")
    for name, size, arguments, options in iter(pipe.recv, None):
        torch.manual_seed(rank - RANKS + size)
        try:
            pipe.send(getattr(se.distributed, name)(*arguments, group=groups.get(size), **options))
        except Exception as error:
            pipe.send(error)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """Calls a function with each rank's (arguments, options), and returns each rank's result or error."""
    context, store = multiprocessing.get_context("spawn"), tmp_path_factory.mktemp("gloo") / "store"
    pipes, ends = zip(*(context.Pipe() for _ in range(RANKS)), strict=True)
    workers = [context.Process(target=serve, args=(rank, store, end), daemon=True) for rank, end in enumerate(ends)]
    for worker in workers:
        worker.start()

    def call(name, calls):
        for pipe, (arguments, options) in zip(pipes[-len(calls) :], calls, strict=True):
            pipe.send((name, len(calls), arguments, options))
        assert all(pipe.poll(90) for pipe in pipes[-len(calls) :]), "a rank hangs"
        return [pipe.recv() for pipe in pipes[-len(calls) :]]

    yield call
    for pipe in pipes:
        pipe.send(None)
    for worker in workers:
        worker.join(10)
        worker.kill()


def shards(sizes, x, s, *kernel, weights=None, **options):
    parts = zip(x.split(sizes), s.split(sizes), weights.split(sizes) if weights is not None else sizes, strict=True)
    return [((a, b, *kernel), options | ({} if weights is None else {"weights": w})) for a, b, w in parts]


def the_same(results):
    assert not any(isinstance(result, Exception) for result in results), results
    assert len({str(result) for result in results}) == 1
    return results[0]


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.exhaustive
def test_discrepancies(on_ranks, split, dtype):
    (x, s), sizes, weights = oracle.sample(N, 2, dtype), SPLITS[split], torch.rand(N) ** 4
    kernel = se.IMQ(preconditioner=[1.0, 3.0])
    u, w = se.stein_gram(x.double(), s.double(), kernel.resolved(x)), torch.outer(weights, weights).double()
    root = the_same(on_ranks("ksd", shards(sizes, x, s, kernel, weights=weights)))
    assert root.dtype == dtype
    oracle.assert_sum(root.double() ** 2, u, w / w.sum(), dtype)
    w.fill_diagonal_(0)
    oracle.assert_sum(
        the_same(on_ranks("ksd_squared", shards(sizes, x, s, kernel, weights=weights))), u, w / w.sum(), dtype
    )
    unweighted = the_same(on_ranks("ksd_squared", shards(sizes, x, s, kernel, backend="torch")))
    oracle.assert_sum(unweighted, u, (1 - torch.eye(N).double()) / (N * (N - 1)), dtype)


@pytest.mark.parametrize("name", ["whitened", "nested", "linear", "radial", "mixed"])
@pytest.mark.exhaustive
def test_every_kind_of_kernel(on_ranks, name):
    (x, s), kernel, sizes = oracle.sample(N, 3), COMPOSITES[name], SPLITS["uneven"]
    torch.testing.assert_close(the_same(on_ranks("ksd", shards(sizes, x, s, kernel))), se.ksd(x, s, kernel))
    got = the_same(on_ranks("ksd_test", shards(sizes, x, s, kernel, n_resamples=9, alpha=0.5)))
    torch.manual_seed(0)
    torch.testing.assert_close(
        got.null_distribution, se.ksd_test(x, s, kernel, n_resamples=9, alpha=0.5).null_distribution
    )


@pytest.mark.parametrize("name", ["whitened", "linear", "burn-in"])
@pytest.mark.exhaustive
def test_the_sketch_is_that_of_one_process(on_ranks, name):
    (x, s), kernel, weights = oracle.sample(40_000, 3), COMPOSITES.get(name), torch.rand(40_000)
    x, s = burn_in(x, s) if name == "burn-in" else (x, s)
    got = the_same(on_ranks("approximate_ksd", shards([3, 0, 25_000, 14_997], x, s, kernel, weights=weights)))
    expected = se.approximate_ksd(x, s, kernel, weights=weights, generator=torch.Generator().manual_seed(0))
    assert got.error > 0
    assert (got.value.item(), got.error.item()) == pytest.approx(
        (expected.value.item(), expected.error.item()), 1e-6, 1e-9
    )


def test_a_small_or_bad_sketch(on_ranks):
    x, s = oracle.sample(500, 2)
    got = the_same(on_ranks("approximate_ksd", calls := shards([0, 200, 300], x, s)))
    assert (got.value.item(), got.error.item()) == pytest.approx((se.ksd(x, s).item(), 0), 1e-10)
    for rtol, cause in (0.1, "the ranks differ in rtol"), (0, "rtol must be"):
        calls[1] = calls[1][0], {"rtol": rtol}
        assert all(cause in str(error) for error in on_ranks("approximate_ksd", calls))


def test_the_default_is_whitened_as_on_one_process(on_ranks):
    x, s = in_units(*oracle.sample(17_000, 2))
    got = the_same(on_ranks("ksd_test", shards([9000, 8000], x, s, n_resamples=1, alpha=0.5)))
    expected = se.ksd_test(x, s, n_resamples=1, alpha=0.5)
    assert torch.equal(got.kernel.covariance, expected.kernel.covariance)
    assert (got.kernel.bandwidth, got.statistic) == pytest.approx(
        (expected.kernel.bandwidth, expected.statistic), 1e-10
    )


def assert_same_test(got, x, **options):
    torch.manual_seed(0)
    expected = se.ksd_test(x, -x, **options)
    assert (got.pvalue, got.kernel.bandwidth, got.n) == (expected.pvalue, expected.kernel.bandwidth, expected.n)
    assert (got.statistic, got.flip_probability) == pytest.approx((expected.statistic, expected.flip_probability))
    torch.testing.assert_close(got.null_distribution, expected.null_distribution, rtol=0, atol=1e-12)


@pytest.mark.parametrize("split", ["uneven", "three", "two"])
@pytest.mark.parametrize("bootstrap", ["rademacher", "multinomial", "markov"])
def test_the_test(on_ranks, split, bootstrap):
    x, options = oracle.ar1(N, 2, 0.8 * (bootstrap == "markov")), {"bootstrap": bootstrap, "n_resamples": 49}
    assert_same_test(the_same(on_ranks("ksd_test", shards(SPLITS[split], x, -x, **options))), x, **options)


def test_whole_chains_and_a_model(on_ranks):
    x, options = oracle.ar1(700, 2, 0.5, (3,)), {"bootstrap": "markov", "n_resamples": 49}
    calls = [((part, torch.neg), options) for part in (x[:2], [], x[2:])]
    assert_same_test(the_same(on_ranks("ksd_test", calls)), x, **options)


@pytest.mark.parametrize("name", ["ksd", "ksd_test"])
def test_a_nan_on_one_rank_raises_on_all(on_ranks, name):
    x, s = oracle.sample(N, 2)
    s[1700, 1] = torch.nan
    errors = on_ranks(name, shards(SPLITS["even"], x, s))
    assert all(isinstance(error, ValueError) and "NaN in row 50" in str(error) for error in errors)
    assert "on rank 2" in str(errors[0])


def test_an_overflow_in_one_block_raises_on_all(on_ranks):
    x, s = oracle.sample(N, 2)
    s[:2] = 1e200
    assert all(isinstance(error, OverflowError) for error in on_ranks("ksd", shards(SPLITS["even"], x, s)))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (((torch.ones(3, 5), torch.neg, se.RBF(1.0)), {}), "x's columns: 2 on rank 0, but 5 on rank 1"),
        (((torch.ones(3, 2).double(), torch.neg, se.RBF(1.0)), {}), "dtype"),
        (((torch.ones(3, 2), torch.neg, se.RBF(2.0)), {}), "bandwidth"),
        (((torch.ones(3, 2), torch.neg, se.RBF(1.0)), {"weights": [1, 1, 1]}), "weights"),
        (((torch.ones(3, 2), torch.neg, se.RBF(1.0)), {"statistic": "w"}), "statistic must be"),
    ],
)
def test_ranks_that_disagree(on_ranks, other, message):
    errors = on_ranks("ksd_squared", [((torch.ones(3, 2), torch.neg, se.RBF(1.0)), {}), other])
    assert all(isinstance(error, ValueError) and message in str(error) for error in errors)


def test_no_rows_and_no_group(on_ranks):
    assert all("empty on every rank" in str(error) for error in on_ranks("ksd", [(([], []), {})] * 2))
    with pytest.raises(RuntimeError, match="init_process_group"):
        se.distributed.ksd([0.0], [0.0])


@pytest.mark.parametrize("ranks", range(1, 10))
@pytest.mark.parametrize("n", [1, 767, 1200, 5000, 10**6 + 1])
def test_the_schedule_covers_the_triangle_evenly(n, ranks):
    def pairs(block):
        return len(block.rows) * ((len(block.rows) - 1) / 2 if block.columns is None else len(block.columns))

    steps = _blocks.schedule(n, ranks)
    work = [sum(map(pairs, blocks)) for blocks in zip(*steps, strict=True)]
    assert sum(work) == n * (n - 1) / 2
    assert n < 10**6 or max(work) < 1.02 * min(work)
