"""A part's Σ wᵢwⱼuᵢⱼ, from a few sums over the rows. docs/theory.md derives it.

Everything here is at unit bandwidth, about a centre. The features and the estimates are on the host, in float64.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext import _ops
from stein_ext._pairs import spectra
from stein_ext._pairs.parts import Part, View
from stein_ext._util.run import Run
from stein_ext._util.spacing import evenly_spaced, lower_median

State = dict[str, Tensor]
ALIGNMENT, _MOST_LANDMARKS, _PIVOTS_AT_ONCE = 48, 768, 24  # the first is a whole number of every CPU's strips
_LEAST_RIDGE, _TYPICAL_RIDGE, _ROUNDING_SHARE = 1e-9, 1e-4, 1e-4  # the last of the head, that rounding may add
_PROBE_ROWS, _PROBE_RADII, _PROBE_DIRECTIONS = 256, 16, 4
_LARGEST_FLOAT32 = 1e15
_FLAT, _THICKNESS, _MOST_ROTATED_COLUMNS = 0.003, 0.3, 256  # the first two in bandwidths, over all the columns


class Scaled(NamedTuple):
    """A chunk of rows, as a part takes them."""

    x: Tensor
    scores: Tensor
    weights: Tensor | None  # in float64, with the tilt's factor
    sizes: Tensor  # |w| √u of each row with itself


class Square(NamedTuple):
    """An estimate of Σ wᵢwⱼuᵢⱼ."""

    value: Tensor
    variance: float
    slack: float  # for rounding, and for what the variance cannot show


def _thickened(pilot: Tensor, rng: np.random.Generator) -> Tensor:
    """The witness varies across a flat sample too, which landmarks within it could not show."""
    d, centred = pilot.shape[1], pilot - pilot.mean(0)
    if d <= _MOST_ROTATED_COLUMNS:
        squares, axes = torch.linalg.eigh(centred.T @ centred)
    else:
        squares, axes = centred.square().sum(0), None
    if not (is_flat := squares < len(pilot) * _FLAT**2 / d).any():
        return pilot
    noise = torch.from_numpy(rng.standard_normal(pilot.shape)) * is_flat * (_THICKNESS / d**0.5)
    return pilot + (noise if axes is None else noise @ axes.T)


class PartFeatures:
    """What the two kinds share."""

    size: int  # of its sums

    def __init__(self, part: Part, centre: Tensor) -> None:
        bandwidth, self._preconditioner = part.kernel[:2]
        self.part, self.centre, (self._profile, stretch, gain) = part, centre, _ops.shape_of(*part.kernel[2:])
        self._length = (bandwidth if isinstance(bandwidth, float) else bandwidth.reshape(()).cpu().double()) * stretch
        self.gain = torch.as_tensor(part.gain, dtype=torch.float64).cpu() * gain / self._length**2
        self._d, self._own_u = len(centre), float(len(centre))

    def scaled(self, view: View, weights: Tensor | None, dtype: torch.dtype) -> Scaled:
        (x, scores), factor = view.points(), view.factor
        x, scores = ((x[0] - self.centre) / self._length).to(dtype), (scores[0] * self._length).to(dtype)
        sizes = torch.linalg.vector_norm(scores.detach(), dim=1).square_().add_(self._own_u).sqrt_()
        if dtype == torch.float32 and not max(sizes.max(), *map(abs, x.detach().aminmax())) < _LARGEST_FLOAT32:
            return self.scaled(view._replace(x=view.x.double(), score=view.score.double()), weights, torch.float64)
        if factor is not None:
            weights = factor[0] if weights is None else weights * factor[0]
        return Scaled(x, scores, weights, sizes if weights is None else sizes * weights.detach().abs())

    def state(self) -> State:
        return {"centre": self.centre}

    def sums(self, rows: Scaled, backend: Any) -> Tensor:
        raise NotImplementedError

    def square(self, sums: Tensor, rounding: float) -> Square:
        """`rounding` is the rows' total size, times their precision."""
        raise NotImplementedError


class Moments(PartFeatures):
    """The linear kernel has d (d + 1) features, and so is exact."""

    def __init__(self, part: Part) -> None:
        profile: Any = part.kernel.profile
        super().__init__(part, profile.parameters[0][0, 0])
        self.size, self._c = self._d * (self._d + 1), profile.c

    def sums(self, rows: Scaled, backend: Any) -> Tensor:
        weights = torch.ones_like(rows.sizes, dtype=torch.float64) if rows.weights is None else rows.weights
        sums = (rows.scores * weights[:, None]).T @ torch.nn.functional.pad(rows.x.double(), (0, 1), value=self._c)
        return (sums + weights.sum() * torch.eye(*sums.shape).to(sums)).flatten()

    def square(self, sums: Tensor, rounding: float) -> Square:
        return Square(sums.square().sum(), 0.0, 2 * rounding * sums.detach().norm().item())


