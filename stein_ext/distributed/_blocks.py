"""Shares the triangle of pairs equally among ranks."""

from typing import NamedTuple

from stein_ext._util.windows import Window, equal_parts


class Block(NamedTuple):
    """The pairs of `rows` with the earlier `columns`; or, for `columns=None`, with each other."""

    rows: range
    columns: range | None = None

    @property
    def ranges(self) -> list[range]:
        """Laid end to end, these make the block a window of one triangle."""
        if not self.rows or (self.columns is not None and not self.columns):
            return []
        return [self.rows] if self.columns is None else [self.columns, self.rows]

    def window(self, lags: Window) -> Window | None:
        """That window, cut to lags that are counted in the whole sample. None if it holds no pair."""
        if self.columns is None:
            return lags
        gap, width = self.rows.start - self.columns.stop, len(self.columns)
        return Window(width, width, max(1, lags.least_lag - gap), lags.most_lag - gap) if lags.most_lag > gap else None


def schedule(n: int, ranks: int) -> list[list[Block]]:
    """Each step's block for each rank: its own part's triangle, then that part against the next ones round a ring."""
    parts = equal_parts(range(n), ranks)
    steps = [[Block(part) for part in parts]]
    for distance in range(1, ranks // 2 + 1):
        steps.append([])
        for rank in range(ranks):
            first, second = sorted([rank, (rank + distance) % ranks])
            # Halfway round, two ranks meet the same block.
            columns = equal_parts(parts[first], 2)[rank == second] if 2 * distance == ranks else parts[first]
            steps[-1].append(Block(parts[second], columns))
    return steps
