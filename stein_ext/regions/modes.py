"""Which of a sample's separate modes each row lies in.

Along any direction, the points' variance times that of their scores is 1 for a normal, and far more across a valley. So
the directions where it is largest are searched for a valley, and each side is searched again.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.spacing import evenly_spaced
from stein_ext.draws import Draws
from stein_ext.gof._wild import wild_rows

_MOST_ROWS, _FEWEST_ROWS, _MOST_DEPTH = 2000, 5, 8
_MOST_MIXED_COLUMNS, _ROWS_PER_COLUMN, _DIRECTIONS = 200, 4, 3
_LEAST_PRODUCT, _SUSPECT_PRODUCT = 1.6, 2.0  # of those two variances
_TELLING_PRODUCT, _FEWER_ERRORS = 2.5, 0.7  # beyond which a valley is likely, and needs less showing
_LEAST_KINSHIP, _LEAST_DISTANCE, _MOST_DISTANCE = 0.35, 2.0, 6.0  # the last two in standard deviations
_WINDOWS = 1.0, 3.0, 9.0  # in the standard deviations that the scores imply
_LEAST_ERRORS, _MOST_DEPTH_SHARE = 1.8, 0.6  # by which a valley's count falls short of the lower peak's, and its share


class Modes(NamedTuple):
    labels: Tensor  # (n,)
    shares: Tensor  # (modes,), in float64. A burn-in has the label of the nearest mode, and no part in its share
    centres: Tensor  # (modes, d)

    @classmethod
    def of(cls, draws: Draws) -> "Modes | None":
        """None if there is only one."""
        x, weights, is_tame = draws.rows, draws.weights, ~wild_rows(draws)
        mass = is_tame.double() if weights is None else is_tame * weights
        some = representatives(mass, _MOST_ROWS)
        points, scores = x[some].double().cpu(), draws.scores[some].double().cpu()
        leaves = _merged(_leaves(x, _Leaf(torch.arange(len(x), device=x.device), points, scores), 0))
        if len(leaves) < 2 or len(modes := [leaf for leaf in leaves if leaf.is_a_mode()]) < 2:
            return None
        centres = torch.stack([leaf.points.mean(0) for leaf in modes]).to(x)
        labels, scale = torch.empty(len(x), dtype=torch.int64, device=x.device), draws.scores[some].abs().mean(0)
        for leaf in leaves:
            if not leaf.is_a_mode():
                labels[leaf.rows] = torch.cdist(x[leaf.rows] * scale, centres * scale).argmin(1)
                mass[leaf.rows] *= any(mode.reaches(leaf) for mode in modes)  # as a tail is, but no burn-in
        for label, leaf in enumerate(modes):
            labels[leaf.rows] = label
        shares = torch.stack([mass[labels == label].sum() for label in range(len(modes))])
        return cls(labels, shares / shares.sum(), centres)

    def centred(self, x: Tensor) -> Tensor:
        return x - self.centres[self.labels]

    def indicators(self) -> Tensor:
        """(n, modes), in float64, less the shares."""
        return torch.nn.functional.one_hot(self.labels, len(self.shares)) - self.shares


def may_have_a_valley(draws: Draws) -> bool:
    """Even one that too few rows cannot show."""
    rows = evenly_spaced(len(draws.rows), _MOST_ROWS)
    x, scores = (values[rows].double().cpu() for values in (draws.rows, draws.scores))
    x, scores = x - x.mean(0), scores - scores.mean(0)
    return any((x @ each).square().mean() > _SUSPECT_PRODUCT for each in _directions(x, scores))


def representatives(mass: Tensor, count: int) -> Tensor:
    """At most so many evenly spaced rows, each as often as its mass calls for."""
    if ((mass == 0) | (mass == mass.max())).all():
        rows = mass.nonzero()[:, 0]
        return rows[evenly_spaced(len(rows), count)]
    totals, count = mass.cumsum(0), min(count, 4 * len(mass))
    places = (torch.arange(count, device=mass.device, dtype=torch.float64) + 0.5) * (totals[-1] / count)
    return torch.searchsorted(totals, places).clamp_(max=len(mass) - 1)


class _Leaf(NamedTuple):
    """Some rows of the sample, for which a few points and their scores stand."""

    rows: Tensor
    points: Tensor
    scores: Tensor

    def is_a_mode(self) -> bool:
        """Stein's identities hold roughly within a mode, and not in a burn-in, a tail or a chain that stands still."""
        _, x, scores = self
        if len(x) < _FEWEST_ROWS:
            return False
        pulls, stiffness = (scores.mean(0) / scores.std(0)).nan_to_num_(0).abs(), ((x.mean(0) - x) * scores).mean(0)
        return bool(pulls.max() < 1 + 4 / len(x) ** 0.5 and 0.2 < stiffness[scores.any(0)].median() < 5)

    def reaches(self, smaller: "_Leaf") -> bool:
        """Whether that lies within its bulk, and is no burn-in."""
        return bool(
            (self.scores @ (smaller.points.mean(0) - self.points.mean(0))).square().mean()
            < _MOST_DISTANCE**2 + self.points.shape[1]
        )

    def kinship(self, smaller: "_Leaf") -> float:
        """About 1 for two parts of one mode, whose scores pull them together, and 0 for two modes."""
        gap = smaller.points.mean(0) - self.points.mean(0)
        pull, size = (self.scores.mean(0) - smaller.scores.mean(0)) @ gap, (self.scores @ gap).square().mean()
        return 1.0 if size < _LEAST_DISTANCE**2 else (pull / size).item()


