"""As a backend: python benchmarks/backend.py jax | mmd | score."""

import resource
import sys
import time
from functools import partial
from typing import Any

import torch
from timing import best_times
from torch import Tensor

import stein_ext as se


def beside_dense_jax() -> None:
    """The V-statistic under IMQ, with a score whose mean gets a gradient, and so do the points."""
    import jax

    def dense(x: Any, mean: Any, h: float) -> Any:
        x, s = x / h, (mean - x) * h
        norms, drifts, mixed = (x * x).sum(1), (x * s).sum(1), s @ x.T
        r = jax.numpy.maximum(norms[:, None] + norms - 2 * x @ x.T, 0)
        root = jax.lax.rsqrt(1 + r)
        cross = drifts[:, None] + drifts - mixed - mixed.T + x.shape[1]
        return (root * (s @ s.T + root**2 * (cross - 3 * root**2 * r))).mean() / h**2

    def pairwise(x: Any, mean: Any, h: float) -> Any:
        def u(a: Any, b: Any) -> Any:
            s, t, m = (mean - a) * h, (mean - b) * h, (a - b) / h
            root = jax.lax.rsqrt(1 + m @ m)
            return root * (s @ t + root**2 * ((s - t) @ m + len(m) - 3 * root**2 * (m @ m)))

        return jax.vmap(lambda a: jax.vmap(partial(u, a))(x))(x).mean() / h**2

    def ours(x: Any, mean: Any, h: float) -> Any:
        return se.jax.ksd_squared(x, lambda point: mean - point, se.IMQ(h), statistic="v")

    for d in 2, 10:
        for n in 300, 1000, 4000:
            x, ratios = jax.random.normal(jax.random.key(n), (n, d)), []
            for transform in (lambda each: each), partial(jax.value_and_grad, argnums=(0, 1)):
                calls = [
                    partial(jax.jit(transform(partial(each, h=(2 * d) ** 0.5))), x, 0.2)
                    for each in (dense, pairwise, ours)
                ]
                theirs, other, own = (jax.tree.leaves(call())[0] for call in calls)
                assert max(abs(own - theirs), abs(other - theirs)) < 1e-3 * theirs
                first, second, fast = best_times(
                    *(lambda call=call: jax.block_until_ready(call()) for call in calls), repeats=3 + 10_000 // n
                )
                ratios.append(f"{fast * 1e3:.2f} ms, {first / fast:.1f}x products, {second / fast:.1f}x pairs")
            print(f"d = {d}, n = {n}: value {ratios[0]}; with the gradient {ratios[1]}", flush=True)


def tiled_mmd(x: Tensor, y: Tensor, h: float, name: str, tile: int) -> float:
    """The V-statistic, over one triangle of the joined samples, with one product a tile and in place."""
    points, total = torch.cat([x, y]) / h, 0.0
    halves = points.square().sum(1) / 2
    weights = torch.cat([x.new_full((len(x),), 1 / len(x)), y.new_full((len(y),), -1 / len(y))])
    for i in range(0, len(points), tile):
        for j in range(0, i + 1, tile):
            rows, columns = slice(i, i + tile), slice(j, j + tile)
            k = torch.addmm(halves[columns], points[rows], points[columns].T, beta=-1).sub_(halves[rows, None])
            k = k.exp_() if name == "rbf" else k.mul_(-2).add_(1).rsqrt_()
            total += (1 + (i != j)) * (weights[rows] @ k @ weights[columns]).item()
    return total


def mmd() -> None:
    n, d, h = 10_000, 10, 20**0.5
    x, y = torch.randn(n, d), 0.2 + torch.randn(n, d)
    for name, kernel in ("rbf", se.RBF(h)), ("imq", se.IMQ(h)):
        ours = partial(se.mmd_squared, x, y, kernel, statistic="v")
        plain = [partial(tiled_mmd, x, y, h, name, tile) for tile in (256, 512, 1024)]
        assert abs(ours() - plain[0]()) < 1e-5
        stein = partial(se.ksd_squared, torch.cat([x, y]), -torch.cat([x, y]), kernel)
        own, ksd, *others = best_times(ours, stein, *plain, repeats=5)
        print(f"{name}: {own:.3f} s, {min(others) / own:.1f}x tiled torch; a pair costs {own / ksd:.2f} of the KSD's")


def score() -> None:
    x, start = torch.randn(20_000, 200), time.perf_counter()
    error = (se.estimate_score(x) + x).square().mean()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{time.perf_counter() - start:.1f} s, {peak:.0f} MB for the whole process, squared error {error:.3f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    {"jax": beside_dense_jax, "mmd": mmd, "score": score}[sys.argv[1]]()
