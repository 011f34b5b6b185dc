"""How many draws a level needs."""

import math
from typing import Any

from stein_ext._util.inputs import as_count, as_level

_DRAWS_IN_THE_TAIL, _MOST_CHOSEN = 4, 10**7


class AtLeast(int):
    """A default, which is raised where the level needs more."""


USUAL_DRAWS = AtLeast(1000)


def draws_for(n_resamples: Any, alpha: Any) -> int:
    """The least p-value is 1 / (1 + draws)."""
    draws, alpha = as_count(n_resamples, "n_resamples"), as_level(alpha)
    if 1 / (1 + draws) <= alpha:
        return draws
    if not isinstance(n_resamples, AtLeast):
        raise ValueError(
            f"n_resamples={draws:,} can never reject at alpha={alpha:g}, since the least p-value is "
            f"{1 / (1 + draws):.3g}: take at least {math.ceil(1 / max(alpha, 1e-300)) - 1:,} resamples"
        )
    if alpha * _MOST_CHOSEN < _DRAWS_IN_THE_TAIL:
        raise ValueError(f"alpha={alpha:g} needs over {_MOST_CHOSEN:,} resamples: raise it, or give n_resamples")
    return math.ceil(_DRAWS_IN_THE_TAIL / alpha) - 1


def powerless(least_pvalue: float, alpha: float, n: int) -> list[str]:
    """The reason, if no sample of this size could be rejected."""
    if least_pvalue <= alpha:
        return []
    return [
        f"with only {n:,} points, the p-value is about {least_pvalue:.2g} or more whatever the model, so the test "
        f"cannot reject at alpha={alpha:g}. Take more points."
    ]
