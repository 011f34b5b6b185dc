"""The check's parts, and their joint verdict. docs/check.md describes them."""

from typing import NamedTuple

import torch
from torch import Tensor

from stein_ext._util.checks import ResultOverflowError
from stein_ext._util.run import BackendName
from stein_ext.diagnostics._calibration import Joint, draw_signs, largest_squares, quadratic
from stein_ext.diagnostics._dependence import block_size, memory_of, stretch_for
from stein_ext.diagnostics._equations import Equations, Standard, block_sums, marginal_scores
from stein_ext.diagnostics._quadratic import cross_moments, kernel_features
from stein_ext.draws import Draws

# Each part's share of the level. A sample without correlations gives the marginals' to the parameters' own equations.
_WEIGHTS = {"location": 0.2, "shape": 0.1, "marginal location": 0.1, "marginal shape": 0.05, "overall scale": 0.05}
_WEIGHTS |= {"dependence": 0.4, "kernel": 0.1}
_BORROWED_ROWS = 12  # the variance that the other half's estimates add to an equation of shape, in effective rows


class View(NamedTuple):
    """The parameters' equations, either given the others or in their marginals."""

    prefix: str  # of its parts' names
    equations: Equations
    blocks: Tensor  # (blocks, kinds, d)
    inflation: Tensor  # (kinds, d)
    t: Tensor  # (kinds, d): the standardised sums

    def part(self, kind: int) -> str:
        return self.prefix + ("shape" if kind else "location")


class Evidence(NamedTuple):
    standard: Standard
    views: list[View]
    overall_scale: float  # the standardised sum of all the scales' equations
    joint: Joint
    block_size: int
    memory: Tensor  # (d,): each parameter's longest

    @classmethod
    def of(cls, run: Draws, draws: int, generator: torch.Generator | None, backend: BackendName) -> "Evidence":
        (n, d), standard = run.rows.shape, Standard.of(run, backend)
        if not standard.scores.abs().max() < 1e140:
            raise ResultOverflowError("the scores, times the points' spread, are too large to square: check them")
        stretch, marginal = stretch_for(n), marginal_scores(standard, backend)
        systems = {"": Equations.of(standard.z, standard.scores, True, run, stretch)}
        if marginal is not None:
            systems["marginal "] = Equations.of(standard.z, marginal, False, run, stretch)
        memories = torch.stack([memory_of(equations, run, stretch) for equations in systems.values()])
        size = block_size(memories.max().item(), n, d, stretch)
        signs, inflations = draw_signs(draws, -(-n // size), generator), 1 + memories / size
        inflations[:, 1:] += _BORROWED_ROWS * (1 + 2 * memories[:, 1:]) / n

        parts, views, weights = {}, [], dict(_WEIGHTS)
        for (prefix, equations), inflation in zip(systems.items(), inflations, strict=True):
            blocks = block_sums(equations.sums, size // stretch)
            location, parts[prefix + "location"] = largest_squares(blocks[:, :1], signs, inflation[:1])
            shape, parts[prefix + "shape"] = largest_squares(blocks[:, 1:], signs, inflation[1:])
            views.append(View(prefix, equations, blocks, inflation, torch.cat([location, shape])))
        if marginal is None:
            weights |= {name: weights[name] + weights[f"marginal {name}"] for name in ("location", "shape")}

        together = views[0].blocks[:, 1:2].sum(2, keepdim=True)
        overall, parts["overall scale"] = largest_squares(together, signs, inflations[0, 1].mean())
        typical, is_dependent = inflations[:, :2].mean().item(), bool(memories.any())
        if d > 1:
            parts["dependence"] = quadratic(cross_moments(standard, size), signs, typical, is_dependent)
        if standard.z.any():
            parts["kernel"] = quadratic(kernel_features(standard, size, backend), signs, typical, is_dependent)
        return cls(standard, views, overall.item(), Joint(parts, weights), size, memories.amax((0, 1)))
