"""The V-statistic of KSD² by each contender. `peers.py` runs this file once per contender and dimension.

Each takes float32 arrays and gives its candidate settings, as calls. All use the RBF kernel, but for
stein-thinning, which has only the IMQ kernel and float64. The model is N(0.2, I).
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import numpy as np

Calls = list[Callable[[], float]]


def stein_ext(x: np.ndarray, s: np.ndarray, h: float) -> Calls:
    import stein_ext as se

    return [lambda: float(se.ksd_squared(x, s, se.RBF(h), statistic="v", backend="native", progress=False))]


def stein_ext_sketch(x: np.ndarray, s: np.ndarray, h: float) -> Calls:
    import stein_ext as se

    return [lambda: float(se.approximate_ksd(x, s, se.RBF(h), backend="native", progress=False).value) ** 2]


def torch_eager(x: np.ndarray, s: np.ndarray, h: float, compiled: bool = False) -> Calls:
    import plain_torch
    import torch

    call = partial(plain_torch.ksd_squared, torch.from_numpy(x), torch.from_numpy(s), h, "rbf", compiled=compiled)
    return [partial(call, tile=tile) for tile in ((500, 1250) if compiled else (256, 512, 1024))]


def pykeops(x: np.ndarray, s: np.ndarray, h: float) -> Calls:
    from pykeops.numpy import Vi, Vj

    def call() -> float:
        points, scores = x / np.float32(h), s * np.float32(h)
        delta, own, other = Vi(points) - Vj(points), Vi(scores), Vj(scores)
        r = delta.sqnorm2()
        u = (-r / 2).exp() * ((own | other) + ((own - other) | delta) + x.shape[1] - r)
        return float(u.sum(1).sum(dtype=np.float64)) / (len(x) * h) ** 2

    return [call]


def coreax(x: np.ndarray, s: np.ndarray, h: float) -> Calls:
    import jax
    from coreax.kernels import SquaredExponentialKernel, SteinKernel

    kernel = SteinKernel(SquaredExponentialKernel(h), lambda point: 0.2 - point)
    means = [jax.jit(lambda x, size=size: kernel.compute_mean(x, x, block_size=size)) for size in (125, 500, 1250)]
    return [lambda mean=mean: float(mean(x)) for mean in means]


def kernax(x: np.ndarray, s: np.ndarray, h: float) -> Calls:
    import jax
    from kernax.discrepancies import KSD
    from kernax.kernels import Gaussian

    jitted = jax.jit(partial(KSD, kernel_fn=jax.tree_util.Partial(Gaussian, lengthscale=h)))
    return [lambda: float(jitted(x, s)) ** 2]


def ksddescent(x: np.ndarray, s: np.ndarray, h: float) -> Calls:
    import torch
    from ksddescent.kernels import gaussian_stein_kernel_single

    return [lambda: gaussian_stein_kernel_single(torch.from_numpy(x), torch.from_numpy(s), h * h).mean().item()]


def kgof(x: np.ndarray, s: np.ndarray, h: float) -> Calls:
    from kgof import data, goftest, kernel

    test = goftest.KernelSteinTest(SimpleNamespace(grad_log=lambda _: s), kernel.KGauss(h * h))
    return [lambda: float(test.compute_stat(data.Data(x))) / len(x)]


def stein_thinning(x: np.ndarray, s: np.ndarray, h: float) -> Calls:
    from stein_thinning.kernel import make_imq
    from stein_thinning.stein import ksd

    x, s = x.astype(np.float64), s.astype(np.float64)
    u = make_imq(x, str(h * h))
    return [lambda: float(ksd(lambda i, j: u(x[i], x[j], s[i], s[j]), len(x))[-1]) ** 2]


CONTENDERS = {call.__name__: call for call in (stein_ext, stein_ext_sketch, torch_eager)}
CONTENDERS["torch_compiled"] = partial(torch_eager, compiled=True)
CONTENDERS |= {call.__name__: call for call in (pykeops, coreax, kernax, ksddescent, kgof, stein_thinning)}


def problem(n: int, d: int) -> tuple[np.ndarray, np.ndarray, float]:
    x = np.random.default_rng(n + d).standard_normal((n, d), np.float32)
    return x, np.float32(0.2) - x, (2 * d) ** 0.5


def timed(call: Callable[[], float]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(name: str, d: int, sizes: list[int], most_seconds: float) -> None:
    """Prints a line per size, and stops where the next would be too slow. Slow settings drop out on the way."""
    kept = range(len(warm_up := CONTENDERS[name](*problem(250, d))))
    warm_up[0]()
    baseline = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for n, following in zip(sizes, [*sizes[1:], 0], strict=True):
        calls = CONTENDERS[name](*problem(n, d))
        values, times = [], {}
        for setting in kept:
            values.append(calls[setting]())
            first = timed(calls[setting])
            times[setting] = min([first, *(timed(calls[setting]) for _ in range(min(20, int(1.5 / first))))])
        best, extra = min(times.values()), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - baseline
        print("result", json.dumps({"n": n, "seconds": best, "megabytes": extra / 1024, "values": values}), flush=True)
        kept = [setting for setting in kept if times[setting] < 1.25 * best]
        if best * (following / n) ** 2 > most_seconds:
            break


if __name__ == "__main__":
    measure(sys.argv[1], *json.loads(sys.argv[2]))
