"""Writing a file whole or not at all."""

import io
import os
from pathlib import Path
from typing import Any


def write_whole(path: Path, content: bytes) -> None:
    try:
        _write(path, content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error  # not the hidden file's name


def _write(path: Path, content: bytes) -> None:
    path = path.resolve()  # a link keeps pointing at its file
    if path.exists() and not path.is_file():  # such as a pipe, which must not be replaced
        path.write_bytes(content)
        return
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_picture(path: Path, figure: Any) -> None:
    """A matplotlib figure, in the format of the path's suffix."""
    figure.savefig(picture := io.BytesIO(), format=path.suffix[1:].lower(), dpi=150)
    write_whole(path, picture.getvalue())
