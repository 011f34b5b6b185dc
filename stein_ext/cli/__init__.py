"""The `stein-ext` command."""

import os
import sys
from collections.abc import Sequence

from stein_ext.cli import parser as _parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser.build()
    options = parser.parse_args(arguments)
    try:
        code = options.run(options) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # as in `stein-ext thin ... | head`; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        parser.exit(2, f"stein-ext: error: {cause}\n")
    except (ValueError, ImportError) as error:
        parser.exit(2, f"stein-ext: error: {error}\n")
    except KeyboardInterrupt:
        return 130
    return code
