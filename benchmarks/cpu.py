"""Time the CPU kernels, as ratios in one run: python benchmarks/cpu.py [GROUP ...].

Shares of the multiply-add peak count 2n²d FLOP for RBF and 3n²d otherwise. When forcing a narrower
instruction set, measure the peak with it too: STEIN_EXT_ISA=avx2 PEAK_MARCH=haswell.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import plain_torch
import runs
import torch
from timing import KERNELS, best_times, sample

import stein_ext as se

Row = tuple[str, float, float, str]  # what is measured, its seconds, the ratio, and what that is
native = partial(se.ksd_squared, statistic="v", backend="native", progress=False)


@cache
def fma_peak() -> float:
    """The best of several runs, since a low reading would flatter every share of it."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("fma_peak.c"), f"{folder}/peak"
        flags = ["-O2", "-march=" + os.environ.get("PEAK_MARCH", "native"), "-ffp-contract=fast", "-fopenmp"]
        subprocess.run(["gcc", *flags, source, "-o", program], check=True)
        return max(float(subprocess.check_output([program])) for _ in range(8))


def beside_plain(kind: str, n: int, d: int, repeats: int = 5) -> Row:
    x, s, h = sample(n, d)
    ours, plain = partial(native, x, s, KERNELS[kind](h)), partial(plain_torch.ksd_squared, x, s, h, kind)
    torch.testing.assert_close(float(ours()), plain(), rtol=1e-3, atol=0)
    seconds, plain_seconds = best_times(ours, plain, repeats=repeats)
    return f"{kind} n={n} d={d}", seconds, plain_seconds / seconds, "times plain torch"


def beside_peak(kind: str, n: int, d: int, dtype: torch.dtype = torch.float32) -> Row:
    x, s, h = sample(n, d, dtype)
    (seconds,) = best_times(partial(native, x, s, KERNELS[kind](h)), repeats=4)
    share = (2 if kind == "rbf" else 3) * n * n * d / seconds / (fma_peak() * 4 / dtype.itemsize)
    return f"{kind} n={n} d={d} {dtype}", seconds, share, "of the peak"


def gram() -> Iterator[Row]:
    for kind in "rbf", "imq":
        yield from (beside_plain(kind, 20_480, d) for d in (2, 10))
        yield beside_plain(kind, 1000, 10, repeats=100)
        yield from (beside_peak(kind, n, d) for n, d in ((20_480, 50), (20_480, 200), (17_777, 61), (9_973, 1000)))
        yield beside_peak(kind, 20_480, 50, torch.float64)
    x, s, _ = sample(1000, 10)
    ours, plain = best_times(
        partial(se.ksd, x, s, backend="native"),
        lambda: plain_torch.ksd_squared(x, s, float(torch.pdist(x).median()), "imq"),
        repeats=50,
    )
    yield "imq n=1000 d=10 with the median", ours, plain / ours, "times plain torch"


BOOTSTRAPS = "auto", "rademacher", "multinomial"


def bootstrap(n: int = 10_240, d: int = 50) -> Iterator[Row]:
    x, s, h = sample(n, d)
    test = partial(se.ksd_test, x, s, se.RBF(h), backend="native", progress=False)
    *ours, plain = best_times(
        *(partial(test, bootstrap=name) for name in BOOTSTRAPS), partial(plain_torch.bootstrap, x, s, h, "rbf", 1000)
    )
    for name, seconds in zip(BOOTSTRAPS, ours, strict=True):
        yield f"ksd_test n={n} d={d} {name}", seconds, plain / seconds, "times plain torch"


