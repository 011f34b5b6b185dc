"""The private names of torch that the ops use.

With them, an op's derivatives work under torch.func and torch.compile, and a plain call takes a short cut. If a torch
lacks one, `PRIVATE` is None, and `library.py` gives the values and ordinary autograd through the public API.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch


class Private(NamedTuple):
    single_level_function: type  # serves one level of torch.func, as the derivative of a built-in op does
    allow_single_level: Callable[[], Any]
    set_forward_mode: Callable[[bool], Any]
    in_forward_mode: Callable[[], bool]
    below_autograd: Callable[[], Any]
    is_plain: Callable[[Any], bool]  # of a call's dispatch keys
    # Whether no transform, mode or autograd would act on an op of these arguments, but for autograd on any leaves.
    is_unobserved: Callable[..., bool]


def _find() -> Private | None:
    try:
        from torch._functorch.utils import enable_single_level_autograd_function
        from torch.autograd import forward_ad
        from torch.autograd.function import _SingleLevelFunction

        def bits(*names: str) -> int:
            return reduce(or_, (torch.DispatchKeySet(getattr(torch.DispatchKey, name)) for name in names)).raw_repr()

        devices = "CPU", "CUDA"
        calls = {bits(device, f"Autograd{device}") for device in devices}
        tensors = {bits(device, f"Autograd{device}", f"Autocast{device}", "ADInplaceOrView") for device in devices}
        usual = bits("BackendSelect", "ADInplaceOrView")
        keys_of, included = torch._C._dispatch_keys, torch._C._dispatch_tls_local_include_set

        def is_unobserved(arguments: Iterable[Any], leaves: Iterable[Any] = ()) -> bool:
            records = torch.is_grad_enabled()
            for each in arguments:
                if hasattr(each, "requires_grad") and (  # which is far quicker than isinstance
                    (records and each.requires_grad) or keys_of(each).raw_repr() not in tensors
                ):
                    return False
            if leaves and not tensors.issuperset(keys_of(each).raw_repr() for each in leaves):
                return False
            return included().raw_repr() == usual and forward_ad._current_level < 0

        private = Private(
            single_level_function=_SingleLevelFunction,
            allow_single_level=enable_single_level_autograd_function,
            set_forward_mode=forward_ad._set_fwd_grad_enabled,
            in_forward_mode=lambda: forward_ad._current_level >= 0,
            below_autograd=torch._C._AutoDispatchBelowAutograd,
            is_plain=lambda keys: keys.raw_repr() in calls,
            is_unobserved=is_unobserved,
        )
        private.in_forward_mode()
    except (ImportError, AttributeError):
        return None
    return private


PRIVATE = _find()