def _leaves(x: Tensor, leaf: _Leaf, depth: int) -> list[_Leaf]:
    centre, cuts = leaf.points.mean(0), []
    points = leaf.points - centre
    if len(points) >= 2 * _FEWEST_ROWS and depth < _MOST_DEPTH:
        cuts = [
            (*_valley((points @ each).numpy()), each) for each in _directions(points, leaf.scores - leaf.scores.mean(0))
        ]
    errors, place, direction = max(cuts, key=lambda cut: cut[0], default=(0.0, 0.0, centre))
    if errors < (_FEWER_ERRORS if (points @ direction).square().mean() > _TELLING_PRODUCT else _LEAST_ERRORS):
        return [leaf]
    few, many = points @ direction < place, (x[leaf.rows] - centre.to(x.device)) @ direction.to(x.device) < place
    sides = (_Leaf(leaf.rows[a], leaf.points[b], leaf.scores[b]) for a, b in ((many, few), (~many, ~few)))
    return [each for side in sides for each in _leaves(x, side, depth + 1)]


def _merged(leaves: list[_Leaf]) -> list[_Leaf]:
    """A cut along one direction may go through a mode that another would have spared."""
    kept: list[_Leaf] = []
    for leaf in sorted(leaves, key=lambda each: -len(each.points)):
        kinships = [other.kinship(leaf) for other in kept]
        if kinships and kinships[k := int(np.argmax(kinships))] > _LEAST_KINSHIP and kept[k].reaches(leaf):
            kept[k] = _Leaf(*map(torch.cat, zip(kept[k], leaf, strict=True)))
        else:
            kept.append(leaf)
    return kept


def _directions(x: Tensor, scores: Tensor) -> list[Tensor]:
    """For centred rows. Along each, the scores have a variance of 1."""
    (n, d), forces = x.shape, scores.square().mean(0).sqrt()
    z = x * forces
    products, columns = z.square().mean(0).topk(min(d, _DIRECTIONS))
    found = [forces * (torch.arange(d) == k) for k in columns[products > _LEAST_PRODUCT]]
    if 1 < d <= min(_MOST_MIXED_COLUMNS, n / _ROWS_PER_COLUMN) and products.isfinite().all():
        unit = (scores / forces).nan_to_num_(0, 0, 0)
        root = torch.linalg.cholesky_ex(unit.T @ unit / n + 1e-10 * torch.eye(d)).L
        matrix = root.T @ (z.T @ z / n) @ root
        bar = max(_LEAST_PRODUCT, 1.1 * (1 + (d / n) ** 0.5) ** 4)  # with the noise of both estimates
        if not torch.linalg.cholesky_ex(bar * torch.eye(d) - matrix).info:
            return found
        values, vectors = torch.linalg.eigh(matrix)
        found += list(forces * (root @ vectors[:, values > _LEAST_PRODUCT][:, -_DIRECTIONS:]).T)
    return found


def _valley(values: np.ndarray) -> tuple[float, float]:
    """The deepest, in standard errors, and where it lies."""
    values = np.sort(values)
    places, gaps, best = (values[1:] + values[:-1]) / 2, np.diff(values), (0.0, 0.0)
    for window in _WINDOWS:
        counts = np.searchsorted(values, places + window / 2) - np.searchsorted(values, places - window / 2)
        peaks = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
        errors = np.where(counts < _MOST_DEPTH_SHARE * peaks, (peaks - counts) / np.sqrt(peaks + counts + 1e-9), 0)
        errors *= np.square(1 - counts / np.maximum(peaks, 1))  # a clean gap cuts no mode
        k = (errors + 1e-6 * gaps / (gaps + 1) * (errors > 0)).argmax()
        best = max(best, (float(errors[k]), float(places[k])))
    return best