def price() -> Iterator[Row]:
    """Of a test at its defaults, on independent rows and on an AR(0.9) chain."""
    for n, d, rho in (
        (10_000, 10, 0),
        (10_000, 50, 0),
        (40_000, 2, 0),
        (40_000, 10, 0),
        (40_000, 2, 0.9),
        (40_000, 10, 0.9),
    ):
        x = torch.from_numpy(runs.autoregression([rho], (1, 1, n, d))[0, 0].copy()).float()
        calls = (partial(call, x, 0.2 - x, progress=False) for call in (se.ksd_test, se.ksd))
        test, ksd = best_times(*calls, repeats=200_000 // n)
        yield f"ksd_test n={n} d={d} rho={rho}", test, test / ksd, "times ksd"


def rbm(n: int = 500_000, d: int = 50, hidden: int = 40) -> Iterator[Row]:
    x, weight, b, c = torch.randn(n, d), torch.randn(d, hidden), torch.randn(d), torch.randn(hidden)
    model = se.GaussBernRBM(weight, b, c, coupling=1.0).requires_grad_(False)
    ours, plain = best_times(
        partial(model.score, x, backend="native"), partial(plain_torch.rbm_score, x, weight, b, c), repeats=5
    )
    yield f"RBM score n={n} ({d}, {hidden})", ours, plain / ours, "times plain torch"


def gradient(n: int = 10_240) -> Iterator[Row]:
    for kind, d in ("imq", 50), ("rbf", 50), ("imq", 2):
        x, s, h = sample(n, d)
        call, leaves = partial(native, kernel=KERNELS[kind](h)), [each.clone().requires_grad_() for each in (x, s)]
        steps = (lambda call=call, given=given: call(*given).backward() for given in (leaves, (x, leaves[1])))
        forward, *times = best_times(partial(call, x, s), *steps, repeats=5)
        for name, seconds in zip(("forward and backward", "the same in the scores"), times, strict=True):
            yield f"{kind} n={n} d={d} {name}", seconds, seconds / forward, "times the forward pass"


def batch(problems: int = 1000, n: int = 100, d: int = 10) -> Iterator[Row]:
    x = torch.randn(problems, n, d)
    one, loop = best_times(partial(native, x, -x, se.IMQ(4.0)), lambda: [native(z, -z, se.IMQ(4.0)) for z in x])
    yield f"imq, {problems} problems of n={n} d={d}", one, loop / one, "times a loop"


def composites(n: int = 10_000, d: int = 10) -> Iterator[Row]:
    x, s, h = sample(n, d)
    rbf, imq, covariance = se.RBF(h), se.IMQ(h), torch.eye(d) + 0.1
    cases = {
        "Whitened(IMQ())": (se.Whitened(), [se.IMQ()]),
        "Whitened(IMQ(h))": (se.Whitened(imq), [imq]),
        "Whitened(RBF(h))": (se.Whitened(rbf), [rbf]),
        "Whitened(RBF(h)), given covariance": (se.Whitened(rbf, covariance=covariance), [rbf]),
        "Tilted(IMQ(h))": (se.Tilted(imq, lambda x: (1 + x.square().sum(1)).rsqrt()), [imq]),
        "Tilted(RBF(h))": (se.Tilted(rbf, lambda x: (1 + x.square().sum(1)).rsqrt()), [rbf]),
        "RBF(h) + 2 IMQ(h)": (rbf + 2 * imq, [rbf, imq]),
    }
    for work, call, repeats in ("ksd", partial(native, x, s), 60), ("ksd_test", partial(se.ksd_test, x, s), 5):
        for name, (whole, parts) in cases.items():
            seconds, *each = best_times(*(partial(call, kernel) for kernel in (whole, *parts)), repeats=repeats)
            yield f"{work}, {name}", seconds, seconds / sum(each), "times its parts"
    root = torch.linalg.cholesky(0.9 + 0.1 * torch.eye(d)) * torch.logspace(-3, 3, d)[:, None]
    for name, kernel in ("IMQ()", se.IMQ()), ("RBF(h)", rbf):
        whole = partial(native, x @ root.T, s @ root.inverse(), se.Whitened(kernel))
        seconds, part = best_times(whole, partial(native, x, s, kernel), repeats=60)
        yield f"ksd, Whitened({name}), correlated", seconds, seconds / part, "times its parts"
    profiles = {"rbf": lambda r: torch.exp(-r / 2), "imq": lambda r: (1 + r) ** -0.5}
    for size, (kind, profile) in itertools.product((2, 10, 50), profiles.items()):
        x, s, h = sample(n, size)
        ours, plain = best_times(
            partial(se.ksd, x, s, se.Radial(profile, h)), partial(plain_torch.ksd_squared, x, s, h, kind), repeats=5
        )
        yield f"Radial, as {kind}, n={n} d={size}", ours, plain / ours, "times plain torch"
    x, s, h = sample(10**6, d)
    seconds, once = best_times(partial(se.ksd, x, s, se.Linear(h)), lambda: s.double().T @ x.double())
    yield f"Linear n={len(x)} d={d}", seconds, seconds / once, "times one product of the points"


def cliffs(n: int = 10_000, d: int = 10) -> Iterator[Row]:
    """Inputs that could be far slower than the usual ones."""
    x, s, h = sample(n, d)
    side = torch.randn(n, 1).sign()
    burn_in = torch.cat([300 * x[: n // 100], x[n // 100 :]])
    cases = {
        "matern": (x, se.Matern52(h)),
        "rbf float64": (x.double(), se.RBF(h)),
        "imq float64": (x.double(), se.IMQ(h)),
        "matern float64": (x.double(), se.Matern52(h)),
        "matern preconditioned": (x, se.Matern52(h, preconditioner=torch.eye(d) + 0.1)),
        "imq beta=-0.3": (x, se.IMQ(h, beta=-0.3)),
        "imq preconditioned": (x, se.IMQ(h, preconditioner=torch.eye(d) + 0.1)),
        "imq bandwidth 1": (x, se.IMQ(1.0)),
        "rbf with a 1% burn-in": (burn_in, se.RBF(h)),
        "rbf far modes that underflow": (x + side * (95 / 2 / d) ** 0.5 * h, se.RBF(h)),
        "rbf far modes (safe path)": (x + side * 1e4, se.RBF(h)),
    }
    usual, *times = best_times(*(partial(native, z, s, kernel) for z, kernel in [(x, se.RBF(h)), *cases.values()]))
    for name, seconds in zip(cases, times, strict=True):
        yield f"{name} n={n} d={d}", seconds, seconds / usual, "times the usual rbf time"


def memory(n: int = 100_000, d: int = 10) -> Iterator[Row]:
    program = f"""
import resource, time, torch, stein_ext as se
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
x = torch.randn({n}, {d}); s = -x
se.ksd_test(x[:2000], s[:2000]); before, start = peak(), time.perf_counter()
se.ksd_test(x, s, backend="native", progress=False); print(time.perf_counter() - start, peak() - before)"""
    # Through a shell: a direct child would start from this process's own peak.
    seconds, used = map(
        float, subprocess.check_output(["sh", "-c", '"$0" -c "$1"; true', sys.executable, program]).split()
    )
    yield f"ksd_test n={n} d={d}", seconds, used / 1e6, "MB of extra memory"


if __name__ == "__main__":
    groups = {
        group.__name__: group for group in (gram, bootstrap, price, rbm, gradient, batch, composites, cliffs, memory)
    }
    report = se.info()
    print(f"{report.instruction_set}, {report.threads} threads, {fma_peak() / 1e9:.0f} GFLOP/s, torch {report.torch}")
    for group in sys.argv[1:] or groups:
        for name, seconds, ratio, unit in groups[group]():
            print(f"{name:44} {seconds:8.4f} s {ratio:7.2f} {unit}", flush=True)
