"""A function of tensors as a function of JAX arrays: a callback on the host, with torch's derivatives."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback
from torch import Tensor

Function = Callable[..., Any]


def like(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _viewed(array: Any) -> Tensor:
    """Without a copy. Torch warns of an array that is read-only, though no op writes to its inputs."""
    values = np.asarray(array)
    if values.flags.writeable:
        return torch.from_numpy(values)
    interface = values.__array_interface__ | {"data": (values.ctypes.data, False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, base=values)))


def called(function: Function, results: Sequence[jax.ShapeDtypeStruct], *arrays: Any) -> list[jax.Array]:
    """`function` gives a tensor for each of `results`. Outside a trace it is called at once, and so raises as it is."""

    def on_host(*given: Any) -> list[np.ndarray]:
        found = function(*map(_viewed, given))
        return [each.detach().numpy().astype(kind.dtype, copy=False) for each, kind in zip(found, results, strict=True)]

    if not any(isinstance(each, jax.core.Tracer) for each in arrays):
        return [jnp.asarray(each) for each in on_host(*arrays)]
    if jax.default_backend() != "cpu":
        return jax.pure_callback(on_host, list(results), *arrays, vmap_method="sequential")

    def in_place(_: Any, outputs: Sequence[Any], *buffers: Any) -> None:
        for output, values in zip(outputs, on_host(*buffers), strict=True):
            np.asarray(output)[...] = values

    # Unlike a pure callback, this one gets XLA's own memory.
    return buffer_callback(in_place, list(results), vmap_method="sequential")(*arrays)


def _pulled(
    function: Function, wanted: Sequence[int], tensors: Sequence[Tensor], upstream: Any, twice: bool = False
) -> list[Tensor]:
    """The value, and then its gradients."""
    with torch.enable_grad():
        leaves = [tensors[index].requires_grad_() for index in wanted]
        value = function(*tensors)
        return [value, *torch.autograd.grad(value, leaves, upstream, create_graph=twice, materialize_grads=True)]


def _moving(tangents: Sequence[Any]) -> list[int]:
    return [index for index, each in enumerate(tangents) if not isinstance(each, SymbolicZero)]


def scalar(function: Function, *arrays: Any) -> jax.Array:
    """Its value and its gradient come from one call. It also has the second derivatives that torch has."""
    result = jax.ShapeDtypeStruct((), arrays[0].dtype)

    @partial(jax.custom_jvp, nondiff_argnums=(0,))
    def with_gradients(wanted: tuple[int, ...], *given: Any) -> list[jax.Array]:
        results = [result, *(like(given[index]) for index in wanted)]
        return called(lambda *tensors: _pulled(function, wanted, tensors, None), results, *given)

    @partial(with_gradients.defjvp, symbolic_zeros=True)
    def second_order(wanted: tuple[int, ...], given: Any, tangents: Any) -> Any:
        moving, outputs = _moving(tangents), with_gradients(wanted, *given)
        both = sorted({*wanted, *moving})

        def times_hessian(*tensors: Tensor) -> list[Tensor]:
            points, steps = tensors[: len(given)], tensors[len(given) :]
            gradients = dict(zip(both, _pulled(function, both, points, None, True)[1:], strict=True))
            with torch.enable_grad():
                slope = torch.stack(
                    [(gradients[index] * step).sum() for index, step in zip(moving, steps, strict=True)]
                ).sum()
            return [slope, *torch.autograd.grad(slope, [points[index] for index in wanted], materialize_grads=True)]

        return outputs, called(times_hessian, list(map(like, outputs)), *given, *(tangents[index] for index in moving))

    @jax.custom_jvp
    def value(*given: Any) -> jax.Array:
        return called(lambda *tensors: [function(*tensors)], [result], *given)[0]

    @partial(value.defjvp, symbolic_zeros=True)
    def first_order(given: Any, tangents: Any) -> Any:
        found, *gradients = with_gradients(wanted := tuple(_moving(tangents)), *given)
        return found, sum(
            ((gradient * tangents[index]).sum() for index, gradient in zip(wanted, gradients, strict=True)),
            jnp.zeros_like(found),
        )

    return value(*arrays)


def array(function: Function, result: jax.ShapeDtypeStruct, *arrays: Any) -> jax.Array:
    """It has first derivatives in reverse mode."""

    @jax.custom_vjp
    def value(*given: Any) -> jax.Array:
        return called(lambda *tensors: [function(*tensors)], [result], *given)[0]

    def forward(*given: Any) -> Any:
        values = [each.value for each in given]
        return value(*values), (values, {index: None for index, each in enumerate(given) if each.perturbed})

    def backward(saved: Any, upstream: Any) -> Any:
        values, wanted = saved[0], sorted(saved[1])
        if isinstance(upstream, SymbolicZero):
            return (None,) * len(values)
        results = [like(values[index]) for index in wanted]
        found = called(lambda pull, *tensors: _pulled(function, wanted, tensors, pull)[1:], results, upstream, *values)
        return tuple(map(dict(zip(wanted, found, strict=True)).get, range(len(values))))

    value.defvjp(forward, backward, symbolic_zeros=True)
    return value(*arrays)
