"""Finding a log density's modes, and a Gaussian about each. All of it is in float64."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from stein_ext._util import random as _random
from stein_ext._util.memory import check_fits
from stein_ext._util.spacing import evenly_spaced
from stein_ext.draws.functions import log_densities

MOST_MODES = 32
_OWN_STARTS, _SCATTERS, _STARTS_PER_SCATTER = 48, (1.0, 3.0, 10.0, 30.0, 100.0), 40
_MOST_STEPS, _MOST_CANDIDATES = 200, 2 * MOST_MODES
_NEGLIGIBLE_LOG_MASS = 12.0  # below the heaviest mode's


class Density:
    def __init__(self, log_prob: Callable[[Tensor], Tensor]) -> None:
        self._function = log_prob

    def raw(self, x: Tensor) -> Tensor:
        return log_densities(self._function(x), x, "log_prob")

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        """Where it is undefined, there is no mass."""
        return self.raw(x).nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def with_slopes(self, x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """By autograd, or for a NumPy or JAX function by differences, in steps that suit each coordinate's `scale`."""
        with torch.inference_mode(False), torch.enable_grad():
            values = self.raw((points := x.clone().requires_grad_()) + 0)
            slopes = torch.autograd.grad(values.sum(), points, allow_unused=True)[0] if values.requires_grad else None
        if slopes is None:
            steps = (1e-3 * scale).diag()
            slopes = torch.stack([(self(x + step) - self(x - step)) / (2 * step.sum()) for step in steps], 1)
        is_usable = values.isfinite() & slopes.isfinite().all(1)
        return values.detach().where(is_usable, -torch.inf), slopes.where(is_usable[:, None], 0)


class Mode(NamedTuple):
    centre: Tensor
    root: Tensor  # lower triangular: the Gaussian's covariance is root rootᵀ
    height: float  # log p at the centre

    @property
    def log_volume(self) -> float:
        return self.root.diagonal().log().sum().item()

    def standardised(self, x: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.root, (x - self.centre).T, upper=False).T


def spread_of(rows: Tensor) -> Tensor:
    spread = rows.std(0)
    return spread.where(spread > 0, 1)


def mode_at(density: Density, centre: Tensor, scale: Tensor) -> tuple[Mode, bool]:
    """And whether it is a peak. The curvature is taken over half a standard deviation, so a cusp has one too."""
    root, d = (0.02 * scale).diag(), len(centre)
    for _ in range(4):
        points = torch.cat([centre + root.T / 2, centre - root.T / 2, centre[None]])
        heights, slopes = density.with_slopes(points, root.norm(dim=1))
        bend = (slopes[d:-1] - slopes[:d]) @ root
        if not bend.abs().max() < 1e150:
            return Mode(centre, root, heights[-1].item()), False
        values, vectors = torch.linalg.eigh((bend + bend.T) / 2)
        wider = root @ vectors / values.abs().clamp(1e-4, 1e12).sqrt()
        upper = torch.linalg.qr(wider.T, mode="r").R
        root = upper.T * upper.diagonal().sign()
        if values.min() > 0.5 and values.max() < 2:
            break
    is_peak = bool(values.min() > 1e-3 and heights[-1] >= heights[:-1].max())
    return Mode(centre, root, heights[-1].item()), is_peak


