"""Models of binary rows, which may be coded 0/1 or ±1."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from stein_ext._util import random as _random
from stein_ext._util.checks import check_finite
from stein_ext._util.inputs import as_count, as_points, as_positive, as_real_tensor, check_generator
from stein_ext._util.memory import check_fits
from stein_ext._util.progress import Progress
from stein_ext.models.rbm import as_parameter
from stein_ext.types import Points

_GROUP = 5  # hidden units whose states are summed over at once
_MOST_EXPONENT, _BLOCK_VALUES = 300, 2**17


def as_bits(x: Tensor) -> Tensor:
    """Whether each entry of the (n, d) rows is the 1 of their coding."""
    is_one = x == 1
    off = x[~is_one][:1]
    if off.numel() and (is_bad := ~is_one & ((x != off) | ((off != 0) & (off != -1)))).any():
        row, column = is_bad.nonzero()[0].tolist()
        raise ValueError(f"x must be binary, coded 0/1 or ±1 throughout, but row {row} has {x[row, column].item():g}")
    return is_one


class _BinaryModel(nn.Module):
    def forward(self, x: Any) -> Tensor:
        """The unnormalised log mass."""
        return self.log_prob(x)  # type: ignore[operator]

    def _keep(self, given: dict[str, Tensor]) -> None:
        for name, value in given.items():
            check_finite(value.detach().reshape(1, -1, value.shape[-1]), name)
            setattr(self, name, as_parameter(value, next(iter(given.values()))))

    def _bits(self, x: Any) -> tuple[Tensor, torch.dtype]:
        x, like = as_points(x), next(self.parameters())
        if x.shape[1] != len(like):
            raise ValueError(f"x has shape {tuple(x.shape)}, but the model has d = {len(like)}")
        if x.device != like.device:
            raise ValueError(f"x is on the device {x.device}, but the model is on {like.device}")
        return as_bits(x), x.dtype

    def _start(self, n: Any, generator: Any) -> tuple[Tensor, _random.Stream]:
        """Fair coins, as (d, n)."""
        check_generator(generator)
        like = next(self.parameters())
        check_fits(32 * as_count(n, "n") * sum(like.shape), like.device, f"a sample of n={n:,}")
        stream = _random.Stream(like, generator)
        return stream.uniform((len(like), n)).round_(), stream

    def _sweeps(self, count: Any, progress: bool | None) -> Iterator[None]:
        device = next(self.parameters()).device.type
        with (
            Progress("Gibbs sampling", progress, count := as_count(count, "burn_in", 0)) as bar,
            torch.autocast(device, enabled=False),
        ):
            for _ in range(count):
                yield
                bar.advance(1)


def _coins(logits: Tensor, stream: _random.Stream) -> Tensor:
    return logits.clamp_(-40, 40).sigmoid_().sub_(stream.uniform(logits.shape)).ceil_().abs_()


class BernoulliRBM(_BinaryModel):
    """p(x, h) ∝ exp(xᵀWh + bᵀx + cᵀh), with x and h in {0, 1}. A -1 in a row counts as 0.

    `W` is `(d, hidden)`, `b` is `(d,)` and `c` is `(hidden,)`.

    >>> model = BernoulliRBM(torch.ones(3, 2), torch.zeros(3), -torch.ones(2))
    >>> model.log_ratios(model.sample(10, burn_in=20)).shape
    torch.Size([10, 3])
    """

    W: Tensor
    b: Tensor
    c: Tensor

    def __init__(self, W: Any, b: Any, c: Any) -> None:
        super().__init__()
        given = {name: as_real_tensor(value, name) for name, value in {"W": W, "b": b, "c": c}.items()}
        shapes = [tuple(value.shape) for value in given.values()]
        if len(shapes[0]) != 2 or 0 in shapes[0] or shapes[1:] != [shapes[0][:1], shapes[0][1:]]:
            raise ValueError(f"W must be (d, hidden), b (d,) and c (hidden,), but their shapes are {shapes}")
        self._keep(given)

    def log_prob(self, x: Points) -> Tensor:
        """(n,), up to a constant."""
        bits, dtype = self._bits(x)
        on = bits.double()
        return (on @ self.b.double() - logsigmoid(-(on @ self.W.double() + self.c)).sum(1)).to(dtype)

    def log_ratios(self, x: Points) -> Tensor:
        """(n, d): how much log p changes if each entry is flipped."""
        bits, dtype = self._bits(x)
        return torch.cat([self._log_ratios(part) for part in bits.split(max(1, _BLOCK_VALUES // len(self.W)))]).to(
            dtype
        )

    def _log_ratios(self, bits: Tensor) -> Tensor:
        """A ratio is the mean of exp(±(Wh + b)) over h given x. For a few hidden units, that is a matrix product."""
        W, on = self.W.double(), bits.double()
        inputs, signs = on @ W + self.c, 1 - 2 * on
        total, size = signs * self.b, _GROUP if _GROUP * W.abs().max() < _MOST_EXPONENT else 1
        for z, weights in zip(inputs.split(size, 1), W.split(size, 1), strict=True):
            if size == 1:
                total = total + torch.logaddexp(logsigmoid(-z), logsigmoid(z) + signs * weights.T)
                continue
            places = torch.arange(z.shape[1], device=z.device)[:, None]
            states = (torch.arange(2 ** z.shape[1], device=z.device) >> places & 1).double()
            chances, gains = (z @ states).softmax(1), (weights @ states).T
            total = total + torch.where(bits, chances @ (-gains).exp(), chances @ gains.exp()).log()
        return total

    @torch.no_grad()
    def sample(
        self, n: int, *, burn_in: int = 1000, generator: torch.Generator | None = None, progress: bool | None = None
    ) -> Tensor:
        """The ends of `n` independent Gibbs chains of `burn_in` sweeps, as `(n, d)` in 0/1."""
        x, stream = self._start(n, generator)
        for _ in self._sweeps(burn_in, progress):
            hidden = _coins(torch.addmm(self.c[:, None], self.W.T, x), stream)
            x = _coins(torch.addmm(self.b[:, None], self.W, hidden), stream)
        return x.T.contiguous()


class Ising(_BinaryModel):
    """p(x) ∝ exp(fieldᵀx + xᵀ coupling x / 2), with x in {-1, 1}. A 0 in a row counts as -1.

    `coupling` is a symmetric `(d, d)` matrix, whose diagonal has no effect. `field` is `(d,)`, or one number.

    >>> Ising([[0.0, 1.0], [1.0, 0.0]], 0.0).log_ratios([[1, 1], [1, -1]])
    tensor([[-2., -2.],
            [ 2.,  2.]], dtype=torch.float64, grad_fn=<MulBackward0>)
    """

    coupling: Tensor
    field: Tensor

    def __init__(self, coupling: Any, field: Any = 0.0) -> None:
        super().__init__()
        coupling, field = as_real_tensor(coupling, "coupling"), as_real_tensor(field, "field")
        d = len(coupling) if coupling.ndim else 0
        if not d or coupling.shape != (d, d) or field.shape not in ((), (d,)):
            raise ValueError(
                f"coupling must be (d, d) and field (d,), not {tuple(coupling.shape)} and {tuple(field.shape)}"
            )
        self._keep({"coupling": coupling, "field": field if field.ndim else field.repeat(d)})
        if (coupling - coupling.T).abs().max() > 1e-5 * coupling.abs().max():
            raise ValueError("coupling must be symmetric: if it lists each pair once, add its transpose")

    @classmethod
    def lattice(cls, side: int, temperature: float) -> "Ising":
        """A periodic square lattice, whose neighbours have the coupling 1 / temperature."""
        side = as_count(side, "side", 3)
        check_fits(16 * side**4, torch.device("cpu"), f"a lattice of side={side:,}")
        identity = torch.eye(side)
        ring = identity.roll(1, 0) + identity.roll(-1, 0)
        return cls((torch.kron(ring, identity) + torch.kron(identity, ring)) / as_positive(temperature, "temperature"))

    def _pairs(self) -> Tensor:
        coupling = self.coupling.double()
        return (coupling + coupling.T) / 2 - coupling.diagonal().diag()

    def log_prob(self, x: Points) -> Tensor:
        """(n,), up to a constant."""
        bits, dtype = self._bits(x)
        spins = 2 * bits.double() - 1
        return ((spins @ self._pairs() / 2 + self.field) * spins).sum(1).to(dtype)

    def log_ratios(self, x: Points) -> Tensor:
        """(n, d): how much log p changes if each entry is flipped."""
        bits, dtype = self._bits(x)
        spins = 2 * bits.double() - 1
        return (-2 * spins * (spins @ self._pairs() + self.field)).to(dtype)

    @torch.no_grad()
    def sample(
        self, n: int, *, burn_in: int = 1000, generator: torch.Generator | None = None, progress: bool | None = None
    ) -> Tensor:
        """The ends of `n` independent Gibbs chains of `burn_in` sweeps, as `(n, d)` in ±1."""
        on, stream = self._start(n, generator)
        pairs = self._pairs().to(on.dtype)
        offsets = 2 * (self.field - pairs.sum(1))[:, None]
        steps = [(sites, offsets[sites], 4 * pairs[sites]) for sites in _uncoupled_sets(pairs)]
        for _ in self._sweeps(burn_in, progress):
            for sites, offset, weights in steps:
                on[sites] = _coins(torch.addmm(offset, weights, on), stream)
        return on.T.mul(2).sub_(1).contiguous()


def _uncoupled_sets(pairs: Tensor) -> list[Tensor]:
    """The sites of one set can be drawn at once."""
    colours = torch.full((len(pairs),), -1)
    for site, neighbours in enumerate(pairs.cpu() != 0):
        taken = set(colours[neighbours].tolist())
        colours[site] = next(colour for colour in range(len(pairs)) if colour not in taken)
    return [(colours == colour).nonzero()[:, 0].to(pairs.device) for colour in colours.unique()]
