"""The arguments that many functions share are described once, here, and added to each one's docstring."""

import inspect
import textwrap
from collections.abc import Iterable
from typing import Any

_SHARED = {
    "x": "The sample: `(n, d)` points or `(chains, n, d)` in any kind of array, a list of chains, a data frame, a dict "
    "of variables, one file or several, or `Draws`.",
    "score": "∇ log p: its values, in the form of the points; a function of the points; an object with `.score` or "
    "`.log_prob`, such as a `Distribution`; or `None`, if `x` brings its own.",
    "kernel": "Any `Kernel`, or `None` for the default: `IMQ()`, which tests and selections whiten if the sample is "
    "badly scaled.",
    "y": "`(m, d)` points for the columns. The default is `x`.",
    "score_y": "The score at `y`, in any form of `score`. The default is `score`, if that is a model.",
    "critic": "A function or module from `(n, d)` to `(n, d)` that treats each row alone.",
    "trace": '`"exact"` takes a divergence in d backward passes, and `"hutchinson"` estimates it in one.',
    "alpha": "The level, between 0 and 1: how often a right sample may be rejected.",
    "n_resamples": "How many draws to take from the null distribution. The default rises if `alpha` needs more.",
    "bootstrap": '`"auto"` gives a sign to each block of rows that move together. The others are as in `ksd_test`.',
    "flip_probability": "How often the Markov bootstrap's sign changes from one row to the next. The default follows "
    "from the chains' autocorrelation.",
    "generator": "A `torch.Generator` for all that is random, or `None` for the global one.",
    "group": "A `torch.distributed` process group, or `None` for the default one.",
    "backend": '`"native"` for the compiled kernels, `"torch"` for plain PyTorch, or `"auto"` for the first that runs.',
    "progress": "`True` or `False` shows or hides a bar. `None` shows one on a terminal, after a second.",
    "check_finite": "`False` checks no values, so a NaN going in gives a NaN, and a GPU is not waited for.",
    "ax": "The matplotlib axes to draw on, which are returned. The default is a new figure's.",
}


def describe_shared(functions: Iterable[Any], **own: str) -> None:
    """`own` descriptions replace the shared ones."""
    for function in filter(inspect.isfunction, functions):
        if function.__doc__ is None:  # under python -OO
            continue
        parameters = inspect.signature(function).parameters
        prose, prompt, example = inspect.cleandoc(function.__doc__).partition(">>>")
        lines = [
            textwrap.fill(f"- `{name}`: {own.get(name, _SHARED[name])}", 116, subsequent_indent="  ")
            for name in parameters
            if name in _SHARED and f"- `{name}`" not in prose
        ]
        joint = "\n" if "\n- `" in prose else "\n\n"
        function.__doc__ = (prose.rstrip() + joint * bool(lines) + "\n".join(lines) + "\n\n" + prompt + example).strip()
