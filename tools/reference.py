"""A MkDocs hook: each name that docs/reference.md lists becomes its signature and docstring."""

import ast
import dataclasses
import inspect
import pkgutil
import re
import textwrap
from functools import cache
from pathlib import Path
from typing import Any

import stein_ext

_LONGEST_LINE = 80


@cache
def _definitions() -> dict[str, list[tuple[str, ast.ClassDef | ast.FunctionDef, list[str]]]]:
    """From the source, which keeps the types' names and the fields' comments."""
    found: dict[str, Any] = {}
    for path in Path(stein_ext.__file__).parent.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        for node in ast.parse(source).body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                found.setdefault(node.name, []).append((ast.get_docstring(node) or "", node, source.splitlines()))
    return found


def _definition(value: Any) -> tuple[Any, list[str]]:
    _, node, lines = next(
        each for each in _definitions()[value.__name__] if each[0] and inspect.getdoc(value).startswith(each[0][:40])
    )
    return node, lines


def _signature(name: str, node: ast.FunctionDef) -> str:
    arguments = re.sub(r"^self(, )?", "", ast.unparse(node.args))
    result = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    if len(line := f"{name}({arguments}){result}") <= _LONGEST_LINE:
        return line
    return f"{name}(\n" + "".join(f"    {each},\n" for each in re.split(r", (?=\*|\w+:)", arguments)) + f"){result}"


def _text(docstring: str) -> str:
    prose, prompt, example = docstring.partition(">>>")
    return prose + (f"```pycon\n{prompt}{example}\n```" if prompt else "")


def _class(name: str, value: type) -> str:
    node, lines = _definition(value)
    methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    head = name + "".join(f"({ast.unparse(base)})" for base in node.bases[:1])
    if "__init__" in methods:
        head = _signature(name, methods["__init__"])
    elif issubclass(value, stein_ext.Kernel):
        head = _signature(name, ast.parse(textwrap.dedent(inspect.getsource(value.__init__))).body[0])
    elif dataclasses.is_dataclass(value) or issubclass(value, tuple):
        fields = [lines[each.lineno - 1] for each in node.body if isinstance(each, ast.AnnAssign)]
        head = "\n".join([f"{head}:", *(re.sub(r" = field\(.*?\)", "", f) for f in fields if "ClassVar" not in f)])
    members = [
        f"**`.{_signature(member, each) if callable(getattr(value, member)) else member}`**: {_text(text)}"
        for member, each in methods.items()
        if not member.startswith("_") and (text := ast.get_docstring(each))
    ]
    return "\n\n".join([f"```python\n{head}\n```", _text(inspect.getdoc(value)), *map(_on_one_line, members)])


def _on_one_line(member: str) -> str:
    return re.sub(r"\(\n {4}(.*?),\n\)", lambda match: f"({' '.join(match[1].split())})", member, flags=re.DOTALL)


def _entry(match: re.Match[str]) -> str:
    value = pkgutil.resolve_name(f"stein_ext.{(name := match[1])}")
    if inspect.ismodule(value):
        source = inspect.getsource(value)
        body = f"{value.__doc__}\n\n```python\n{source[source.index('class ') :]}```"
    elif inspect.isclass(value):
        body = _class(name, value)
    else:
        body = f"```python\n{_signature(name, _definition(value)[0])}\n```\n\n{_text(inspect.getdoc(value))}"
    return f"\n### `{name}`\n\n{body}\n"


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri != "reference.md":
        return markdown
    return re.sub(r"^- `([\w.]+)`$", _entry, markdown, flags=re.MULTILINE)
