"""How much memory a call may take."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

_PROCESS, _GROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")
_WORTH_A_LOOK = 2**25


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []


def _number(path: Path, key: str = "") -> int | None:
    """The first word after `key`, unless that is a word for no limit."""
    words = next((line.removeprefix(key).split() for line in _lines(path) if line.startswith(key)), [])
    return int(words[0]) if words and words[0].isdecimal() else None


def _host_limits() -> Iterator[tuple[int, str]]:
    if hasattr(os, "sysconf"):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2, "half of this machine's memory"
    for limit, use in ("Max address space", "VmSize:"), ("Max data size", "VmData:"):
        if (size := _number(_PROCESS / "limits", limit)) is not None:
            yield size - 1024 * (_number(_PROCESS / "status", use) or 0), "what the process's memory limit leaves"
    for line in _lines(_PROCESS / "cgroup"):
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit, use = ("memory.limit_in_bytes", "total_rss ") if controllers else ("memory.max", "anon ")
        for part in Path(group.lstrip("/")), *Path(group.lstrip("/")).parents:
            folder = _GROUPS / controllers / part
            if (size := _number(folder / limit)) is not None:
                yield size - (_number(folder / "memory.stat", use) or 0), "what the container's memory limit leaves"


def check_fits(size: int, device: torch.device, what: str, advice: str = "", *, within_limits: bool = False) -> None:
    """Refuse at once what would exhaust a GPU's memory, half of the machine's, or a limit set on the process.

    `within_limits` is for memory in proportion to the input, which only such a limit refuses.
    """
    if size < _WORTH_A_LOOK:
        return
    if device.type == "cuda":
        limits = [(torch.cuda.get_device_properties(device).total_memory, "the GPU's memory")]
    else:
        limits = list(_host_limits())[within_limits:]
    limit, owner = min(limits, default=(size, ""))
    if size > limit:
        raise ValueError(f"{what} needs {size / 1e9:,.2f} GB, more than {owner} ({limit / 1e9:,.2f} GB){advice}")
