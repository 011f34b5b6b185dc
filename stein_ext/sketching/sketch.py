"""`Sketch`: a running KSD in fixed memory."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.checks import check_weights, is_finite, overflow_error
from stein_ext._util.inputs import as_count, check_generator
from stein_ext._util.random import draw_seed
from stein_ext._util.run import BackendName, Run
from stein_ext._util.spacing import evenly_spaced
from stein_ext._util.warn import warn
from stein_ext.intake import as_draws, checked
from stein_ext.intake.bounded import mappable_support, on_the_whole_space, said_of
from stein_ext.kernels import Kernel, Sum
from stein_ext.sketching.features import PILOT_ROWS, Estimate, Features, Rows, sketchable
from stein_ext.sketching.sources import InMemory
from stein_ext.types import Sample, Score

_FORMAT, _FEWEST_FEATURES, _MOST_FEATURES = 1, 48, 2**16


class Sketch:
    """A running KSD in fixed memory, with the methods of a torchmetrics metric.

    The `pilot` is any sample, of a few thousand points like those to come. It fixes the `kernel`'s bandwidth and the
    landmarks, and is not counted. Each term of the kernel gets so many `features`; four times as many at least halve
    the error. They are drawn by `generator`, and sketches can merge only if they have the same ones. `backend` is as in
    `ksd`.

    >>> x = torch.randn(10, 1000, 2, generator=torch.Generator().manual_seed(0))
    >>> sketch = Sketch(x[0])
    >>> for batch in x:
    ...     sketch.update(batch, 1 - batch)
    >>> sketch.n, round(sketch.compute().value.item(), 1)
    (10000, 1.2)
    """

    n: int
    """The rows that have been counted."""

    def __init__(
        self,
        pilot: Sample,
        kernel: Kernel | None = None,
        *,
        features: int = 512,
        generator: torch.Generator | None = None,
        backend: BackendName = "auto",
    ) -> None:
        check_generator(generator)
        run, kernel = Run.of(backend), sketchable(kernel)
        if not _FEWEST_FEATURES <= (count := as_count(features, "features")) <= _MOST_FEATURES:
            raise ValueError(f"features must be from {_FEWEST_FEATURES} to {_MOST_FEATURES:,}, not {count:,}")
        draws = as_draws(pilot, needs_scores=False)
        draws._check_finite(draws.rows, "pilot")
        if draws.model is not None and mappable_support(draws.model) is not None:
            draws = on_the_whole_space(draws, run, "score", False)
        source = InMemory(Rows(x := draws.rows.detach(), x, None), run)
        kernel, rng = source.resolved(kernel), np.random.default_rng(draw_seed(generator))
        kernel = _with_numbers(kernel, iter(_numbers_of(kernel)))  # copies, which no optimiser will move
        with torch.no_grad():
            self._features = Features.drawn(
                kernel, source.at(evenly_spaced(len(x), PILOT_ROWS)).x, None, count, rng, backend
            )
        self._backend = backend
        self.reset()

    @property
    def kernel(self) -> Kernel:
        """As it was resolved on the pilot. `ksd` under this kernel is what `compute` estimates."""
        return self._features.kernel

    def reset(self) -> None:
        """Forget the rows, and keep the features."""
        self.n, self._sums = 0, self._features.zeros()

    def update(self, x: Sample, score: Score | None = None, weights: Any = None) -> None:
        """Count a batch of rows, as `ksd` takes them. Chains are pooled. After an error, the sketch is as it was."""
        if getattr(x, "shape", None) == (0, self._features.anchor.shape[1]):
            return
        draws, anchor = checked(x, score, Run(self._backend), unconstrains=True, weights=weights), self._features.anchor
        if draws.rows.shape[1] != anchor.shape[1]:
            advice = ": pass one point as x[None]" * (draws.rows.shape == anchor.T.shape)
            raise ValueError(
                f"x has {draws.rows.shape[1]} columns, but the sketch's pilot has {anchor.shape[1]}{advice}"
            )
        if draws.rows.device != anchor.device:
            raise ValueError(f"x is on the device {draws.rows.device}, but the sketch's pilot is on {anchor.device}")
        if draws.weights is not None:
            check_weights(draws.weights[None], draws.rows[None], signed=True)
        if draws._space is not None:
            warn(f"{said_of(draws._space.model)}.")
        with torch.no_grad():
            sums = sum(map(self._features.sums, Rows(draws.rows, draws.scores, draws.weights).chunks()), self._sums)
        if not is_finite(sums):
            raise overflow_error(torch.float64)
        self.n, self._sums = self.n + len(draws.rows), sums

    def compute(self) -> Estimate:
        """The KSD of all the rows so far, in the pilot's dtype. A few rows with huge scores widen its error."""
        if not self.n:
            raise ValueError("the sketch has no rows yet: the pilot is not counted, so call update first")
        return self._features.estimate(self._sums, self._features.anchor.dtype)

    def merge(self, other: "Sketch") -> "Sketch":
        """Add the rows of a sketch with the same features to this one, which is returned."""
        if not isinstance(other, Sketch):
            raise TypeError(f"other must be a Sketch, not a {type(other).__name__}")
        mine, theirs = self._identity(), other._identity()
        if mine.keys() != theirs.keys() or not all(_are_equal(mine[key], theirs[key]) for key in mine):
            raise ValueError(
                "the sketches have other features, so they cannot merge: make one a copy.deepcopy of the other, or "
                "load its state_dict, and then reset it"
            )
        self.n, self._sums = self.n + other.n, self._sums + other._sums.to(self._sums.device)
        return self

    def _identity(self) -> dict[str, Any]:
        state = {"format": _FORMAT, "kernel": _outline(self.kernel), "anchor": self._features.anchor.cpu().clone()}
        for group, items in ("kernel", _numbers_of(self.kernel)), ("part", self._features.states()):
            state |= {
                f"{group}.{index}.{name}": _copied(value)
                for index, item in enumerate(items)
                for name, value in item.items()
            }
        return state

    def state_dict(self) -> dict[str, Any]:
        """Copies of its features, its kernel's numbers and its sums, which `torch.load` takes as they are."""
        return self._identity() | {"n": self.n, "sums": self._sums.cpu().clone()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Become the sketch that gave `state`. It must have had as many columns, and the same kind of kernel."""
        own = self.state_dict()
        if not isinstance(state, Mapping) or not _are_equal(state.get("format"), _FORMAT):
            raise ValueError(f"state must be what a Sketch's state_dict gave, in format {_FORMAT}")
        if state.get("kernel") != own["kernel"]:
            raise ValueError(f"the state's kernel is {state.get('kernel')}, but the sketch's is {own['kernel']}")
        if odd := sorted(own.keys() ^ state.keys()):
            raise ValueError(f"the state is damaged: only one of it and the sketch's own has {odd[0]!r}")
        if (d := state["anchor"].shape[-1]) != own["anchor"].shape[1]:
            raise ValueError(f"the state has {d} columns, but the sketch's pilot has {own['anchor'].shape[1]}")
        self._restore(self.kernel, state, self._sums.device)

    def _restore(self, kernel: Kernel, state: Mapping[str, Any], device: torch.device) -> None:
        groups: dict[str, dict[int, dict[str, Any]]] = {"kernel": {}, "part": {}}
        for key, value in state.items():
            if isinstance(value, Tensor) and not is_finite(value):
                raise ValueError(f"the state is damaged: {key!r} is not finite")
            if "." in key:
                group, index, name = key.split(".")
                groups[group].setdefault(int(index), {})[name] = _copied(value)
        kernel = _with_numbers(kernel, (groups["kernel"].get(index, {}) for index in range(len(kernel._tree()))))
        parts = [groups["part"][index] for index in sorted(groups["part"])]
        features = Features(kernel, state["anchor"].to(device, copy=True), parts, self._backend)
        if state["sums"].shape != features.zeros().shape:
            raise ValueError("the state is damaged: its sums are not those of its features")
        self._features, self.n, self._sums = features, as_count(state["n"], "n", 0), state["sums"].to(device, copy=True)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "kernel": self.kernel,
            "backend": self._backend,
            "device": str(self._sums.device),
            "state": self.state_dict(),
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        self._backend = stored["backend"]
        self._restore(stored["kernel"], stored["state"], torch.device(stored["device"]))

    def __repr__(self) -> str:
        return f"<Sketch: {self.n:,} rows of {self._features.anchor.shape[1]:,} columns, under {self.kernel}>"


def _copied(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool((a == b).all())
    return not isinstance(a, Tensor) and not isinstance(b, Tensor) and a == b


def _outline(kernel: Kernel) -> str:
    """Without its numbers."""
    name = next(kind.__name__ for kind in type(kernel).__mro__ if kind.__module__.startswith("stein_ext."))
    return f"{name}({', '.join(map(_outline, kernel._inner()))})"


def _numbers_of(kernel: Kernel) -> list[dict[str, Any]]:
    """For each kernel in its tree."""
    own = "c", "beta", "centre", "factor", "covariance", "constant_columns", "_is_diagonal"
    return [
        {
            name: _copied(vars(each)[name])
            for name in (*own, *["bandwidth", "preconditioner"] * (not each._inner()))
            if name in vars(each)
        }
        for each in kernel._tree()
    ]


def _with_numbers(kernel: Any, numbers: Iterator[dict[str, Any]]) -> Kernel:
    own, inner = next(numbers), [_with_numbers(each, numbers) for each in kernel._inner()]
    return Sum(*inner) if isinstance(kernel, Sum) else (kernel._around(*inner) if inner else kernel)._with(**own)
