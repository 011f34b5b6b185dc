"""A progress bar that costs short calls nothing."""

import time
from typing import Any

from tqdm import tqdm

_QUIET_SECONDS = 1.0


class Progress:
    """Counts work towards `total`. `show=None` draws a bar on a terminal once the call proves long."""

    def __init__(self, label: str, show: bool | None, total: float = 0) -> None:
        self.label, self.show, self.total = label, show, total
        self._done = 0.0
        self._start = time.monotonic() if show is None else 0.0
        self._bar: Any = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, work: float) -> None:
        self._done += work
        if self._bar is not None:
            self._bar.update(work)
        elif self.show or (self.show is None and time.monotonic() - self._start > _QUIET_SECONDS):
            self._bar = tqdm(
                desc=self.label,
                total=self.total,
                initial=self._done,
                disable=False if self.show else None,
                leave=bool(self.show),
                bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
            )
