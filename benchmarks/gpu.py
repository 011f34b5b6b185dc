"""Time the CUDA kernels beside tiled PyTorch, in one run: python benchmarks/gpu.py [GROUP ...].

Ours is the best of a few calls. The group `ops` first gives a verdict on each kind of kernel.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import plain_torch
import torch
from shapes import step
from timing import KERNELS, best_times, sample

import stein_ext as se
from stein_ext._backends import planning, self_check

TILE = 8192
on_gpu = partial(sample, device="cuda")
native = {"backend": "native", "progress": False}


def beside(name: str, ours: Callable[[], Any], plain: Callable[[], Any] | None, repeats: int = 3) -> str:
    """`plain` is None where it would take a minute, or has no formula."""
    if plain is None:
        return f"{name:52} {best_times(ours, repeats=repeats)[0]:9.5f}"
    seconds, other = best_times(ours, plain, repeats=repeats)
    return f"{name:52} {seconds:9.5f} {other:9.5f} {other / seconds:6.1f}x"


def ops() -> Iterator[str]:
    device, is_sound = torch.device("cuda", torch.cuda.current_device()), True
    for kernel in self_check.KERNELS:
        faults = [self_check.find_fault(planning._native(device), device, f) for f in self_check.families_of(kernel)]
        yield f"{kernel:20} {faults.count('')} of {len(faults)} agree with the torch backend. {max(faults)}"
        is_sound &= not any(faults)
    if not is_sound:
        sys.exit(1)


def headlines() -> Iterator[str]:
    for kind, d in ("rbf", 50), ("imq", 50), ("rbf", 10), ("rbf", 2):
        x, s, h = on_gpu(10**6, d)
        yield beside(f"ksd {kind} n=1000000 d={d}", partial(se.ksd, x, s, KERNELS[kind](h), **native), None, 2)
    x, s, h = on_gpu(100_000, 50)
    test, plain = partial(se.ksd_test, x, s, **native), partial(plain_torch.bootstrap, x, s, h, draws=1000, tile=TILE)
    yield beside("ksd_test rbf", partial(test, se.RBF(h)), partial(plain, "rbf"), 2)
    yield beside("ksd_test at its defaults", test, partial(plain, "imq"), 2)
    for kind in "rbf", "imq":
        yield from training(kind, 100_000, 50)


def training(kind: str, n: int, d: int) -> Iterator[str]:
    x, s, h = on_gpu(n, d)
    kernel, name = KERNELS[kind](h), f"{kind} n={n} d={d}"
    loss = partial(se.ksd_squared, kernel=kernel, statistic="v", **native)
    value, gradients, field = (
        partial(function, x, s, h, kind, TILE)
        for function in (plain_torch.ksd_squared, plain_torch.gradients, plain_torch.witness)
    )
    for work, ours, plain in [
        ("forward", partial(loss, x, s), value),
        ("forward and backward", partial(step, loss, x, s), lambda: (value(), gradients())[1][0]),
        ("witness", partial(se.witness, x, s, kernel, **native), field),
    ]:
        expected = torch.as_tensor(plain(), device="cuda")
        assert (ours() - expected).abs().mean() <= 1e-2 * expected.abs().mean(), "the results differ"
        yield beside(f"{work} {name}", ours, plain, 2)


def baselines() -> Iterator[str]:
    for n, d in (100_000, 2), (100_000, 10), (10_000, 50), (30_000, 200), (10_000, 3072):
        for kind in "rbf", "imq":
            yield from training(kind, n, d)
    x, s, h = on_gpu(131_072, 50)
    compiled = partial(plain_torch.ksd_squared, x, s, h, "rbf", 2 * TILE, compiled=True)
    yield beside("forward rbf n=131072, beside torch.compile", partial(se.ksd, x, s, se.RBF(h), **native), compiled)


def others(n: int = 100_000, d: int = 50) -> Iterator[str]:
    x, s, h = on_gpu(n, d)
    v, modes = torch.randn(n, 16, device="cuda"), x + 1e4 * torch.randn(n, 1, device="cuda").sign()
    tails, wide = x * torch.randn(3, n, 1, device="cuda").square().mean(0).rsqrt(), (x.double(), s.double())
    units = x * torch.logspace(-3, 3, d, device="cuda")

    def forward(name: str, x: Any, s: Any, kernel: se.Kernel, kind: str = "rbf") -> str:
        plain = partial(plain_torch.ksd_squared, x, s, h, kind, TILE)
        return beside(f"ksd {name}", partial(se.ksd, x, s, kernel, **native), plain, 2)

    def backward(name: str, x: Any, s: Any, kernel: se.Kernel, kind: str = "imq") -> str:
        def plain() -> Any:
            return plain_torch.ksd_squared(x, s, h, kind, TILE), plain_torch.gradients(x, s, h, kind, TILE)

        ours = partial(step, partial(se.ksd, kernel=kernel, **native), x, s)
        return beside(f"forward and backward, {name}", ours, plain, 2)

    preconditioned = se.IMQ(h, preconditioner=torch.eye(d) + 0.1)
    yield forward("matern, beside imq", x, s, se.Matern52(h), "imq")
    yield forward("imq preconditioned", x, s, preconditioned, "imq")
    yield forward("imq bandwidth 1", x, s, se.IMQ(1.0), "imq")
    yield forward("imq median, heavy tails", tails, s, se.IMQ(), "imq")
    yield forward("imq median, mixed units", units, s, se.IMQ(), "imq")
    yield forward("rbf far modes", modes, s, se.RBF(h))
    yield forward("rbf float64", *wide, se.RBF(h))
    yield backward("imq median, heavy tails", tails, s, se.IMQ())
    yield backward("imq median, mixed units", units, s, se.IMQ())
    yield backward("imq preconditioned", x, s, preconditioned)
    yield backward("rbf far modes", modes, s, se.RBF(h), "rbf")
    yield backward("rbf float64", *wide, se.RBF(h), "rbf")
    for columns in v[:, :1], v:
        ours = partial(se.stein_matvec, x, s, columns, se.RBF(h), **native)
        plain = partial(plain_torch.matvec, x, s, columns, h, "rbf", TILE)
        yield beside(f"stein_matvec, {columns.shape[1]} columns", ours, plain, 2)
    ours = partial(se.ksd_test, x, s, se.RBF(h), bootstrap="multinomial", **native)
    yield beside("ksd_test multinomial", ours, partial(plain_torch.bootstrap, x, s, h, "rbf", 1000, TILE), 2)
    thin = partial(se.thin, x, s, 100, se.IMQ(h))
    yield beside("thin to 100, beside the torch backend", partial(thin, **native), partial(thin, backend="torch"), 2)
    points, weight, b, c = (torch.randn(shape, device="cuda") for shape in ((2_000_000, d), (d, 40), d, 40))
    model = se.GaussBernRBM(weight, b, c, coupling=1.0).requires_grad_(False)
    ours, plain = partial(model.score, points, backend="native"), partial(plain_torch.rbm_score, points, weight, b, c)
    yield beside("RBM score n=2000000, 40 hidden", ours, plain, 10)


if __name__ == "__main__":
    groups = {group.__name__: group for group in (ops, headlines, baselines, others)}
    print(f"{se.info().cuda}, torch {torch.__version__}; float32, n=100000 and d=50 unless stated")
    print(f"{'seconds':52} {'ours':>9} {'torch':>9}")
    for group in sys.argv[1:] or groups:
        for line in groups[group]():
            print(line, flush=True)
