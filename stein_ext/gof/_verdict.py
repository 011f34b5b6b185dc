"""From a test's p-value to its verdict, once the reasons to doubt it have been weighed."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from stein_ext._util.warn import recorded
from stein_ext.draws import Draws
from stein_ext.gof._edges import Doubt, edges_of
from stein_ext.gof._rounding import rounding_of
from stein_ext.gof._wild import wild_draws, wild_rows
from stein_ext.gof.results import SteinTestResult
from stein_ext.intake.bounded import said_of

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result", bound=SteinTestResult)
RETEST_SHARE = 0.1  # of alpha, so that a right sample under a doubt is nearly always inconclusive


def standing_doubt(
    draws: Draws,
    rejects: bool,
    pvalue_after: Callable[[Callable[[Draws], Draws]], float],
    alpha: float,
    resamples: int | None,
) -> Doubt | None:
    """One that the sample raises, unless the rejection holds on a sample that a remedy has freed of it."""
    doubt = rounding_of(draws) or (edges_of(draws) if rejects else None)
    if doubt is None or doubt.remedy is None or not rejects:
        return doubt
    level = min(alpha, max(alpha * RETEST_SHARE if doubt.is_sure else alpha, 1 / (1 + (resamples or math.inf))))
    try:
        with recorded(silently=True):
            return None if pvalue_after(doubt.remedy) <= level else doubt
    except ValueError:  # too few rows are left, or the user's options do not suit them
        return doubt


def judged(
    test: Callable[..., _Result], *samples: Draws, generator: torch.Generator | None = None, are_rivals: bool = False
) -> _Result:
    """test(*samples), which are the same rows under one model or more. `generator` is the one that it draws from."""
    result, draws = test(*samples), samples[0]

    def pvalue_after(remedy: Callable[[Draws], Draws]) -> float:
        state = None if generator is None else generator.get_state()
        again = test(*map(remedy, samples))
        if generator is not None and state is not None:
            generator.set_state(state)
        return 1.0 if again.inconclusive else again.pvalue

    null = result.null_distribution
    doubt = standing_doubt(draws, result.reject, pvalue_after, result.alpha, None if null is None else len(null))
    if doubt and are_rivals and not doubt.is_sure:  # the remedy changes which of two wrong models is nearer
        doubt = None
    if not (doubt or result.reject or result.inconclusive) and not are_rivals:
        doubt = next((Doubt(reason, None) for reason in wild_draws(draws, wild_rows(draws))), None)
    return with_support(result if doubt is None else result._doubted(doubt.reason), draws)


def with_support(result: _Result, draws: Draws) -> _Result:
    if draws._space is None:
        return result
    return dataclasses.replace(result, notes=(said_of(draws._space.model), *result.notes))


def carries_warnings(test: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Puts a test's warnings into its result."""

    @functools.wraps(test)
    def run(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        with recorded() as messages:
            result = test(*arguments, **options)
        if not messages:
            return result
        return dataclasses.replace(result, warnings=tuple(dict.fromkeys([*result.warnings, *messages])))

    return run
