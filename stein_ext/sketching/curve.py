"""The KSD of a long chain's prefixes."""

from bisect import bisect_right

import numpy as np
import torch

from stein_ext._pairs import Pairs
from stein_ext.kernels import Kernel
from stein_ext.sketching.approximation import shared_features
from stein_ext.sketching.heavy import Heavy
from stein_ext.sketching.sources import Source

_EXACT_ROWS, _EXACT_POINTS, _FEATURES, _POINTS = 3000, 200, 768, 60


@torch.no_grad()
def prefix_estimates(source: Source, kernel: Kernel) -> np.ndarray:
    """(3, points): some lengths, the KSD of those prefixes, and its error. The first are exact."""
    kernel, first = source.resolved(kernel), source.at(np.arange(min(source.n, _EXACT_ROWS)))
    exact = Pairs(first.x, first.scores, kernel, source.run.quiet()).cumulative(first.weights).tolist()
    lengths = sorted({*np.geomspace(1, len(exact), _EXACT_POINTS).round().astype(int).tolist()})
    points = [(length, exact[length - 1], 0.0) for length in lengths]
    if source.n == len(exact):
        return np.array(points).T
    features = shared_features(source, kernel, _FEATURES, torch.Generator().manual_seed(0))
    stops = sorted(set(np.geomspace(len(exact), source.n, _POINTS).round().astype(int).tolist()) - {len(exact)})
    sums, heavy, done = features.zeros(), Heavy.of(source, features), 0
    against = sums.new_zeros(0 if heavy is None else len(heavy.places))
    with source.run.bar("sketch", source.n) as bar:
        for chunk in source.chunks():
            start, end = done, done + len(chunk.x)
            for stop in sorted({*stops[bisect_right(stops, start) : bisect_right(stops, end)], end}):
                sums += features.sums(piece := chunk.at(slice(done - start, stop - start)))
                against += 0 if heavy is None else heavy.against(piece, features, source)
                if (done := stop) not in stops or not sums[0] > 0:
                    continue
                if heavy is None or not (is_in := heavy.places < stop).any():
                    estimate = features.estimate(sums, source.like.dtype)
                else:
                    estimate = Heavy(heavy.rows.at(is_in), heavy.places[is_in]).estimate(
                        features, sums, against[is_in], source
                    )
                points.append((stop, estimate.value.item(), estimate.error.item()))
            bar.advance(len(chunk.x))
    return np.array(points).T