class Waves(PartFeatures):
    """The witness at a few landmarks, which gives most of its norm, and random frequencies for the rest."""

    def __init__(self, part: Part, centre: Tensor, **features: Tensor) -> None:
        """The `frequencies` are in turns."""
        super().__init__(part, centre)
        self._whitener = torch.ones(self._d, dtype=torch.float64)
        if self._preconditioner is not None:
            metric: Any = _ops.metric_for(self._preconditioner.detach(), self._whitener, "torch")
            self._whitener = metric.whitener / metric.stretch
        self._own_u = self._profile.derivatives(torch.zeros(())).slope.item() * self._whitener.square().sum().item()
        if features:
            self._take(**features)

    def _take(self, landmarks: Tensor, frequencies: Tensor, shares: Tensor) -> None:
        self.landmarks, self.frequencies, self.shares = landmarks, frequencies, shares
        self.size = landmarks.numel() + 2 * len(frequencies) * (self._d + 1)

    @classmethod
    def drawn(cls, part: Part, importance: Tensor | None, count: int, rng: np.random.Generator) -> "Waves":
        """For the part's own rows, as a pilot. The features are float32 numbers, so that either dtype has the same."""
        x = part.rows.x[0].detach()
        waves = cls(part, lower_median(x[:: -(-len(x) // _PROBE_ROWS)], 0))
        pilot = ((x - waves.centre).cpu().double() / float(waves._length)).clamp(-1e15, 1e15)
        pilot = _thickened(pilot, rng).float().double()
        chances = torch.ones(len(x), dtype=torch.float64) if importance is None else importance.cpu().double()
        if part.rows.factor is not None:
            chances = chances * (part.rows.factor[0].detach() / part.rows.factor.detach().max()).cpu().square()
        most = min(_MOST_LANDMARKS, count // 3 // ALIGNMENT * ALIGNMENT or count // 3)
        waves.landmarks = pilot[waves._pivots(pilot, chances, most, rng)]
        kind, needs = waves._profile, lambda radii, masses: waves._chances(pilot, radii, masses, rng)
        rates, shares = map(
            torch.from_numpy, spectra.drawn(kind.name, kind.beta, waves._d, count - len(waves.landmarks), needs, rng)
        )
        rates = rates * waves._whitener if waves._whitener.ndim == 1 else rates @ waves._whitener
        waves._take(waves.landmarks, (rates / (2 * math.pi)).float().double(), shares)
        return waves

    def state(self) -> State:
        return super().state() | {"landmarks": self.landmarks, "frequencies": self.frequencies, "shares": self.shares}

    def _white(self, x: Tensor) -> Tensor:
        return x * self._whitener if self._whitener.ndim == 1 else x @ self._whitener.T

    def _kernel(self, a: Tensor, b: Tensor, mode: str = "use_mm_for_euclid_dist") -> Tensor:
        return self._profile.value(torch.cdist(self._white(a), self._white(b), compute_mode=mode).square_())

    def _pivots(self, pilot: Tensor, chances: Tensor, count: int, rng: np.random.Generator) -> list[int]:
        """By randomly pivoted Cholesky: a row is drawn by how much of it the earlier ones leave unexplained."""
        factor, left, chosen = pilot.new_zeros(len(pilot), count), torch.ones_like(chances), list[int]()
        while len(chosen) < count and (odds := (left * (left > _LEAST_RIDGE * 1e3) * chances).numpy()).any():
            size = min(_PIVOTS_AT_ONCE, count - len(chosen), int(np.count_nonzero(odds / odds.sum())))
            picks, done = rng.choice(len(pilot), size, replace=False, p=odds / odds.sum()), len(chosen)
            columns = self._kernel(pilot, pilot[picks]).addmm_(factor[:, :done], factor[picks, :done].T, alpha=-1)
            values, vectors = torch.linalg.eigh(columns[picks])
            factor[:, done : done + size] = new = columns @ (vectors * (values.clamp(min=0) + 1e-7).rsqrt())
            left -= new.square().sum(1)
            left[picks] = 0
            chosen += picks.tolist()
        return chosen or [0]

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor]:
        values, vectors = torch.linalg.eigh(
            self._kernel(self.landmarks, self.landmarks, "donot_use_mm_for_euclid_dist")
        )
        return values.clamp_(min=0)[:, None], vectors

    @cached_property
    def _own_waves(self) -> Tensor:
        """(2, frequencies, landmarks), in the basis of the spectrum."""
        angles = 2 * math.pi * self.frequencies @ self.landmarks.T
        return torch.stack([angles.cos(), angles.sin()]) @ self._spectrum[1]

    def _chances(self, pilot: Tensor, radii: np.ndarray, masses: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Mostly by how much of a wave the landmarks miss; and partly by where a wrong model, or anything, may show."""
        some, (values, vectors) = pilot[evenly_spaced(len(pilot), _PROBE_ROWS)], self._spectrum
        ends = radii[np.searchsorted(np.cumsum(masses), [1e-3, 1 - 1e-4]).clip(max=len(radii) - 1)]
        probes = np.geomspace(max(ends[0], 1e-4 * ends[1]), ends[1], _PROBE_RADII)
        ways = rng.standard_normal((_PROBE_RADII, _PROBE_DIRECTIONS, self._d))
        rates = torch.from_numpy(ways * (probes[:, None] / np.linalg.norm(ways, axis=2))[..., None]).flatten(0, 1)
        guess = self._kernel(some, self.landmarks) @ vectors / (values.T + _TYPICAL_RIDGE) @ vectors.T
        here, there = (self._white(each) @ rates.T for each in (some, self.landmarks))
        missed = sum((wave(here) - guess @ wave(there)).square().mean(0) for wave in (torch.cos, torch.sin))
        shares = np.log(np.asarray(missed).reshape(_PROBE_RADII, -1).mean(1).clip(1e-8, 4))
        missed_shares = np.exp(np.interp(np.log(radii), np.log(probes), shares))
        spread = max(self._white(some).square().sum(1).median().item(), 1e-6) / self._d
        noise = masses * (self._d / spread + radii**2)
        bias = (
            masses
            * missed_shares
            * np.exp(-self._d / 2 * np.log1p(2 * radii**2 * spread / self._d).clip(max=600 / self._d))
        )
        mixture = (noise * missed_shares, 1.0), (noise, 0.15), (bias, float(np.clip(10 * missed_shares[0], 0.1, 0.7)))
        return sum((each * (share / each.sum()) for each, share in mixture), np.zeros_like(masses))

    def sums(self, rows: Scaled, backend: Any) -> Tensor:
        (x, scores, weights, _), unit = rows, 1.0
        values = torch.nn.functional.pad(scores, (0, 1), value=1.0)
        if weights is not None:
            weights = weights / (unit := weights.detach().abs().max().item() or 1.0)
            values = values * weights[:, None].to(x.dtype)
        kernel = self.part.kernel._replace(bandwidth=1.0, c=1.0)
        at, frequencies = (each.to(x)[None] for each in (self.landmarks, self.frequencies))

        def witness(weights: Tensor | None) -> Tensor:
            own = None if weights is None else weights[None]
            return _ops.witness(x[None], scores[None], at, kernel, Run(backend, False, False), own).double() * len(x)

        if weights is not None and (is_negative := weights < 0).any():
            field = witness(weights * ~is_negative) - witness(-weights * is_negative)
        else:
            field = witness(weights)
        waves = _ops.fourier_sums(x[None], values[None], frequencies, backend)
        return torch.cat([field.flatten(), waves.flatten()]) * unit

    def square(self, sums: Tensor, rounding: float) -> Square:
        (values, vectors), count = self._spectrum, self.landmarks.numel()
        field, waves = vectors.T @ sums[:count].view(-1, self._d), sums[count:].view(2, -1, self._d + 1)
        # Any coefficients give an unbiased estimate. The ridge keeps them from magnifying the sums' rounding.
        least = max((field.detach().square() / (values + 1)).sum().item(), 1e-300)
        ridge = min(1e300, max(_LEAST_RIDGE, len(values) * rounding**2 / (_ROUNDING_SHARE * least)))
        coefficients = field / (values + ridge)
        head = (coefficients * (2 * field - values * coefficients)).sum()
        (cosines, sines), rates = waves, 2 * math.pi * self.frequencies
        whole = torch.stack([cosines[:, :-1] - rates * sines[:, -1:], sines[:, :-1] + rates * cosines[:, -1:]])
        terms = (whole - self._own_waves @ coefficients).square().sum((0, 2)) * self.shares
        own, size = terms.detach(), coefficients.detach().norm().item()
        # Neighbours have like lengths, so their differences show the noise that is left. A large one hints at larger.
        variance = own.diff().square().mean().item() * len(own) / 2
        slack = (own.max() - own.mean()).item() / 2 + 2 * rounding * (
            size / self._d**0.5 + rounding * (1 / (values + ridge)).sum().item()
        )
        return Square(head + terms.sum(), variance, slack)
