"""CmdStan's diagnostic files: the sampler's columns, then the unconstrained parameters, their momenta and g."""

import os
import re
from collections.abc import Iterable

import numpy as np
import torch

from stein_ext.draws import Draws
from stein_ext.readers.chains import join
from stein_ext.readers.layout import problem
from stein_ext.readers.table import Table, read_table
from stein_ext.types import File

_SETTING = re.compile(r"\W*(\w+)\s*=\s*(\w+)")
# Ordinary output has the same three groups if its parameters are named a, p_a and g_a.
_ORDINARY_OUTPUT = re.compile(r"\W*(Adaptation terminated|Step size =|start_datetime|stanc_version)")
_ADVICE = "run CmdStan with `output diagnostic_file=FILE` and pass that file, or give a file of scores as well"


def read_stan(*paths: File | Iterable[File]) -> Draws:
    """One chain per diagnostic file, after warm-up and on the unconstrained scale, with the scores -g.

    `paths` are strings or `Path`s, and may also come in one list.

    >>> with open("diagnostic.csv", "w") as file:
    ...     print("lp__,mu,p_mu,g_mu", "-0.125,0.5,1.2,0.5", "-2,-2,0.3,-2", sep="\\n", file=file)
    >>> read_stan("diagnostic.csv").score.flatten().tolist()
    [-0.5, 2.0]
    """
    files = [each for path in paths for each in ([path] if isinstance(path, str | os.PathLike) else path)]
    return join(files, [stan_draws(read_table(path)) for path in files])


def is_stan(table: Table) -> bool:
    is_advi = any("time_in_seconds,ELBO" in line for line in [*table.comments, ",".join(table.names or ())])
    return is_advi or "lp__" in (table.names or ())


def _settings(table: Table) -> dict[str, str]:
    settings = {match[1]: match[2] for comment in table.comments if (match := _SETTING.match(comment))}
    if "num_samples" not in settings and all(settings.get(name, "").isdecimal() for name in ("iter", "warmup")):
        samples = int(settings["iter"]) - int(settings["warmup"])  # RStan's count includes the warm-up
        settings |= {"num_samples": str(samples), "num_warmup": settings["warmup"]}
    return settings


def _check_method(table: Table) -> None:
    settings, names = _settings(table), table.names or []
    method = settings.get("method", "sample")
    if "fixed_param" in (settings.get("algorithm", "").lower(), settings.get("sampler_t", "").lower()):
        cause = "is from Stan's fixed_param sampler, which moves no parameter and takes no gradient"
    elif method == "log_prob" or (names[:1] == ["lp__"] and {name[:2] for name in names[1:]} == {"g_"}):
        cause = "is from Stan's log_prob method: it holds gradients, but not the points at which they were taken"
    elif is_stan(table) and "lp__" not in names:
        cause = (
            "is the diagnostic file of Stan's variational method (ADVI): it holds the ELBO, but no draws or gradients"
        )
    elif method in ("variational", "pathfinder", "laplace", "optimize"):
        cause = f"is from Stan's {method} method, which writes no gradients of its draws"
    else:
        return
    raise ValueError(f"{table.path} {cause}. Pass HMC's diagnostic_file, or a file of points and one of their scores")


def _diagnostic_columns(table: Table) -> tuple[int, list[str]] | None:
    """Where the parameters begin, and their names, if their momenta and gradients follow."""
    titles = table.names or []
    first = 1 + max((column for column, name in enumerate(titles) if name.endswith("__")), default=len(titles))
    names = titles[first : first + (len(titles) - first) // 3]
    expected = [prefix + name for prefix in ("", "p_", "g_") for name in names]
    is_ordinary = not names or titles[first:] != expected or any(map(_ORDINARY_OUTPUT.match, table.comments))
    return None if is_ordinary else (first, names)


def is_ordinary_output(table: Table) -> bool:
    """Whether it holds draws, but no gradients."""
    method, names = _settings(table).get("method"), table.names or []
    is_of_gradients = method == "log_prob" or {name[:2] for name in names[1:]} == {"g_"}
    return "lp__" in names and not is_of_gradients and method != "optimize" and _diagnostic_columns(table) is None


def without_warm_up(table: Table) -> Table:
    """Of ordinary output. The first row of ADVI's is its mean, and no draw."""
    skipped = 1 if _settings(table).get("method") == "variational" else _warm_up_rows(table)
    return table._replace(values=table.values[skipped:], lines=table.lines[skipped:])


def stan_draws(table: Table) -> Draws:
    _check_method(table)
    if table.names is None or not is_stan(table):
        raise ValueError(f"{table.path} is not from CmdStan, since it has no column lp__: {_ADVICE}")
    if (columns := _diagnostic_columns(table)) is None:
        raise ValueError(f"{table.path} is ordinary Stan output, which holds no gradients: {_ADVICE}")
    (first, names), d = columns, len(columns[1])
    rows, x, g = slice(_warm_up_rows(table), None), range(first, first + d), range(first + 2 * d, first + 3 * d)
    table.check_finite(rows, [*x, *g])
    points, potential = (torch.from_numpy(np.take(table.values[rows], columns, 1))[None] for columns in (x, g))
    marks = table.values[rows, table.names.index("divergent__")] if "divergent__" in table.names else None
    counts = None if marks is None else [int((marks == 1).sum())]
    return Draws(points.numpy(), potential.neg_(), names, from_stan=True, divergences=counts)


def _warm_up_rows(table: Table) -> int:
    """No comment marks their end, so they are counted from the settings."""
    settings = _settings(table)
    counts = [settings.get(name, "") for name in ("num_samples", "num_warmup", "thin")]
    if not all(map(str.isdecimal, counts)) or "save_warmup" not in settings or int(counts[2]) == 0:
        names = table.names or []
        if "stepsize__" in names and np.ptp(table.values[:, names.index("stepsize__")]) > 0:
            raise ValueError(
                f"{table.path} has lost CmdStan's comments, which tell its warm-up from its draws: "
                "pass the diagnostic_file as it was written"
            )
        return 0
    samples, warm_up, thin = map(int, counts)
    skipped = -(-warm_up // thin) if settings["save_warmup"].lower() in ("1", "true") else 0
    promised, found = skipped - (-samples // thin), len(table.values)
    finished = any("Elapsed Time" in comment for comment in table.comments)
    if found > promised or (found < promised and (skipped or not finished)):
        cause = "is cut short" if found < promised and not finished else "has been edited"
        counted = f"it has {found:,} rows, but its settings give {promised:,}"
        raise problem(table.path, int(table.lines[-1]), f"the file {cause}: {counted}")
    if found == skipped:
        raise ValueError(f"{table.path} holds only warm-up")
    return skipped
