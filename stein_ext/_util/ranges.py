"""Cutting work into pieces."""


def cut(stop: int, step: int, start: int = 0) -> list[range]:
    if start < stop <= start + step:
        return [range(start, stop)]
    return [range(first, min(first + step, stop)) for first in range(start, stop, step)]


def slices(stop: int, step: int, start: int = 0) -> list[slice]:
    return [slice(part.start, part.stop) for part in cut(stop, step, start)]
