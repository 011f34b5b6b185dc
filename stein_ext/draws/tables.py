"""Tables with named columns: which of those are parameters, and which rows make a chain."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

CHAIN = re.compile(r"(?i)(mcmc)?[\W_]*chains?([\W_]?(id|idx|index|no|nr|number))?[\W_]*")
UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|\.\.\.1")
_DRAW = re.compile(r"(?i)(.*[\W_])?(iter|iteration|draw|sample|step)([\W_]?(id|idx|index))?[\W_]*")
_ROW = re.compile(r"(?i)#|(.*[\W_])?(index|idx|id|row|rowname|rownames|chain|obs|no|nr|number)\W*")
_TWO_WORDS = re.compile(r"[^\W_][\W_]+[^\W_]")
_STAN = re.compile(r"(lp|lp_approx|log_[pgq]|accept_stat|stepsize|treedepth|n_leapfrog|divergent|energy|path)__")


def is_whole(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all() and (values == values.round()).all())


def is_bookkeeping(name: str, values: np.ndarray) -> bool:
    """Whole numbers under such a name are no parameter. But a binary model may have bits under `voted_no`."""
    if _STAN.fullmatch(name) or (name and UNNAMED.fullmatch(name)):
        return True
    if CHAIN.fullmatch(name):
        return values.dtype.kind not in "iuf" or is_whole(values)
    if values.dtype.kind not in "iuf" or not (_DRAW.fullmatch(name) or _ROW.fullmatch(name)) or not is_whole(values):
        return False
    return not (_TWO_WORDS.search(name) and np.isin(values, (-1, 0, 1)).all())


class Grouping(NamedTuple):
    order: np.ndarray | None  # the table's rows, chain by chain, unless they are in that order already
    lengths: list[int]
    keys: np.ndarray  # (n, 1 or 2), in that order: each row's chain, and its draw if the table has that

    def divergences(self, columns: Mapping[str, np.ndarray]) -> tuple[int, ...] | None:
        if (marks := columns.get("divergent__")) is None:
            return None
        marks = marks if self.order is None else marks[self.order]
        return tuple(int((chain == 1).sum()) for chain in np.split(marks, np.cumsum(self.lengths)[:-1]))


def grouping_of(columns: Mapping[str, np.ndarray]) -> Grouping | None:
    """From the columns that are no parameters. None if they name no chains."""
    chain = next((values for name, values in columns.items() if CHAIN.fullmatch(name)), None)
    if chain is None:
        return None
    _, codes, lengths = np.unique(chain.astype(str) if chain.dtype == object else chain, False, True, True)
    draws = [values for name, values in columns.items() if _DRAW.fullmatch(name) and values.dtype.kind in "iuf"]
    keys = np.stack([codes, *draws[:1]], 1)
    order = np.lexsort(keys.T[::-1])
    if draws and not np.diff(keys[order], axis=0).any(1).all():  # such as two runs, one below the other
        keys, order = keys[:, :1], codes.argsort(kind="stable")
    return Grouping(None if (np.diff(order) == 1).all() else order, lengths.tolist(), keys[order])


def is_frame(value: Any) -> bool:
    return hasattr(value, "columns")


def split_frame(frame: Any) -> tuple[Any, dict[str, np.ndarray]]:
    """The parameters, as a frame; and the other columns and named levels of the index, by name."""
    levels = [name for name in getattr(getattr(frame, "index", None), "names", ()) if isinstance(name, str)]
    others = {name: np.asarray(frame.index.get_level_values(name)) for name in levels}
    for name in frame.columns:
        is_suspect = isinstance(name, str) and any(
            each.fullmatch(name) for each in (_STAN, UNNAMED, CHAIN, _DRAW, _ROW)
        )
        if is_suspect and is_bookkeeping(name, values := np.asarray(frame[name])):
            others[name] = values
    kept = [name for name in frame.columns if name not in others]
    return frame if len(kept) == len(frame.columns) else frame[kept], others
