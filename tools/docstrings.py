"""A Griffe extension, which gives the reference each docstring as `help` shows it."""

import inspect
import pkgutil
from typing import Any

import griffe


class AsImported(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is None:
            return
        text = obj.docstring.value
        if obj.is_function and obj.parent and obj.parent.is_module and not obj.name.startswith("_"):
            # The shared arguments are described on import.
            text = inspect.getdoc(pkgutil.resolve_name(f"{obj.parent.path}:{obj.name}")) or text
        prose, prompt, example = text.partition(">>>")
        obj.docstring.value = prose + (f"```pycon\n{prompt}{example}\n```" if prompt else "")
