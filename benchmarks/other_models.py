"""Level and power of the tests that need more than scores: python benchmarks/other_models.py [TRIALS [GROUP ...]].

Levels are from TRIALS trials, by default 1,000, and powers from a fifth as many. n is 200, and alpha 0.05.
"""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from timing import best_times, sample
from torch import Tensor, distributions

import stein_ext as se
from stein_ext.gof import _modes

N = 200


def rate(results: Iterable[Any]) -> str:
    rejected, warned = torch.tensor([(r.reject, bool(r.warnings)) for r in results]).double().mean(0).tolist()
    return f"{rejected:.3f}" + f" (warned {warned:.2f})" * (warned > 0)


class Mixture:
    """Of Gaussians, or of Student's t, in mixed units if `units` says so."""

    def __init__(
        self, centres: Tensor, scales: list[float], weights: list[float], freedom: int = 0, units: Any = 1
    ) -> None:
        self.centres, self.scales, self.weights = centres, torch.tensor(scales), torch.tensor(weights)
        self.freedom, self.units = freedom, units

    def log_prob(self, x: Tensor) -> Tensor:
        d, squares = x.shape[1], ((x / self.units)[:, None] - self.centres).square().sum(2) / self.scales**2
        falls = (self.freedom + d) * (squares / self.freedom).log1p() if self.freedom else squares
        return (self.weights.log() - d * self.scales.log() - falls / 2).logsumexp(1)

    def sample(self, weights: list[float] | None = None, n: int = N, stay: float = 0) -> Tensor:
        labels = torch.multinomial(self.weights if weights is None else torch.tensor(weights), n, True)
        labels = labels[(torch.arange(n) * (torch.rand(n) >= stay)).cummax(0).values]
        noise = torch.randn(n, self.centres.shape[1])
        noise *= torch.randn(n, self.freedom).square().mean(1, keepdim=True).rsqrt() if self.freedom else 1
        return (self.centres[labels] + self.scales[labels, None] * noise) * self.units


def perturbed_ksd_rejects(x: Tensor, model: Mixture) -> bool:
    """Liu, Duncan and Gandy (2023), given the true modes: 21 jump scales of 9 Metropolis steps, and shared signs."""
    modes = [
        _modes.mode_at(_modes.Density(model, x), c.double(), x.std(0).double())[0] for c in model.centres * model.units
    ]
    centres, roots = (torch.stack(each).float() for each in list(zip(*modes, strict=True))[:2])
    moved, scales, count = x.repeat(21, 1), torch.linspace(0.5, 1.5, 21).repeat_interleave(len(x))[:, None], len(modes)
    for _ in range(9):
        a = torch.randint(count, (len(moved),))
        b = (a + torch.randint_like(a, 1, count)) % count
        jump = (
            scales * centres[b]
            + ((roots[:, None] @ roots.inverse())[b, a] @ (moved - scales * centres[a])[..., None])[..., 0]
        )
        gain = model.log_prob(jump) - model.log_prob(moved) + roots.logdet()[b] - roots.logdet()[a]
        moved = jump.where((torch.rand(len(moved)).log() < gain)[:, None], moved)
    seed, score = int(torch.randint(2**31, ())), se.score_from_log_prob(model.log_prob)
    tests = [
        se.ksd_test(z, score, se.IMQ(), n_resamples=199, generator=torch.Generator().manual_seed(seed))
        for z in [x, *moved.split(len(x))]
    ]
    return bool((sum(t.null_distribution for t in tests) >= sum(t.statistic for t in tests)).sum() < 10)


