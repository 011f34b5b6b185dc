"""The `stein-ext` command."""

import io
import os
import re
import sys
import traceback
from collections.abc import Sequence

from stein_ext.cli import parser as _parser


def _silence_stdout() -> None:
    """Or Python would flush it again at exit, and fail again."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename or 'the output'}: {error.strerror}"
    if isinstance(error, MemoryError) or re.search("allocate memory|out of memory|bad_alloc", str(error)):
        return "out of memory: raise the process's limit, or take fewer rows, or --dtype float32"
    if not isinstance(error, ValueError | ImportError | OSError):
        traceback.print_exception(error)  # a fault of ours, which must not exit as a rejection does
    return str(error)


def main(arguments: Sequence[str] | None = None) -> int:
    if sys.stdout is None:  # it was closed
        sys.stdout = io.StringIO()
    parser = _parser.build()
    options = parser.parse_args(arguments)
    try:
        code = options.run(options) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # as in `stein-ext thin ... | head`
        _silence_stdout()
        return 141
    except Exception as error:
        _silence_stdout()
        parser.exit(2, f"stein-ext: error: {_cause(error)}\n")
    except KeyboardInterrupt:
        return 130
    return code
