"""The rows of .npy files, which a sketch reads from the disk in each pass."""

import argparse
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.memory import check_fits
from stein_ext._util.run import Run
from stein_ext._util.spacing import evenly_spaced
from stein_ext.cli.inputs import check_burn_in, paths_of
from stein_ext.kernels import Kernel
from stein_ext.readers.chains import check_columns, check_pair
from stein_ext.readers.npy import NpyFile
from stein_ext.sketching.features import Rows, chunk_rows
from stein_ext.sketching.sources import InMemory, Source


class Streamed(Source):
    """The chains after their burn-in, end to end."""

    def __init__(self, files: list[NpyFile], scores: list[NpyFile], options: argparse.Namespace) -> None:
        self._files, self._burn_in = list(zip(files, scores, strict=True)), options.burn_in
        for x, score in self._files:
            check_pair(x.path, x.shape, score.path, score.shape, x.path.samefile(score.path))
            check_columns(x.path, x.shape, files[0].path, files[0].shape)
        check_burn_in(options, min(x.shape[1] for x in files))
        self.chains, self.run = sum(x.shape[0] for x in files), Run(options.backend, options.progress)
        self._starts = np.cumsum([0, *(x.shape[0] * (x.shape[1] - options.burn_in) for x in files)])
        self.n, is_narrow = int(self._starts[-1]), all(x.dtype.kind == "f" and x.dtype.itemsize < 8 for x in files)
        dtype = getattr(torch, options.dtype or ("float32" if is_narrow else "float64"))
        self.like = torch.empty(0, files[0].shape[2], dtype=dtype, device=options.device)
        for first, second in combinations(files, 2):
            if first.shape == second.shape and all(first.at(rows).equal(second.at(rows)) for rows in _pieces(first)):
                raise ValueError(f"{second.path} holds the same draws as {first.path}")

    @classmethod
    def of(cls, options: argparse.Namespace, outputs: Sequence[Path | None]) -> "Streamed | None":
        """None unless they are all .npy files."""
        paths, score_paths = paths_of(options, outputs)
        if len(paths) != len(score_paths) or options.array or options.scores_array:
            return None
        files = list(filter(None, map(NpyFile.of, [*paths, *score_paths])))
        return cls(files[: len(paths)], files[len(paths) :], options) if len(files) == 2 * len(paths) else None

    def chunks(self) -> Iterator[Rows]:
        step = chunk_rows(self.like.shape[1], self.like.device)
        return (self.at(np.arange(first, min(self.n, first + step))) for first in range(0, self.n, step))

    def at(self, rows: np.ndarray) -> Rows:
        parts, ends = [], rows.searchsorted(self._starts)
        for index in np.flatnonzero(np.diff(ends)):
            (x, scores), own = self._files[index], rows[ends[index] : ends[index + 1]] - self._starts[index]
            if self._burn_in:
                own += (own // (x.shape[1] - self._burn_in) + 1) * self._burn_in
            parts.append(Rows(x.at(own).to(self.like), scores.at(own).to(self.like), None))
        return parts[0] if len(parts) == 1 else Rows.joined(parts)

    def exact(self, kernel: Kernel) -> Tensor:
        size = 4 * self.n * self.like.shape[1] * self.like.element_size()
        check_fits(size, self.like.device, "the exact sum, which this --rtol needs,", ": raise --rtol")
        return InMemory(self.at(np.arange(self.n)), self.run).exact(kernel)


def _pieces(file: NpyFile) -> Iterator[np.ndarray]:
    """A few rows first, which tell nearly any two files apart."""
    count, step = file.shape[0] * file.shape[1], chunk_rows(file.shape[2], torch.device("cpu"))
    yield evenly_spaced(count, 2)
    yield from (np.arange(first, min(count, first + step)) for first in range(0, count, step))