def modes(trials: int) -> Iterator[str]:
    def pair(d: int, weight: float = 0.5, **options: Any) -> Mixture:
        return Mixture(torch.eye(d)[0] * torch.tensor([[0.0], [6.0]]), [1.0, 1.0], [weight, 1 - weight], **options)

    def three(d: int) -> Mixture:
        return Mixture(12 * torch.eye(d + 1)[:3, 1:], [1.0, 0.8, 1.25], [0.5, 0.3, 0.2], freedom=5)

    def test(model: Mixture, x: Tensor) -> Any:
        try:
            return se.mode_weight_test(x, model.log_prob)
        except ValueError:  # the search found one mode, which counts as a miss
            return se.SteinTestResult(method="", statistic=0, pvalue=1, alpha=0.05, n=N, warnings=("one mode",))

    models = {"pair, d = 1": pair(1), "pair in mixed units, d = 20": pair(20, units=torch.logspace(-3, 3, 20))}
    models |= {
        "three Student, d = 2": three(2),
        "three Student, d = 20": three(20),
        "weight 0.005, d = 2": pair(2, 0.005),
    }
    for name, model in models.items():
        yield f"{name}: level {rate(test(model, model.sample()) for _ in range(trials))}"
        wrong = [[1.0, 0], [0.7, 0.3]] if len(model.weights) == 2 else [[0.6, 0.4, 0], [0.35, 0.45, 0.2]]
        for weights in wrong * ("weight" not in name):
            xs, score = [model.sample(weights) for _ in range(trials // 5)], se.score_from_log_prob(model.log_prob)
            perturbed = sum(perturbed_ksd_rejects(x, model) for x in xs[:50]) / len(xs[:50])
            flux, plain = rate(test(model, x) for x in xs), rate(se.ksd_test(x, score) for x in xs)
            yield f"  weights {weights}: {flux}; KSD {plain}; perturbed {perturbed:.2f}"
    for stay, weights in (0.9, None), (0.98, None), (0.9, [0.7, 0.3]):
        model, count = pair(2), trials // (5 if weights else 1)
        chains = (torch.stack([model.sample(weights, 500, stay) for _ in range(4)]) for _ in range(count))
        yield f"4 chains of 500, staying {stay}, weights {weights}: {rate(test(model, x) for x in chains)}"


def bounded(trials: int) -> Iterator[str]:
    def truncated(shift: float) -> Tensor:
        low, high = torch.special.ndtr(torch.tensor([-0.5, 2.0]).double() - shift)
        return shift + torch.special.ndtri(low + (high - low) * torch.rand(N, 2).double())

    exponential, beta = distributions.Exponential(torch.tensor([1e-3, 1.0, 1e3])), distributions.Beta(0.5, 2.0)
    dirichlet = distributions.Dirichlet(torch.tensor([0.3, 1.0, 2.0, 5.0]))
    cases: dict[str, tuple[Callable[[float], Tensor], tuple[Any, ...]]] = {
        "exponential": (lambda off: exponential.sample((N,)) * (1 + off / 2), (exponential,)),
        "beta": (lambda off: distributions.Beta(0.5, 2 + off).sample((N, 2)), (beta,)),
        "Dirichlet": (
            lambda off: distributions.Dirichlet(dirichlet.concentration + off / 2).sample((N,)),
            (dirichlet,),
        ),
        "truncated normal": (
            lambda off: truncated(off / 2),
            (torch.neg, distributions.constraints.interval(-0.5, 2.0)),
        ),
    }
    for name, (draw, model) in cases.items():
        level, power = (
            rate(se.ksd_test(*se.unconstrain(draw(off), *model)) for _ in range(count))
            for off, count in ((0.0, trials), (0.5, trials // 5))
        )
        yield f"{name}: level {level}, power {power}"


def relative(trials: int) -> Iterator[str]:
    first, units = torch.eye(5)[0], torch.logspace(-3, 3, 5)
    for shift, count in (-0.3, trials), (0.1, trials // 5):
        xs = torch.randn(count, N, 5)
        plain = rate(se.relative_ksd_test(x, 0.3 * first - x, shift * first - x) for x in xs)
        mixed = rate(
            se.relative_ksd_test(x * units, (0.3 * first - x) / units, (shift * first - x) / units) for x in xs
        )
        yield f"shifts of 0.3 and {shift}: {plain}; in mixed units {mixed}"
    xs = torch.randn(trials, N, 5) * torch.randn(trials, N, 3).square().mean(2, keepdim=True).rsqrt()
    yield f"equally wrong on Student rows: {rate(se.relative_ksd_test(x, first - x, -first - x) for x in xs)}"
    xs = torch.empty(trials, N, 5).exponential_().log()
    results = (se.relative_ksd_test(x, 1 + 0.3 * first - x.exp(), 1 - 0.3 * first - x.exp()) for x in xs)
    yield f"equally wrong on skewed rows: {rate(results)}"


def discrete(trials: int) -> Iterator[str]:
    def rejections(data: Any, model: Any, count: int, sweeps: int = 100) -> str:
        return rate(se.discrete_ksd_test(x, model) for x in data.sample(N * count, burn_in=sweeps).split(N))

    for temperature in 5, 3, 2.5, 2, 1.5, 1.2, 1:
        model = se.Ising.lattice(10 if temperature >= 3 else 4, temperature)
        yield f"Ising, d = {len(model.field)}, T = {temperature}: level {rejections(model, model, trials)}"
    for temperature in 4.5, 6:
        data, model = se.Ising.lattice(10, temperature), se.Ising.lattice(10, 5)
        yield f"T = {temperature} for 5: {rejections(data, model, trials // 5)}"
    for field in 1.5, 2.2, 2.8, 3.5:
        model = se.Ising(torch.zeros(10, 10), field * torch.linspace(0.5, 1, 10))
        yield f"independent spins, fields up to {field}: level {rejections(model, model, trials, 1)}"
    weights, b, c = torch.randn(50, 25) / 5, torch.randn(50), torch.randn(25)
    model, other = (se.BernoulliRBM(weights + size * torch.randn(50, 25), b, c) for size in (0, 0.05))
    level, power = rejections(model, model, trials, 50), rejections(other, model, trials // 5, 50)
    yield f"RBM: level {level}, with its weights perturbed by 0.05 {power}"


def speed(_: int) -> Iterator[str]:
    for model in se.Ising.lattice(10, 5), se.BernoulliRBM(torch.randn(100, 25) / 5, torch.randn(100), torch.randn(25)):
        for n in 2000, 10_000:
            (x, s, h), rows = sample(n, 100), model.requires_grad_(False).sample(n, burn_in=5)
            ours, rbf = best_times(
                partial(se.discrete_ksd_squared, rows, model), partial(se.ksd_squared, x, s, se.RBF(h))
            )
            yield f"{type(model).__name__}, n = {n:,}, d = 100: {ours / rbf:.1f} times the RBF KSD's time"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    groups = {group.__name__: group for group in (speed, relative, bounded, discrete, modes)}
    for group in sys.argv[2:] or groups:
        for line in groups[group](int(sys.argv[1]) if sys.argv[1:] else 1000):
            print(line, flush=True)
