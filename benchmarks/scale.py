"""The CPU at full size: python benchmarks/scale.py [GROUP ...]. Memory is the peak beyond the inputs."""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch
import torch.distributed as dist
from timing import best_times, sample

import stein_ext as se


def _megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1024


def _measure(call: Callable[..., object], n: int, d: int) -> str:
    x, s, _ = sample(n, d)
    call(x[:1000], s[:1000])
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = _megabytes("VmRSS:"), time.perf_counter()
    call(x, s)
    return f"n={n} d={d}: {time.perf_counter() - start:.2f} s, {_megabytes('VmHWM:') - before:.0f} MB"


def once(name: str, call: Callable[..., object], n: int, d: int) -> str:
    with multiprocessing.get_context("spawn").Pool(1) as fresh:
        return f"{name} {fresh.apply(_measure, (call, n, d))}"


def million() -> Iterator[str]:
    for n, d in (125_000, 10), (125_000, 50), (250_000, 10), (10**6, 10):
        yield once("ksd rbf", partial(se.ksd, kernel=se.RBF(), progress=False), n, d)


def rounding(n: int = 200_000) -> Iterator[str]:
    for d in 10, 50:
        x = torch.randn(n, d)
        kernel = se.IMQ().resolved(x)
        single, double = (se.ksd_squared(z, -z, kernel, progress=False).item() for z in (x, x.double()))
        u = se.stein_gram(x[:3000], -x[:3000], kernel, y=x[3000:6000], score_y=-x[3000:6000]).double()
        deviation = (2 * u.square().mean() / (n * (n - 1))).sqrt()
        yield f"imq n={n} d={d}: the float32 error is {abs(single - double) / deviation:.1e} null deviations"


def tests() -> Iterator[str]:
    yield once("linear_ksd_test", se.linear_ksd_test, 10**7, 10)
    for test, n in (se.incomplete_ksd_test, 10**7), (se.nystrom_ksd_test, 10**6), (se.fssd_test, 10**6):
        yield once(test.__name__, partial(test, progress=False), n, 10)
    x, s, _ = sample(5000, 10)
    singles = [partial(se.ksd_test, x, s, single.kernel) for single in se.aggregated_ksd_test(x, s).singles]
    many, *each = best_times(partial(se.aggregated_ksd_test, x, s), *singles)
    shares = f"{many / sum(each):.2f} of its ten single tests, {many / each[-1]:.1f} times that at the median"
    yield f"aggregated_ksd_test n=5000 d=10: {shares}"


def selection() -> Iterator[str]:
    from stein_thinning.thinning import thin

    x, s = (values.numpy() for values in sample(10**5, 4, torch.float64)[:2])
    (theirs,) = best_times(partial(thin, x, s, 100))
    calls = {"thin": partial(se.thin, kernel=se.IMQ(1.0)), "compat thin": se.compat.stein_thinning.thin}
    for name, call in calls.items():
        (ours,) = best_times(partial(call, x, s, 100), repeats=20)
        yield f"{name} n=100000 d=4 m=100: {ours:.4f} s, {theirs / ours:.0f} times stein-thinning"
    yield once("thin m=100", partial(se.thin, m=100, kernel=se.IMQ(1.0), progress=False), 10**7, 4)
    yield once("stein_weights", partial(se.stein_weights, progress=False), 50_000, 4)


def _rank(rank: int, store: str, turn: Barrier, n: int, d: int) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    x, s, _ = sample(n // 2, d)
    while True:
        turn.wait()
        se.distributed.ksd(x, s, progress=False)
        turn.wait()


def ranks(n: int = 50_000) -> Iterator[str]:
    context = multiprocessing.get_context("spawn")
    torch.set_num_threads(2)
    for d in 10, 50:
        with tempfile.TemporaryDirectory() as folder:
            turn = context.Barrier(3)
            workers = [context.Process(target=_rank, args=(rank, f"{folder}/store", turn, n, d)) for rank in range(2)]
            for worker in workers:
                worker.start()
            alone = partial(se.ksd, *sample(n, d)[:2], progress=False)
            two, one = best_times(lambda turn=turn: (turn.wait(), turn.wait()), alone, repeats=6)
            for worker in workers:
                worker.kill()
        yield f"two ranks n={n} d={d}: {two:.2f} s, {one / two:.0%} of the speed of two threads"


if __name__ == "__main__":
    groups = {group.__name__: group for group in (million, rounding, tests, selection, ranks)}
    for group in sys.argv[1:] or groups:
        for line in groups[group]():
            print(line, flush=True)
