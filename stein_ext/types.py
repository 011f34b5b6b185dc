"""Names for what the functions take."""

from collections.abc import Callable, Sequence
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


# A row for each point: a tensor, a NumPy or JAX array, a data frame or nested lists.
Points: TypeAlias = Tensor | ArrayLike
# Points, an array of (chains, n, d), or a list of chains of any lengths.
Chains: TypeAlias = Points | Sequence[Points]
# What can be asked for its score anywhere.
Model: TypeAlias = Callable[[Any], Any] | HasScore | HasLogProb
# ∇ log p: its values at the points, in their form, or a model.
Score: TypeAlias = Chains | Model
# log p at (n, d) points, up to a constant.
LogDensity: TypeAlias = Callable[[Any], Any] | HasLogProb
