"""The private names of torch that the ops use, all in one place.

With them, an op's derivatives work under torch.func and torch.compile, and a plain call takes a short cut. If a torch
lacks one, `PRIVATE` is None, and `library.py` gives the values and ordinary autograd through the public API.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Private(NamedTuple):
    single_level_function: type  # serves one level of torch.func, as the derivative of a built-in op does
    allow_single_level: Callable[[], Any]
    set_forward_mode: Callable[[bool], Any]
    in_forward_mode: Callable[[], bool]
    below_autograd: Callable[[], Any]
    is_plain_cpu: Callable[[Any], bool]  # of a call's dispatch keys


def _find() -> Private | None:
    try:
        from torch._functorch.utils import enable_single_level_autograd_function
        from torch.autograd import forward_ad
        from torch.autograd.function import _SingleLevelFunction

        keys = torch.DispatchKeySet(torch.DispatchKey.CPU) | torch.DispatchKeySet(torch.DispatchKey.AutogradCPU)
        plain_cpu = keys.raw_repr()
        private = Private(
            single_level_function=_SingleLevelFunction,
            allow_single_level=enable_single_level_autograd_function,
            set_forward_mode=forward_ad._set_fwd_grad_enabled,
            in_forward_mode=lambda: forward_ad._current_level >= 0,
            below_autograd=torch._C._AutoDispatchBelowAutograd,
            is_plain_cpu=lambda keys: keys.raw_repr() == plain_cpu,
        )
        private.in_forward_mode()
    except (ImportError, AttributeError):
        return None
    return private


PRIVATE = _find()
