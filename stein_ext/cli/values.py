"""The types of the command's arguments."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch

from stein_ext._util.checks import check_bandwidth
from stein_ext._util.inputs import as_positive


def integer(least: int, most: int = 2**63 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            highest = "2^63 - 1" if most == 2**63 - 1 else most
            raise argparse.ArgumentTypeError(f"must be an integer from {least} to {highest}, not {text!r}")
        return int(text)

    return parse


def bandwidth(text: str) -> float | str:
    if text == "median":
        return text
    try:
        check_bandwidth(float(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"must be 'median' or a number from 1e-100 to 1e100, not {text!r}") from error
    return float(text)


def positive(text: str) -> float:
    try:
        return as_positive(float(text), "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"must be a positive number, not {text!r}") from error


def delimiter(text: str) -> str:
    return {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)


def device(text: str) -> str:
    try:
        torch.zeros(1, device=text).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {str(error).splitlines()[0]}") from error
    return text


def output(*suffixes: str) -> Callable[[str], Path]:
    """Checked at once, so that no long computation is lost to it."""

    def parse(text: str) -> Path:
        path = Path(text)
        if path.suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"must end in one of {', '.join(suffixes)}, not {text!r}")
        if path.is_dir() or not path.parent.is_dir():
            cause = "it is a folder" if path.is_dir() else f"there is no folder {str(path.parent)!r}"
            raise argparse.ArgumentTypeError(f"cannot write {text!r}: {cause}")
        return path

    return parse
