"""The Gaussian-Bernoulli restricted Boltzmann machine, the standard benchmark for Stein tests."""

from typing import Any

import torch
from torch import Tensor, nn

from stein_ext import _ops
from stein_ext._util import random as _random
from stein_ext._util.checks import check_finite
from stein_ext._util.inputs import as_batch, as_count, as_number, as_points, as_real_tensor, check_generator, off_mps
from stein_ext._util.memory import check_fits
from stein_ext._util.progress import Progress
from stein_ext._util.run import BackendName, Run
from stein_ext.types import Points


class GaussBernRBM(nn.Module):
    """p(x, h) ∝ exp(κ xᵀBh + bᵀx + cᵀh - |x|² / 2), with h in {-1, 1} and κ the `coupling`.

    `B` is `(d, hidden)`, `b` is `(d,)` and `c` is `(hidden,)`. Leading dimensions make a batch of
    RBMs, and broadcast against each other and against those of the points.

    >>> model = GaussBernRBM.random(5, 3)
    >>> model.score(model.sample(10, burn_in=20)).shape
    torch.Size([10, 5])
    """

    def __init__(self, B: Any, b: Any, c: Any, *, coupling: float = 0.5) -> None:
        super().__init__()
        given = {"B": B, "b": b, "c": c}
        B, b, c = (as_real_tensor(value, name) for name, value in given.items())
        shapes = f"B has shape {tuple(B.shape)}, b {tuple(b.shape)} and c {tuple(c.shape)}"
        if B.ndim < 2 or B.numel() == 0 or b.shape[-1:] != B.shape[-2:-1] or c.shape[-1:] != B.shape[-1:]:
            raise ValueError(f"B must be (..., d, hidden), b (..., d) and c (..., hidden), but {shapes}")
        _broadcast(shapes, B.shape[:-2], b.shape[:-1], c.shape[:-1])
        self.B, self.b, self.c = (as_parameter(value, B) for value in (B, b, c))
        for name, value in self.named_parameters():
            check_finite(value.detach().reshape(1, -1, value.shape[-1]), name)
        self.coupling = as_number(coupling, "coupling")

    @classmethod
    def random(
        cls,
        d: int,
        hidden: int,
        *,
        coupling: float = 0.5,
        generator: torch.Generator | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> "GaussBernRBM":
        """An RBM with `B` uniform on ±1, and `b` and `c` standard normal."""
        check_generator(generator)
        d, hidden = as_count(d, "d"), as_count(hidden, "hidden")
        like = torch.empty((), dtype=dtype, device=device)
        B = _random.signs((d, hidden), like, generator)
        return cls(
            B, _random.normal((d,), like, generator), _random.normal((hidden,), like, generator), coupling=coupling
        )

    def perturbed(self, std: float, *, generator: torch.Generator | None = None) -> "GaussBernRBM":
        """A copy with N(0, std²) noise added to every entry of `B`."""
        check_generator(generator)
        if (std := as_number(std, "std")) < 0:
            raise ValueError(f"std must not be negative, but is {std}")
        B = self.B.detach() + std * _random.normal(self.B.shape, self.B, generator)
        return type(self)(B, self.b.detach(), self.c.detach(), coupling=self.coupling)

    def score(self, x: Points, *, backend: BackendName = "auto") -> Tensor:
        """∇ log p(x) = b - x + κB tanh(κBᵀx + c), for `x` of `(..., n, d)`, in one fused pass."""
        Run.of(backend)
        x, B, b, c = self._with_points(x)
        batch = self._batch_shape(x)
        if B.ndim == 2 and b.ndim == c.ndim == 1:
            flat = x.reshape(1, -1, x.shape[-1]), B[None], b[None], c[None]
        else:
            flat = (
                as_batch(x.expand(*batch, -1, -1)),
                as_batch(B.expand(*batch, -1, -1)),
                as_batch(b.expand(*batch, -1), 1),
                as_batch(c.expand(*batch, -1), 1),
            )
        return _ops.rbm_score(*flat, self.coupling, backend).view(*batch, *x.shape[-2:])

    def energy(self, x: Points) -> Tensor:
        """-log p(x) up to a constant: |x|² / 2 - bᵀx - Σ log 2cosh(κBᵀx + c), as `(..., n)`."""
        x, B, b, c = self._with_points(x)
        self._batch_shape(x)
        # In float64, which neither TF32 nor autocast can touch.
        points, B, b, c = (value.double() for value in (x, B, b, c))
        inputs = self.coupling * points @ B + c[..., None, :]
        visible = (points * (points / 2 - b[..., None, :])).sum(-1)
        return (visible - torch.logaddexp(inputs, -inputs).sum(-1)).to(x.dtype)

    def forward(self, x: Points) -> Tensor:
        """The energy."""
        return self.energy(x)

    @torch.no_grad()
    def sample(
        self, n: int, *, burn_in: int = 2000, generator: torch.Generator | None = None, progress: bool | None = None
    ) -> Tensor:
        """The ends of `n` independent Gibbs chains of `burn_in` sweeps from N(0, I), as `(..., n, d)`."""
        check_generator(generator)
        n, sweeps = as_count(n, "n"), as_count(burn_in, "burn_in", 0)
        shape = (*self._batch_shape(self.B.new_empty(1, 1)), n, self.B.shape[-2])
        values = torch.Size(shape[:-1]).numel() * sum(self.B.shape[-2:])
        check_fits(3 * values * self.B.element_size(), self.B.device, f"a sample of n={n:,}")
        with Progress("Gibbs sampling", progress, sweeps) as bar, torch.autocast(self.B.device.type, enabled=False):
            return _gibbs(
                self.coupling * self.B, self.b[..., None, :], self.c[..., None, :], shape, sweeps, generator, bar
            )

    def extra_repr(self) -> str:
        return f"d={self.B.shape[-2]}, hidden={self.B.shape[-1]}, coupling={self.coupling}"

    def _with_points(self, x: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        x = as_points(x, batched=True)
        if x.shape[-1] != self.B.shape[-2]:
            raise ValueError(f"x has shape {tuple(x.shape)}, but the RBM has d = {self.B.shape[-2]}")
        B, b, c = off_mps(self.B), off_mps(self.b), off_mps(self.c)
        if x.device != B.device:
            raise ValueError(f"x is on the device {x.device}, but the RBM is on {self.B.device}")
        return x, B.to(x.dtype), b.to(x.dtype), c.to(x.dtype)

    def _batch_shape(self, x: Tensor) -> torch.Size:
        if self.B.ndim == 2 and self.b.ndim == self.c.ndim == 1:
            return x.shape[:-2]
        shapes = f"x has shape {tuple(x.shape)} and B {tuple(self.B.shape)}"
        return _broadcast(shapes, x.shape[:-2], self.B.shape[:-2], self.b.shape[:-1], self.c.shape[:-1])


def _gibbs(
    weight: Tensor,
    b: Tensor,
    c: Tensor,
    shape: tuple[int, ...],
    sweeps: int,
    generator: torch.Generator | None,
    bar: Progress,
) -> Tensor:
    """Runs the chain on the hidden units alone, and draws x only at the end.

    With W = κB and x = b + Wh + ε, the next inputs are Wᵀb + c + WᵀWh + Wᵀε. For W = QR, Wᵀε has the law
    of Rᵀε′, and ε′ has no more coordinates than there are hidden units.
    """
    x = _random.normal(shape, weight, generator)
    if sweeps == 0:
        return x
    root = torch.linalg.qr(weight, mode="r").R
    # In terms of on = (h + 1) / 2, which is 1 with probability sigmoid(2 · inputs).
    coupling, offset = 4 * root.mT @ root, 2 * ((b - weight.sum(-1)[..., None, :]) @ weight + c)
    logits, root, stream = 2 * (x @ weight + c), 2 * root, _random.Stream(weight, generator)
    for sweep in range(1, sweeps + 1):
        # The clamp keeps clear of denormals, and the ceiling of a comparison's conversions. Both are slow.
        on = logits.clamp_(-40, 40).sigmoid_().sub_(stream.uniform(logits.shape)).ceil_()
        if sweep < sweeps:
            noise = stream.normal((*shape[:-1], root.shape[-2]))
            logits = (on @ coupling).add_(noise @ root).add_(offset)
        bar.advance(1)
    return ((2 * on - 1) @ weight.mT).add_(b).add_(_random.normal(shape, weight, generator))


def _broadcast(description: str, *shapes: torch.Size) -> torch.Size:
    rank = max(map(len, shapes))
    sizes = [{shape[-i] for shape in shapes if len(shape) >= i} - {1} for i in range(rank, 0, -1)]
    if any(len(size) > 1 for size in sizes):
        raise ValueError(f"the batch dimensions do not broadcast: {description}")
    return torch.Size(max(size, default=1) for size in sizes)


def as_parameter(value: Tensor, like: Tensor) -> nn.Parameter:
    """A Parameter is shared with the caller; anything else is copied."""
    if isinstance(value, nn.Parameter) and (value.dtype, value.device) == (like.dtype, like.device):
        return value
    return nn.Parameter(value.detach().to(like, copy=True), requires_grad=True)
