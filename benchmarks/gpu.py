"""Time the CUDA kernels beside tiled PyTorch, in one run: python benchmarks/gpu.py [GROUP ...]."""

import sys
from collections.abc import Iterator
from functools import partial

import plain_torch
import torch
from timing import KERNELS, best_times, sample

import stein_ext as se

Row = tuple[str, float, str]  # what is measured, its seconds, and the comparison
TILES = 2048, 8192, 16384  # the baseline gets the best of these
on_gpu = partial(sample, device="cuda")


def million() -> Iterator[Row]:
    for kind, d in ("rbf", 50), ("imq", 50), ("rbf", 10), ("rbf", 2):
        x, s, h = on_gpu(10**6, d)
        (seconds,) = best_times(partial(se.ksd, x, s, KERNELS[kind](h), backend="native", progress=False), repeats=2)
        yield f"ksd {kind} n=1000000 d={d}", seconds, "target 1.5 s" if (kind, d) == ("rbf", 50) else ""


def baselines(n: int = 131_072) -> Iterator[Row]:
    torch._dynamo.config.cache_size_limit = 64
    for kind in "rbf", "imq":
        for d in 2, 10, 50:
            x, s, h = on_gpu(n, d)
            ours = partial(se.ksd_squared, x, s, KERNELS[kind](h), statistic="v", backend="native")
            plain = partial(plain_torch.ksd_squared, x, s, h, kind)
            eager = [partial(plain, tile) for tile in TILES]
            compiled = [partial(plain, tile, compiled=True) for tile in TILES[1:]]
            for call in eager + compiled:
                torch.testing.assert_close(float(ours()), call(), rtol=1e-3, atol=0)
            seconds, *others = best_times(ours, *eager, *compiled)
            best = min(others[: len(eager)]), min(others[len(eager) :])
            comparison = f"eager {best[0]:.4f}, compiled {best[1]:.4f}: {min(best) / seconds:.1f}x, target 5x"
            yield f"ksd {kind} n={n} d={d}", seconds, comparison


def bootstrap(n: int = 100_000, d: int = 50) -> Iterator[Row]:
    x, s, h = on_gpu(n, d)
    test = partial(se.ksd_test, x, s, backend="native")
    signs, counts, default, *plain = best_times(
        partial(test, se.RBF(h)),
        partial(test, se.RBF(h), bootstrap="multinomial"),
        test,
        *(partial(plain_torch.bootstrap, x, s, h, "rbf", 1000, tile) for tile in TILES[1:]),
    )
    name = f"ksd_test n={n} d={d}"
    yield f"{name} rbf", signs, f"eager {min(plain):.4f}: {min(plain) / signs:.1f}x, target 0.2 s"
    yield f"{name} rbf multinomial", counts, ""
    yield f"{name} imq median", default, "target 0.2 s"


def others(n: int = 100_000, d: int = 50) -> Iterator[Row]:
    x, s, h = on_gpu(n, d)
    wide, wide_scores, wide_h = on_gpu(n, 1000)
    v, modes = torch.randn(n, 16, device="cuda"), x + 1e4 * torch.randn(n, 1, device="cuda").sign()
    moving = x.clone().requires_grad_()
    calls = {
        "ksd rbf": partial(se.ksd, x, s, se.RBF(h)),
        "ksd matern": partial(se.ksd, x, s, se.Matern52(h)),
        "ksd imq preconditioned": partial(se.ksd, x, s, se.IMQ(h, preconditioner=torch.eye(d) + 0.1)),
        "ksd imq bandwidth 1": partial(se.ksd, x, s, se.IMQ(1.0)),
        "ksd rbf far modes (safe path)": partial(se.ksd, modes, s, se.RBF(h)),
        "ksd rbf float64": partial(se.ksd, x.double(), s.double(), se.RBF(h)),
        "ksd rbf d=1000": partial(se.ksd, wide, wide_scores, se.RBF(wide_h)),
        "stein_matvec 1 column": partial(se.stein_matvec, x, s, v[:, 0], se.RBF(h)),
        "stein_matvec 16 columns": partial(se.stein_matvec, x, s, v, se.RBF(h)),
        "stein_gram n=20000": partial(se.stein_gram, x[:20_000], s[:20_000], se.RBF(h)),
        "ksd with its gradient": lambda **options: se.ksd(moving, s, se.RBF(h), **options).backward(),
        "witness": partial(se.witness, x, s, se.RBF(h)),
        "thin to 100": partial(se.thin, x, s, 100, se.IMQ(h)),
        "ksd n=1000": partial(se.ksd, x[:1000], s[:1000], se.RBF(h)),
    }
    for name, call in calls.items():
        yield name, best_times(partial(call, backend="native"))[0], ""


def rbm(n: int = 2_000_000, d: int = 50, hidden: int = 40) -> Iterator[Row]:
    x, weight, b, c = (torch.randn(shape, device="cuda") for shape in ((n, d), (d, hidden), d, hidden))
    model = se.GaussBernRBM(weight, b, c, coupling=1.0).requires_grad_(False)
    ours, plain = best_times(
        partial(model.score, x, backend="native"), partial(plain_torch.rbm_score, x, weight, b, c), repeats=10
    )
    yield f"RBM score n={n} ({d}, {hidden})", ours, f"eager {plain:.4f}: {plain / ours:.1f}x"


if __name__ == "__main__":
    groups = {group.__name__: group for group in (million, baselines, bootstrap, others, rbm)}
    print(f"{se.info().cuda}, torch {torch.__version__}; seconds, float32, n=100000 and d=50 unless stated")
    for group in sys.argv[1:] or groups:
        for name, seconds, comparison in groups[group]():
            print(f"{name:44} {seconds:8.4f}  {comparison}", flush=True)
