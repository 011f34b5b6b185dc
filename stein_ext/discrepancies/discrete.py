"""The kernel Stein discrepancy of binary rows (Yang et al. 2018).

With x in ±1, the ratios aₗ = p(x with entry l flipped) / p(x), b likewise at y, and k = exp(-γ · Hamming distance),

    u = k [d + a·b - cosh γ Σ(aₗ + bₗ) + sinh γ Σ(aₗ + bₗ) xₗyₗ].

That is the difference of two ordinary Stein kernels of RBF(√(2 / γ)), on x padded with zeros. Their scores are chosen
so that the second is about γ times the first, and little cancels; docs/theory.md has them.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util.checks import ResultOverflowError, check_finite, narrowed
from stein_ext._util.inputs import as_companion, as_positive, check_choice
from stein_ext._util.run import BackendName, Run
from stein_ext._util.sums import finished, pair_mass
from stein_ext._util.windows import Window
from stein_ext.draws import Draws
from stein_ext.draws.functions import log_densities
from stein_ext.intake import as_draws
from stein_ext.kernels import RBF
from stein_ext.models.binary import as_bits
from stein_ext.types import HasLogRatios, LogDensity, Sample

MOST_LOG_RATIO = 300.0  # whose square still fits float64
_MOST_SINGLE_LOG_RATIO, _MOST_SINGLE_DECAY = 20.0, 4.0  # the latter is γd
_LEAST_GAMMA, _MOST_GAMMA = 1e-9, 10.0


def log_ratios_at(draws: Draws, model: Any) -> Tensor:
    """(n, d), in float64. The model defaults to the log mass that the draws hold."""
    x, model = draws.rows, draws.log_prob if model is None else model
    bits, wide = as_bits(x), x.detach().double()
    if callable(getattr(model, "log_ratios", None)):
        ratios = as_companion(draws._function(model.log_ratios, "log_ratios")(wide), "log_ratios", wide)
        if ratios.shape != x.shape:
            raise ValueError(f"log_ratios has shape {tuple(ratios.shape)}, but x has shape {tuple(x.shape)}")
    else:
        if bits.all():
            raise ValueError("x holds only ones, so its coding, 0/1 or ±1, is unknown: give a model with log_ratios")
        log_mass, flipped, ratios = draws._function(model, "model"), wide.min() + 1 - wide, torch.empty_like(wide)
        own, rows = log_densities(log_mass(wide), wide, "model"), wide.clone()
        for site in range(x.shape[1]):  # in place, since a copy for each site leaves the heap in pieces
            rows[:, site] = flipped[:, site]
            ratios[:, site] = log_densities(log_mass(rows), wide, "model") - own
            rows[:, site] = wide[:, site]
    check_finite(ratios.detach()[None], "the model's log ratios, as every state needs a positive probability,")
    return ratios


class BinaryPairs:
    def __init__(self, x: Tensor, log_ratios: Tensor, gamma: Any, backend: BackendName, progress: bool | None) -> None:
        d, largest = x.shape[1], log_ratios.max().item()
        gamma = 1 / d if gamma is None else as_positive(gamma, "gamma")
        if not _LEAST_GAMMA <= gamma <= _MOST_GAMMA:
            raise ValueError(f"gamma must lie between {_LEAST_GAMMA:g} and {_MOST_GAMMA:g}, not {gamma:g}")
        if largest > MOST_LOG_RATIO:
            raise ResultOverflowError(
                f"the result overflows torch.float64: row {int(log_ratios.amax(1).argmax())} of x is e^{largest:.0f} "
                "times less likely than a neighbour, so the model cannot have drawn it"
            )
        is_single = largest <= _MOST_SINGLE_LOG_RATIO and gamma * d <= _MOST_SINGLE_DECAY and gamma <= 0.5
        dtype = x.dtype if is_single else torch.float64
        spins, a, sinh = (2 * as_bits(x) - 1).to(dtype), log_ratios.exp(), math.sinh(gamma)
        kappa, half = math.sqrt(2 * sinh), gamma / 2
        shared = ((a - 1) * (kappa / 2) + half).to(dtype) * spins
        constant = math.sqrt(2 * d * half * kappa + (d - 1) * half + d * sinh**2)
        self.kernel = RBF(math.sqrt(2 / gamma))

        def pairs(scores: Tensor, extra: Tensor) -> Pairs:
            points = torch.cat([spins, torch.zeros_like(extra)], 1)
            return Pairs(points, torch.cat([scores, extra], 1), self.kernel, Run(backend, progress))

        self._first = pairs(shared + kappa * spins, (a - math.cosh(gamma)).to(dtype))
        self._second = pairs(shared, torch.full_like(spins[:, :1], constant))
        self._diagonal = ((a - math.exp(-gamma)).square() - math.expm1(-2 * gamma)).sum(1)

    def diagonal(self) -> Tensor:
        return self._diagonal

    def block_sums(self, ends: list[int], weights: Tensor | None) -> Tensor:
        return self.difference(lambda each: each.block_sums(ends, weights))

    def forms(self, multipliers: Tensor, window: Window) -> Tensor:
        return self.difference(lambda each: each.forms(multipliers, window))

    def total(self, window: Window) -> Tensor:
        return self.difference(lambda each: each.total(window))

    def difference(self, use: Callable[[Pairs], Tensor]) -> Tensor:
        return use(self._first).double() - use(self._second).double()


def discrete_ksd_squared(
    x: Sample,
    model: LogDensity | HasLogRatios | None = None,
    *,
    gamma: float | None = None,
    statistic: Literal["u", "v"] = "u",
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """Estimate KSD² for binary rows, coded 0/1 or ±1, with k = exp(-gamma · Hamming distance). `gamma` defaults to 1/d.

    `model` maps `(n, d)` rows to their unnormalised log mass, or has `.log_ratios(x)`: the `(n, d)` change of that if
    each entry is flipped. The result is differentiable in the model's parameters. `statistic` is as in `ksd_squared`.

    >>> discrete_ksd_squared([[0, 1], [1, 0]], lambda x: 0 * x.sum(1), gamma=1.0)
    tensor(-0.9302, dtype=torch.float64)
    """
    Run.of(backend, progress)
    check_choice(statistic, "statistic", ("u", "v"))
    draws = as_draws(x, needs_scores=False)
    points, pairs = draws.rows, BinaryPairs(draws.rows, log_ratios_at(draws, model), gamma, backend, progress)
    if len(points) == 1 and statistic == "v":
        return narrowed(pairs.diagonal()[0], points.dtype)
    value = pairs.difference(lambda each: each.discrepancy(draws.weights, "u"))
    if statistic == "v":
        weights = torch.ones_like(pairs.diagonal()) if draws.weights is None else draws.weights / draws.weights.max()
        total = value * pair_mass(weights, "u") + weights.square() @ pairs.diagonal()
        value = finished(total / pair_mass(weights, "v"), "v")
    return narrowed(value, points.dtype)
