"""CmdStanPy's fits."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stein_ext.draws import Draws
from stein_ext.draws.export import Recorded
from stein_ext.readers.samplers._cmdstan import Program
from stein_ext.readers.samplers._variables import Variable, completed, scale_between, side_by_side
from stein_ext.readers.stan import read_stan

_KINDS = "CmdStanMCMC", "CmdStanPathfinder", "CmdStanLaplace", "CmdStanVB"
_MOST_DISAGREEMENT, _PRINTED_SHARE = 0.01, 2e-5  # of a log density


def from_cmdstanpy(fit: Any, model: Any = None, data: Any = None) -> Draws:
    """The draws of `fit`, from `sample`, `pathfinder`, `laplace_sample` or `variational`, on the unconstrained scale.

    `model` is the `CmdStanModel`, and `data` the dict or file that it was given. They are not needed after
    `sample(..., save_diagnostics=True)`, but bring the live model. Stan names an unconstrained parameter as it does the
    constrained one, so here the name gains its scale.

    >>> import cmdstanpy
    >>> with open("scale.stan", "w") as file:
    ...     print("parameters { real<lower=0> sigma; } model { sigma ~ exponential(1); }", file=file)
    >>> model = cmdstanpy.CmdStanModel(stan_file="scale.stan")
    >>> from_cmdstanpy(model.sample(show_progress=False), model).names
    ('log sigma',)
    """
    if (kind := type(fit).__name__) not in _KINDS:
        raise TypeError(f"fit must be what sample, pathfinder, laplace_sample or variational returned, not a {kind}")
    files = getattr(getattr(fit, "runset", fit), "diagnostic_files", None) if kind == "CmdStanMCMC" else None
    has_gradients = bool(files) and all(files or ())
    if model is None and not has_gradients:
        raise ValueError(
            "the fit holds no gradients: call from_cmdstanpy(fit, model, data), with the CmdStanModel and the data "
            "that made it; or sample with save_diagnostics=True"
        )
    variables = fit.stan_variables(**{"mean": False} if kind == "CmdStanVB" else {})
    program, chains = None if model is None else _program(fit, model, data), getattr(fit, "chains", 1)
    scores: Any
    if program is None or has_gradients:
        stored = read_stan(*files or ())
        titles, rows, scores = list(stored._labels), stored.rows.numpy(), stored.scores
    else:
        (titles, rows), scores = program.unconstrained(variables), None
    columns = [_column(title, free, variables, chains) for title, free in zip(titles, rows.T, strict=True)]
    draws, statistics = side_by_side(columns)._with(from_stan=True), _statistics(fit)
    if program is not None:
        heights, scores = program.evaluate(draws.rows)
        _check_model(heights, statistics.get("log_p__", statistics.get("lp__")), rows, scores)
    plain = {name: torch.from_numpy(values) for name, values in variables.items() if values.dtype.kind == "f"}
    coordinates = {
        name: {f"{name}_dim_{axis}": list(range(1, 1 + size)) for axis, size in enumerate(values.shape[1:])}
        for name, values in plain.items()
    }
    divergent = statistics["divergent__"].reshape(chains, -1) if "divergent__" in statistics else None
    known: Any = {"constrain": Recorded(draws.rows, plain), "coordinates": coordinates, "divergent": divergent}
    return completed(draws, None if program is None else program.evaluate, scores=scores, **known)


def _statistics(fit: Any) -> dict[str, np.ndarray]:
    """The method's own columns, with the chains end to end."""
    table = fit.variational_sample if hasattr(type(fit), "variational_sample") else fit.draws()
    table = table.swapaxes(0, 1).reshape(-1, table.shape[2]) if table.ndim == 3 else table
    return {name: table[:, k] for k, name in enumerate(fit.column_names) if name.endswith("__")}


def _program(fit: Any, model: Any, data: Any) -> Program:
    import stanio

    if not getattr(model, "exe_file", None):
        raise TypeError(f"model must be the compiled CmdStanModel, not a {type(model).__name__}")
    if hasattr(fit.metadata, "cmdstan_config"):  # before CmdStanPy 2.0
        file, seed = (fit.metadata.cmdstan_config.get(name) for name in ("data_file", "seed"))
    else:
        file, seed = fit.config.data["file"], fit.config.random["seed"]
    if data is None and file and not os.path.exists(file):
        raise ValueError("the fit's data are no longer on disk: call from_cmdstanpy(fit, model, data)")
    data = file or None if data is None else data
    if isinstance(data, str | os.PathLike):
        return Program(model.exe_file, Path(data).read_bytes(), Path(data).suffix, seed)
    return Program(model.exe_file, None if data is None else stanio.json.dump_stan_json(data).encode(), ".json", seed)


def _column(title: str, free: np.ndarray, variables: dict[str, np.ndarray], chains: int) -> Variable:
    stem, *indices = title.split(".")
    try:
        place: Any = (slice(None), *(int(index) - 1 for index in indices))
        values = variables[stem][place]
    except (KeyError, IndexError, ValueError):
        values = None
    name = f"{stem}[{','.join(indices)}]" if indices else stem
    return Variable(name, scale_between(free, values), free.reshape(chains, -1))


def _check_model(heights: np.ndarray, printed: np.ndarray | None, rows: np.ndarray, scores: np.ndarray) -> None:
    """Other data would give other scores, and so fail a right fit."""
    if printed is None or not (is_known := np.isfinite(heights - printed)).any():
        return
    gaps = (heights - printed)[is_known]
    rounding = _PRINTED_SHARE * np.median((abs(printed) + (abs(scores) * (1 + abs(rows))).sum(1))[is_known])
    if np.median(abs(gaps - np.median(gaps))) > _MOST_DISAGREEMENT + rounding:
        raise ValueError("the fit's log densities are not this model's: pass the model and the data that made it")
