"""Critics: the vector fields f whose Stein operator, sᵀf + div f, the learned discrepancy averages."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stein_ext._util.inputs import as_count, check_generator
from stein_ext._util.memory import check_fits
from stein_ext._util.random import normal
from stein_ext._util.run import Run
from stein_ext._util.spacing import lower_median
from stein_ext.intake import batch_of, is_batch, refuse_weights, scored
from stein_ext.types import Sample, Score

# Coordinates whose scales are within this factor of the typical one count alike.
_COMPARABLE = 3.0


class Units(NamedTuple):
    """The scales of a sample, each `(..., 1, d)`, which make a critic indifferent to its location and units."""

    centre: Tensor
    spread: Tensor
    score: Tensor  # the size of the scores, and so of the optimal critic
    balance: Tensor  # 1, but for a coordinate so much wider or narrower than the rest that one would drown the other

    @classmethod
    def of(cls, x: Tensor, scores: Tensor) -> "Units":
        points = x.double()
        spread = points.std(-2, keepdim=True)
        size = scores.double().square().mean(-2, keepdim=True).sqrt()
        spread = torch.where(spread > 0, spread, torch.where(size > 0, 1 / size, 1.0))
        size = size.maximum(1 / spread)
        width = lower_median(size, -1)[..., None] / size
        balance = torch.where(width.maximum(1 / width) > _COMPARABLE, width, 1.0)
        return cls(*(value.to(x.dtype) for value in (points.mean(-2, keepdim=True), spread, size, balance)))


class Critic(nn.Module):
    """A critic that knows its divergence in closed form."""

    def value_and_divergence(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """f(x) as `(..., n, d)`, and div f(x) as `(..., n)`."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.value_and_divergence(x)[0]


class MLPCritic(Critic):
    """A perceptron with one or two hidden layers of SiLU units, and the exact divergence.

    With d₁ and d₂ the activations' derivatives, that is d₁ · diag(W₂W₁) for one hidden layer, and
    d₁ᵀ(W₂ ∘ (W₃W₁)ᵀ)d₂ for two, where rows multiply the weights from the left. `batch` makes
    several independent critics, for points of shape `(*batch, n, d)`.

    `hidden` is one width, or a pair. `generator` draws the first weights.

    >>> MLPCritic(3, (16, 16))(torch.zeros(5, 3)).shape
    torch.Size([5, 3])
    """

    centre: Tensor
    input_scale: Tensor
    output_scale: Tensor

    def __init__(
        self,
        d: int,
        hidden: int | Sequence[int] = 32,
        *,
        batch: Sequence[int] = (),
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        check_generator(generator)
        widths = [as_count(width, "hidden") for width in (hidden if isinstance(hidden, Sequence) else [hidden])]
        if len(widths) not in (1, 2):
            raise ValueError(f"hidden must give one or two layers, not {len(widths)}; pass any nn.Module for more")
        sizes, like = [as_count(d, "d"), *widths, d], torch.empty(())
        count = math.prod(batch) * sum(a * b for a, b in pairwise(sizes))
        check_fits(8 * count, like.device, f"a critic with hidden={hidden} in {d:,} dimensions")
        weights = [normal((*batch, *shape), like, generator) / math.sqrt(shape[0]) for shape in pairwise(sizes)]
        weights[-1] *= 0.1  # start near f = 0
        biases = [0.5 * normal((*batch, 1, width), like, generator) for width in widths]
        self.weights = nn.ParameterList(weights)
        self.biases = nn.ParameterList([*biases, torch.zeros(*batch, 1, d)])
        self.register_buffer("centre", torch.zeros(*batch, 1, d))
        self.register_buffer("input_scale", torch.ones(*batch, 1, d))
        self.register_buffer("output_scale", torch.ones(*batch, 1, d))

    def adopt(self, units: Units) -> "MLPCritic":
        """Take a sample's dtype, device and scales."""
        self.to(units.centre)
        self.centre, self.input_scale = units.centre, 1 / units.spread
        self.output_scale = units.score * units.balance**2
        return self

    def value_and_divergence(self, x: Tensor) -> tuple[Tensor, Tensor]:
        first, last = self.weights[0] * self.input_scale.mT, self.weights[-1] * self.output_scale
        hidden, slopes = _silu((x - self.centre) @ first + self.biases[0])
        if len(self.weights) == 2:
            divergence = (slopes * (first * last.mT).sum(-2, keepdim=True)).sum(-1)
        else:
            hidden, later_slopes = _silu(hidden @ self.weights[1] + self.biases[1])
            divergence = (slopes @ (self.weights[1] * (last @ first).mT) * later_slopes).sum(-1)
        return hidden @ last + self.biases[-1] * self.output_scale, divergence


def _silu(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The activations, and their derivatives."""
    gate = inputs.sigmoid()
    value = inputs * gate
    return value, torch.addcmul(gate, value, 1 - gate)


class AffineCritic(Critic):
    """f(x) = Aᵀ(x - centre) + offset. It needs no training, and sees only a mismatch that is affine.

    `matrix` is A, of `(d, d)`; `centre` and `offset` are `(d,)`. `AffineCritic.fit(x, scores)` finds all three.

    >>> AffineCritic(torch.eye(2), torch.zeros(2), torch.ones(2))(torch.ones(1, 2)).tolist()
    [[2.0, 2.0]]
    """

    matrix: Tensor
    centre: Tensor
    offset: Tensor

    def __init__(self, matrix: Tensor, centre: Tensor, offset: Tensor) -> None:
        super().__init__()
        for name, value in {"matrix": matrix, "centre": centre, "offset": offset}.items():
            self.register_buffer(name, value)

    @classmethod
    def fit(cls, x: Sample, scores: Score | None = None, *, ridge: float = 3.0) -> "AffineCritic":
        """The ridge estimate of s_model - s_data, from `(..., n, d)` points and the model's scores.

        A = (C + ρI)⁻¹(mean[(x - x̄)sᵀ] + I), with C the covariance and ρ = ridge · tr(C) / d.
        """
        if is_batch(x, scores):
            x, scores = batch_of(x, scores, Run())
        else:
            refuse_weights(draws := scored(x, scores, Run()), "AffineCritic.fit")
            x, scores = draws.rows, draws.scores
        size = 5 * 8 * x.shape[:-2].numel() * x.shape[-1] ** 2
        check_fits(size, x.device, f"an affine critic in {x.shape[-1]:,} dimensions", "; use an MLP critic")
        units = Units.of(x, scores)
        (n, d), balance = x.shape[-2:], units.balance.double()
        centred, scores = (x.double() - units.centre) / balance, scores.double() * balance
        identity = torch.eye(d, dtype=torch.float64, device=x.device)
        shrinkage = ridge * (units.spread / balance).square().mean(-1, keepdim=True)
        matrix = torch.linalg.solve(centred.mT @ centred / n + shrinkage * identity, centred.mT @ scores / n + identity)
        offset = scores.mean(-2, keepdim=True) * balance
        return cls((matrix * balance / balance.mT).to(x.dtype), units.centre, offset.to(x.dtype))

    def value_and_divergence(self, x: Tensor) -> tuple[Tensor, Tensor]:
        value = (x - self.centre) @ self.matrix + self.offset
        return value, self.matrix.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True).expand(value.shape[:-1])
