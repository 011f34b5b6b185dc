"""Scores from log densities, by autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stein_ext._util import trees
from stein_ext._util.autograd import leaves_of, with_autograd
from stein_ext._util.inputs import as_real_tensor
from stein_ext.models.chunks import in_chunks

COUPLED_ROWS = (
    "the model's batch normalisation uses each batch's own statistics, so a row's value depends on the other rows and "
    "there is no density: call .eval() on the model, with track_running_stats=True"
)


def couples_rows(model: Any) -> bool:
    """As far as a module, or a method of one, shows."""
    module = getattr(model, "__self__", model)
    return isinstance(module, nn.Module) and any(
        isinstance(layer, nn.modules.batchnorm._BatchNorm) and (layer.training or layer.running_mean is None)
        for layer in module.modules()
    )


def score_from_log_prob(fn: Callable[[Any], Tensor]) -> Callable[[Any], Any]:
    """Make a score function from an unnormalised log density, by autograd. It pickles if `fn` does.

    `fn` maps `(n, d)` points to `(n,)` log densities, or to `(n, d)` for independent coordinates.
    Negate an energy. It may also map `(n, ...)` images to `(n,)`, or a dict of such tensors.

    >>> score_from_log_prob(lambda x: -0.5 * x.square().sum(-1))(torch.tensor([[1.0, -2.0]]))
    tensor([[-1.,  2.]])
    """
    if not callable(fn):
        raise TypeError(f"fn must be a callable log density, not {type(fn).__name__}")
    return LogDensityScore(fn)


class LogDensityScore:
    def __init__(self, log_prob: Callable[[Any], Tensor]) -> None:
        self.fn = log_prob

    def __call__(self, x: Any) -> Any:
        if not trees.is_tree(x) and (x := as_real_tensor(x, "x")).ndim == 2 and x.numel():
            return in_chunks(self.at_once, x)
        return self.at_once(x)

    def at_once(self, x: Any) -> Any:
        if not torch.compiler.is_compiling() and couples_rows(self.fn):
            raise ValueError(COUPLED_ROWS)
        if isinstance(x, Tensor):
            return gradients(lambda points: self._total(points.clone(), points), x)[0]
        skeleton, leaves = trees.taken_apart(x)

        def nested(values: Sequence[Tensor]) -> Any:
            return trees.filled(skeleton, dict(zip(leaves, values, strict=True)))

        def total(*values: Tensor) -> Tensor:
            return self._total(nested(values), values[0].reshape(len(values[0]), -1))

        return nested(gradients(total, *(as_real_tensor(leaf, f"x[{name!r}]") for name, leaf in leaves.items())))

    def _total(self, given: Any, x: Tensor) -> Tensor:
        log_prob = self.fn(given)
        if not isinstance(log_prob, Tensor) or not log_prob.requires_grad:
            raise ValueError("the log density must be a tensor computed from x by differentiable torch operations")
        shapes = [x.shape[:1], (x.shape[0], 1)] if x.ndim > 1 else []
        if isinstance(given, Tensor):
            shapes += [x.shape[:-1], (*x.shape[:-1], 1), x.shape, (x.shape[0], *[1] * (x.ndim - 1))]
        # A single number might be a mean over the points, whose gradient is not the score.
        if log_prob.shape not in shapes or log_prob.ndim == 0:
            raise ValueError(
                f"the log density must give one value per point, but has shape {tuple(log_prob.shape)} "
                f"for x of shape {tuple(x.shape)}"
            )
        return log_prob.sum()


def gradients(total: Callable[..., Tensor], *points: Tensor) -> Sequence[Tensor]:
    """They keep a graph only if the points or the model's parameters need one.

    Only torch.func works under vmap and torch.compile, and only plain autograd works on every model.
    """
    by_func = torch.func.grad(total, tuple(range(len(points))))
    if torch.compiler.is_compiling():
        return by_func(*points)
    try:
        return with_autograd(by_func, *points)
    except (RuntimeError, NotImplementedError, TypeError):
        pass
    return with_autograd(lambda *given: _by_plain_autograd(total, given), *points)


def _by_plain_autograd(total: Callable[..., Tensor], points: Sequence[Tensor]) -> Sequence[Tensor]:
    may_keep = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [x.clone() if x.requires_grad else x.detach().requires_grad_() for x in points]
        with _RowsApart():
            value = total(*inputs)
        keep = may_keep and (any(x.requires_grad for x in points) or not set(leaves_of(value)) <= set(inputs))
        return torch.autograd.grad(value, inputs, create_graph=keep, retain_graph=True, materialize_grads=True)


class _RowsApart(TorchFunctionMode):
    """Stops a batch normalisation inside a plain function, before it changes its running statistics."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.batch_norm and kwargs["training"]:
            raise ValueError(COUPLED_ROWS)
        return func(*args, **kwargs or {})
