"""Names for what the functions take."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from numpy.typing import ArrayLike
from torch import Tensor


class HasScore(Protocol):
    """A model that gives ∇ log p at `(n, d)` points, as `GaussBernRBM` does."""

    def score(self, x: Any, /) -> Any: ...


class HasLogProb(Protocol):
    """A model that gives log p, up to a constant, as a `torch.distributions.Distribution` does."""

    def log_prob(self, x: Any, /) -> Any: ...


class HasLogRatios(Protocol):
    """A binary model that gives the `(n, d)` change of log p if each entry is flipped, as `Ising` does."""

    def log_ratios(self, x: Any, /) -> Any: ...


Points: TypeAlias = Tensor | ArrayLike
"""A row for each point: a tensor, a NumPy or JAX array, a data frame or nested lists."""
Chains: TypeAlias = Points | Sequence[Points]
"""Points, an array of `(chains, n, d)`, or a list of chains of any lengths."""
File: TypeAlias = str | os.PathLike[str]
"""A path."""
Sample: TypeAlias = Chains | Mapping[Any, Any] | File | Iterable[Any]
"""Points, chains, a dict or another tree of variables, one file or several, or `Draws`."""
Model: TypeAlias = Callable[[Any], Any] | HasScore | HasLogProb
"""What can be asked for its score anywhere."""
Score: TypeAlias = Sample | Model
"""∇ log p: its values at the points, in their form, or a model."""
LogDensity: TypeAlias = Callable[[Any], Any] | HasLogProb
"""log p at `(n, d)` points, up to a constant."""
