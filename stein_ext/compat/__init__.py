"""Other Stein packages' signatures and conventions, on our kernels. docs/backend.md lists them."""

import importlib
from types import ModuleType

__all__ = ["kgof", "ksddescent", "pyro", "stein_thinning"]


def __getattr__(name: str) -> ModuleType:
    # On first use, since one of them needs Pyro.
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
