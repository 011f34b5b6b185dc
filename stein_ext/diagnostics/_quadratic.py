"""The parts of the check that add up very many equations. Each gives the inner products of its blocks' sums."""

import math

import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util.ranges import slices
from stein_ext._util.run import BackendName, Run
from stein_ext._util.spacing import evenly_spaced
from stein_ext.diagnostics._equations import Standard, block_sums, soft
from stein_ext.gof.nystrom import projection
from stein_ext.kernels import Whitened
from stein_ext.kernels.base import widened

_VALUES_AT_ONCE = 2**22
_LANDMARKS = 200
_LOCATION_SHARE = 1 / 8  # of the noise, beside that of the cross moments


def _in_blocks(values: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, 0, 0, -len(values) % size)).unflatten(0, (-1, size))


def cross_factors(standard: Standard) -> list[Tensor]:
    """Each score, and each parameter about its mean, at unit size."""
    f = soft(standard.z)
    f -= f.mean(0)
    return [(values / values.square().mean(0).sqrt()).nan_to_num_(0, 0, 0) for values in (standard.scores, f)]


def cross_moments(standard: Standard, size: int) -> Tensor:
    """Of the equations sₐ f(z_b) for a ≠ b, which see a wrong dependence, and of the sₐ, which see many small shifts.

    By whichever way takes fewer products.
    """
    s, f = (_in_blocks(values, size) for values in cross_factors(standard))
    (count, _, d), n = s.shape, len(standard.z)
    own, locations, probes = (s * f).sum(1), s.sum(1), f[:, 0]
    weight = math.sqrt(_LOCATION_SHARE * (probes @ probes.T).fill_diagonal_(0).square().mean())
    gram = weight * locations @ locations.T - own @ own.T
    if n * n < (n + count * count) * d:
        for part in slices(count, max(1, _VALUES_AT_ONCE // (n * size))):
            first, second = (values[part].flatten(0, 1) @ values[: part.stop].flatten(0, 1).T for values in (s, f))
            sums = first.mul_(second).view(-1, size, part.stop, size).sum((1, 3))
            gram[part, : part.stop] += sums
            gram[: part.start, part] += sums[:, : part.start].T
        return gram
    for part in slices(d, max(1, _VALUES_AT_ONCE // (count * d))):
        moments = (s[..., part].mT @ f).flatten(1)
        gram.addmm_(moments, moments.T)
    return gram


def kernel_features(standard: Standard, size: int, backend: BackendName) -> Tensor:
    """Of the whitened IMQ kernel's witness, projected onto a few rows as in the Nyström test."""
    z, scores = standard.z, standard.scores
    kernel = widened(Whitened().resolved(z, backend=backend), 0.5, z)  # the other parts see the widest features
    rows = evenly_spaced(len(z), min(_LANDMARKS, max(2, len(z) // 4)))
    pairs = Pairs(z[rows], scores[rows], kernel, Run(backend))
    sums = []
    for part in slices(len(z), size * max(1, _VALUES_AT_ONCE // (size * len(rows)))):
        sums.append(block_sums(pairs.gram((z[part], scores[part])).T, size))
    features = torch.cat(sums) @ projection(pairs.gram(), torch.float32).T
    return features @ features.T
