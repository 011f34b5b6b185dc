"""Registers a Python function as a torch op, with its derivatives and its rule for vmap."""

import ast
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from stein_ext._backends.profiles import Profile, shape_of
from stein_ext._ops.internals import PRIVATE, Private
from stein_ext._util import waits
from stein_ext._util.checks import is_concrete
from stein_ext._util.run import Run

_library = torch.library.Library("stein_ext", "DEF")

_SHARED_BY_THE_BATCH = ("preconditioner", "multipliers")

Op = Callable[..., Tensor]
Gradients = dict[str, Tensor]
# Maps the names of the arguments that want a gradient, the output's gradient and the arguments to those gradients.
Backward = Callable[..., Gradients]
# By an argument's name: maps its tangent, and then the arguments, to its part of the output's tangent.
Tangents = dict[str, Op]

KERNEL = "Tensor bandwidth, Tensor? preconditioner, str profile, float c, float beta"
SAMPLES = f"Tensor x, Tensor score, Tensor? y, Tensor? score_y, {KERNEL}"
OPTIONS = "str backend='auto', bool? progress=None"
CHECK = "bool check_finite=True"  # a schema's last argument, if it has it
# An op may wait for the card, so torch.compile must keep it out of CUDA graphs.
_TAGS = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []


class KernelArguments(NamedTuple):
    """A schema's `KERNEL`. Only a call that torch does not dispatch can take a number, or a profile with no name."""

    bandwidth: Tensor | float
    preconditioner: Tensor | None
    profile: str | Profile
    c: float = 1.0
    beta: float = -0.5

    def gain(self) -> float:
        """k(x, x), for a built-in profile."""
        return shape_of(self.profile, self.c, self.beta).gain


class _Schema:
    """An op with a `KERNEL` is written and called with that as one argument, and with its options as one `Run`."""

    def __init__(self, signature: str) -> None:
        self.name, arguments = signature.removesuffix(")").split("(")
        entries = [entry.split()[1].partition("=") for entry in arguments.split(", ")]
        self.names = [name for name, _, _ in entries]
        self.defaults = tuple(ast.literal_eval(default or "None") for _, _, default in entries)
        self.has_switch, self.has_kernel = "check_finite" in self.names, "bandwidth" in self.names
        if self.has_kernel:
            self.kernel, self.run = self.names.index("bandwidth"), self.names.index("backend") - 4

    def gathered(self, given: tuple[Any, ...]) -> tuple[list[Any], bool]:
        """From torch's arguments, whose trailing defaults it leaves out; and `check_finite`."""
        arguments = [*given, *self.defaults[len(given) :]]
        check_finite = arguments.pop() if self.has_switch else True
        if self.has_kernel:
            kernel, run = slice(self.kernel, self.kernel + 5), slice(self.run, self.run + 2)
            arguments[kernel] = [KernelArguments(*arguments[kernel])]
            arguments[run] = [Run(arguments[self.run], arguments[self.run + 1], check_finite)]
        return arguments, check_finite

    def spread(self, arguments: tuple[Any, ...]) -> list[Any]:
        (bandwidth, *kernel), run = arguments[self.kernel], arguments[self.run]
        if isinstance(bandwidth, float):
            batch = arguments[self.names.index("x")].shape[:1]
            bandwidth = torch.full(batch, bandwidth, dtype=torch.float64, device="cpu")
        flat = [*arguments[: self.kernel], bandwidth, *kernel, *arguments[self.kernel + 1 : self.run]]
        return [*flat, run.backend, run.progress, *arguments[self.run + 1 :], *[run.check_finite] * self.has_switch]

    def adapted(self, function: Callable[..., Any], leading: int = 0) -> Callable[..., Any]:
        """Takes `leading` arguments, and then torch's."""
        return lambda *given: function(*given[:leading], *self.gathered(given[leading:])[0])