def _starts(rows: Tensor, scale: Tensor, generator: torch.Generator | None) -> tuple[Tensor, int]:
    """Some of the rows, how many, and more: their images under common symmetries, and a scatter at several scales."""
    own, d = rows[evenly_spaced(len(rows), _OWN_STARTS)], rows.shape[1]
    few = own[:: max(1, len(own) // 12)]
    shuffled = few.gather(1, _random.uniform(few.shape, few, generator).argsort(1))
    noise = _random.normal((len(_SCATTERS), _STARTS_PER_SCATTER // 2, d), rows, generator)
    offsets = (noise * noise.new_tensor(_SCATTERS)[:, None, None] * scale).flatten(0, 1)
    return torch.cat([own, -few, few.flip(1), shuffled, rows.mean(0) + offsets, rows.mean(0) - offsets]), len(own)


def _climbed(density: Density, starts: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """BFGS from all the starts at once. A step that fails is shortened, and the others do not wait for it."""
    (count, d), x = starts.shape, starts.clone()
    heights, slopes = density.with_slopes(x, scale)
    inverse = torch.eye(d, dtype=x.dtype, device=x.device).repeat(count, 1, 1)  # in units of the scale
    lengths = 0.1 / (slopes * scale).norm(dim=1).clamp(min=0.1)  # a long first step could leave a narrow mode
    active, is_fresh = heights.isfinite().nonzero()[:, 0], torch.ones_like(heights, dtype=torch.bool)
    for _ in range(_MOST_STEPS):
        if not len(active):
            break
        matrix, slope, length = inverse[active], slopes[active] * scale, lengths[active]
        step = length[:, None] * (matrix @ slope[..., None])[..., 0]
        step *= (1e3 / step.norm(dim=1, keepdim=True)).clamp(max=1)
        promise, trial = (step * slope).sum(1), x[active] + step * scale
        new_heights, new_slopes = density.with_slopes(trial, scale)
        is_better = new_heights > heights[active] + 1e-4 * promise
        change = slope - new_slopes * scale
        bend = (change * step).sum(1)
        learns = is_better & (bend > 1e-8 * change.norm(dim=1) * step.norm(dim=1))
        size = torch.where(learns & is_fresh[active], bend / change.square().sum(1), 1)
        matrix *= size[:, None, None]
        rate, pulled = torch.where(learns, 1 / bend, 0)[:, None], (matrix @ change[..., None])[..., 0]
        half = rate * ((1 + rate * (change * pulled).sum(1, keepdim=True)) / 2 * step - pulled)
        inverse[active] = matrix.baddbmm_(torch.stack([half, step], 2), torch.stack([step, half], 1))
        moved = active[is_better]
        x[moved], heights[moved], slopes[moved] = trial[is_better], new_heights[is_better], new_slopes[is_better]
        is_fresh[active] &= ~learns
        lengths[active] = torch.where(learns, 1, torch.where(is_better, 3 * length, length / 4))
        active = active[(promise > 1e-5) | (is_better & ~learns & (promise > 1e-30))]
    return x, heights


def find_modes(density: Density, rows: Tensor, generator: torch.Generator | None, hints: Tensor | None) -> list[Mode]:
    """From starts in and around the rows, and any `hints`. A negligible mode counts only if some rows lead to it."""
    scale = spread_of(rows)
    starts, own = _starts(rows, scale, generator)
    starts = starts if hints is None else torch.cat([starts, hints])
    check_fits(
        24 * len(starts) * rows.shape[1] ** 2, rows.device, f"a search in {rows.shape[1]:,} dimensions", "; pass modes"
    )
    ends, heights = _climbed(density, starts, scale)
    modes: list[Mode] = []
    is_left, is_visited = heights.isfinite(), []
    for _ in range(_MOST_CANDIDATES):
        if not is_left.any():
            break
        best = int(heights.where(is_left, -torch.inf).argmax())
        mode, is_peak = mode_at(density, ends[best], scale)
        is_near = mode.standardised(ends).norm(dim=1) < 1
        if is_peak and all(_has_valley(density, mode, other) for other in modes):
            modes.append(mode)
            is_visited.append(bool(is_near[:own].any()))
        is_left &= ~is_near
        is_left[best] = False
    masses = [mode.height + mode.log_volume for mode in modes]
    ranked = sorted(range(len(modes)), key=lambda k: (not is_visited[k], -masses[k]))
    return [modes[k] for k in ranked if is_visited[k] or masses[k] > max(masses) - _NEGLIGIBLE_LOG_MASS][:MOST_MODES]


def _has_valley(density: Density, mode: Mode, other: Mode) -> bool:
    shares = torch.linspace(0, 1, 33, dtype=torch.float64, device=mode.centre.device)[1:-1, None]
    return bool(density(mode.centre.lerp(other.centre, shares)).min() < min(mode.height, other.height) - 1e-3)
