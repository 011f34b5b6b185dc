"""Run a page of the manual, and refresh its outputs and pictures: python tools/run_page.py docs/guides/*.md."""

import contextlib
import io
import os
import re
import sys
from pathlib import Path
from typing import Any

# A block of code, and the block that shows what it prints, if there is one.
_BLOCK = re.compile(r"(```python\n(.*?)```\n)(\n```text\n.*?```\n)?", re.DOTALL)


def run(text: str) -> tuple[str, dict[str, Any]]:
    """The page with fresh outputs, and the names that its blocks share. Pictures go to the working directory."""
    names: dict[str, Any] = {}

    def refreshed(match: re.Match[str]) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(match[2], names)
        return match[1] + (f"\n```text\n{output.getvalue()}```\n" if match[3] else "")

    return _BLOCK.sub(refreshed, text), names


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]]:
        os.chdir(page.parent)
        page.write_text(run(page.read_text(encoding="utf-8"))[0], encoding="utf-8")