def _any_requires_grad(arguments: tuple[Any, ...]) -> bool:
    """torch._C has its own, which fails on our arguments in torch 2.6."""
    return any(getattr(argument, "requires_grad", False) for argument in arguments)


class _Rules(NamedTuple):
    backward: Backward | None
    tangents: Tangents


def _function_for(schema: _Schema, base: type, forward: Op, rules: _Rules) -> Any:
    """Left alone, torch would drop an op's derivatives silently. This gives the right ones, or raises.

    `forward` takes the op's arguments, and then whether gradients are on.
    """

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs[:-1]]
        ctx.save_for_backward(*(tensors := [value if isinstance(value, Tensor) else None for value in inputs[:-1]]))
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    def arguments_of(ctx: Any) -> list[Any]:
        return [
            constant if value is None else value
            for value, constant in zip(ctx.saved_tensors, ctx.constants, strict=True)
        ]

    def push_forward(ctx: Any, *tangents: Tensor | None) -> Tensor:
        moved = {name: tangent for name, tangent in zip(schema.names, tangents, strict=False) if tangent is not None}
        if PRIVATE is None or moved.keys() - rules.tangents.keys():
            raise NotImplementedError(
                f"stein_ext::{schema.name} has no forward-mode derivative in {' and '.join(moved)}"
            )
        # An outer forward level must see these operations, and this one must not.
        with PRIVATE.set_forward_mode(True):
            arguments = [
                forward_ad.unpack_dual(each).primal if isinstance(each, Tensor) else each for each in arguments_of(ctx)
            ]
            return functools.reduce(torch.add, (rules.tangents[name](moved[name], *arguments) for name in moved))

    def pull_back(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return (None,) * (len(schema.names) + 1)
        arguments, backward = arguments_of(ctx), rules.backward
        given = zip(schema.names, arguments, ctx.needs_input_grad, strict=False)
        wanted = {name: value for name, value, on in given if on}
        gradients = backward(set(wanted), upstream, *arguments) if backward else {}
        for name in wanted.keys() - gradients.keys():
            gradients[name] = _refuse(
                upstream, wanted[name], f"stein_ext::{schema.name} is not differentiable in {name}"
            )
        return *(gradients[name] if name in wanted else None for name in schema.names), None

    methods: dict[str, Any] = {
        "forward": forward,
        "setup_context": setup_context,
        "backward": pull_back,
        "jvp": push_forward,
    }
    return type(schema.name, (base,), {name: staticmethod(method) for name, method in methods.items()})


def _register_autograd(schema: _Schema, op: Op, compute: Op, rules: _Rules, private: Private) -> None:
    def forward(*arguments: Any) -> Tensor:
        # A Function switches both modes off, which would hide the op from the levels below.
        with torch.set_grad_enabled(arguments[-1]), private.set_forward_mode(True), private.below_autograd():
            return op(*arguments[:-1])

    function = _function_for(schema, private.single_level_function, forward, rules)

    def with_autograd(keys: Any, *arguments: Any) -> Tensor:
        if private.in_forward_mode() or (torch.is_grad_enabled() and _any_requires_grad(arguments)):
            with private.allow_single_level():
                return function.apply(*arguments, *schema.defaults[len(arguments) :], torch.is_grad_enabled())
        with private.below_autograd():
            # With no mode or subclass to serve, a second trip through the dispatcher would only cost time.
            return (compute if private.is_plain(keys) else op)(*arguments)

    _library.impl(schema.name, with_autograd, "Autograd", with_keyset=True)


def _register_public_autograd(schema: _Schema, compute: Op, rules: _Rules) -> None:
    function = _function_for(schema, torch.autograd.Function, lambda *arguments: compute(*arguments[:-1]), rules)
    _library.impl(schema.name, lambda *given: function.apply(*given, *schema.defaults[len(given) :], False), "Autograd")


def _vmap_rule(op: Op, names: list[str]) -> Callable[..., tuple[Tensor, int]]:
    def rule(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
        size, given = info.batch_size, list(zip(names, arguments, axes, strict=False))
        if any(name in _SHARED_BY_THE_BATCH and axis is not None for name, _, axis in given):
            each = (
                [value.select(axis, i) if isinstance(axis, int) else value for _, value, axis in given]
                for i in range(size)
            )
            return torch.stack([op(*one) for one in each]), 0

        def folded(name: str, value: Any, axis: Any) -> Any:
            if not isinstance(value, Tensor) or name in _SHARED_BY_THE_BATCH:
                return value
            return (value.expand(size, *value.shape) if axis is None else value.movedim(axis, 0)).flatten(0, 1)

        return op(*(folded(*argument) for argument in given)).unflatten(0, (size, -1)), 0

    return rule


def _routed(schema: _Schema, op: Op, implementation: Op, defers: bool) -> Op:
    """Past the dispatcher, where nothing of torch's is there to see the op, or where it could not carry the profile."""

    def call(*arguments: Any) -> Tensor:
        kernel, run = arguments[schema.kernel], arguments[schema.run]
        if isinstance(kernel.profile, str):
            if torch.compiler.is_compiling() or not (PRIVATE and PRIVATE.is_unobserved([*arguments, *kernel[:2]])):
                return op(*schema.spread(arguments))
        elif torch.compiler.is_compiling():
            quiet = [run.quiet() if index == schema.run else each for index, each in enumerate(arguments)]
            return implementation(*quiet) if kernel.profile.twin else torch.compiler.disable(call)(*arguments)
        elif not all(
            is_concrete(each) for each in (*arguments, *kernel, *kernel.profile.parameters) if isinstance(each, Tensor)
        ):
            with waits.apart(blind=True):
                return implementation(*arguments)
        if defers and waits.needs_scope(arguments[0], run.check_finite):
            return waits.waiting_once(lambda: implementation(*arguments), arguments[0], run.check_finite)
        return implementation(*arguments)

    return call


def define(
    signature: str, *, fake: Op, backward: Backward | None = None, tangents: Tangents | None = None, defers: bool = True
) -> Callable[[Op], Op]:
    """Decorates the implementation of `stein_ext::signature`, and returns the way to call it.

    If it `defers` its checks, as `_util.waits` describes, it must be safe to run on any values.
    """
    schema = _Schema(signature)

    def register(implementation: Op) -> Op:
        def compute(*given: Any) -> Tensor:
            arguments, check_finite = schema.gathered(given)
            if defers and waits.needs_scope(given[0], check_finite):
                return waits.waiting_once(lambda: implementation(*arguments), given[0], check_finite)
            return implementation(*arguments)

        _library.define(f"{signature} -> Tensor", tags=_TAGS)
        op, name = getattr(torch.ops.stein_ext, schema.name).default, f"stein_ext::{schema.name}"
        pushes = {argument: schema.adapted(rule, leading=1) for argument, rule in (tangents or {}).items()}
        rules = _Rules(backward and schema.adapted(backward, leading=2), pushes)
        _library.impl(schema.name, compute, "CompositeExplicitAutograd")
        torch.library.register_fake(name, schema.adapted(fake), lib=_library)
        torch.library.register_vmap(name, _vmap_rule(op, schema.names), lib=_library)
        if PRIVATE is None:
            _register_public_autograd(schema, compute, rules)
        else:
            _register_autograd(schema, op, compute, rules, PRIVATE)
        return _routed(schema, op, implementation, defers) if schema.has_kernel else op

    return register


@define("_refuse(Tensor upstream, Tensor like, str message)", fake=lambda _, like, __: torch.empty_like(like))
def _refuse(upstream: Tensor, like: Tensor, message: str) -> Tensor:
    """An op, so that a compiled graph fails only if its backward pass is run."""
    raise NotImplementedError(message)
