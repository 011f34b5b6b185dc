"""A compiled Stan model, run as a program: for its log density, and for the unconstrained images of its draws."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from torch import Tensor

_CHAINS_AT_ONCE = 100  # each keeps three files open
_DIGITS = "sig_figs=18"
# A step too short to change a float, so the one draw is the initial point. Its diagnostic file has it unconstrained.
_STANDING_STILL = (
    "sample num_warmup=0 num_samples=1 adapt engaged=0 algorithm=hmc engine=nuts max_depth=1 stepsize=1e-300"
)
_ROUNDING = 1e-4


class Program:
    def __init__(self, executable: str, data: bytes | None, suffix: str, seed: int) -> None:
        """The seed is the fit's, since transformed data may be random."""
        self._folder = tempfile.TemporaryDirectory()
        self._path, self._executable = Path(self._folder.name), str(Path(executable).resolve())
        self._settings = ["random", f"seed={seed}"]
        if data is not None:
            (file := self._path / f"data{suffix}").write_bytes(data)
            self._settings += ["data", f"file={file}"]

    def _run(self, folder: Path, *arguments: str) -> str:
        """What it said, if it failed."""
        command = [self._executable, *arguments, *self._settings]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
        return " ".join((done.stderr or done.stdout or "it stopped").split())[:400] if done.returncode else ""

    def evaluate(self, rows: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The program stops at a point that it rejects, which has no mass, and is started again beyond it."""
        points = rows.cpu().double().numpy()
        results = np.full((len(points), 1 + points.shape[1]), np.nan)
        results[:, 0], left = -np.inf, np.flatnonzero(np.isfinite(points).all(1))
        with tempfile.TemporaryDirectory(dir=self._path) as name:
            while len(left):
                (Path(name) / "z.json").write_text(json.dumps({"params_r": points[left].tolist()}))
                self._run(Path(name), "log_prob", "unconstrained_params=z.json", "output", "file=lp.csv", _DIGITS)
                found = _table(Path(name) / "lp.csv")[1]
                results[left[: len(found)]], left = found.reshape(-1, results.shape[1]), left[len(found) + 1 :]
        return results[:, 0], results[:, 1:]

    def unconstrained(self, variables: dict[str, np.ndarray]) -> tuple[list[str], np.ndarray]:
        """Stan's names for the columns, and the rows. Not all the (n, ...) variables need be parameters."""
        n = len(next(iter(variables.values())))
        # Tuples and complex numbers have no plain JSON. If one is a parameter, it gets a random start, which is caught.
        variables = {name: _unrounded(values) for name, values in variables.items() if values.dtype.kind in "fi"}
        rows, names = list[np.ndarray](), list[str]()
        while len(rows) < n:
            places = range(len(rows), min(n, len(rows) + (_CHAINS_AT_ONCE if rows else 2)))
            with tempfile.TemporaryDirectory(dir=self._path) as name:
                folder, count = Path(name), max(2, len(places))  # Stan numbers its files only for several chains
                for chain in range(count):
                    point = {name: values[places[chain % len(places)]].tolist() for name, values in variables.items()}
                    (folder / f"x_{chain + 1}.json").write_text(json.dumps(point))
                output = ["output", "file=out.csv", "diagnostic_file=z.csv", "refresh=0", _DIGITS]
                if said := self._run(folder, *_STANDING_STILL.split(), f"num_chains={count}", "init=x.json", *output):
                    raise ValueError(
                        f"Stan could not take the fit's draws. Pass the model and the data that made it; or fit again "
                        f"with sig_figs=18, if a draw was rounded off its support. Stan said: {said}"
                    )
                for chain in range(len(places)):
                    titles, values = _table(folder / f"z_{chain + 1}.csv")
                    first = titles.index("energy__") + 1
                    names = titles[first : first + (len(titles) - first) // 3]
                    rows.append(values[0, first : first + len(names)])
            if (stems := {name.partition(".")[0] for name in names}) - variables.keys():
                raise ValueError(
                    "a tuple or complex parameter cannot go back to Stan: sample with save_diagnostics=True"
                )
            variables = {name: values for name, values in variables.items() if name in stems or values[0].size < 2}
        return names, np.array(rows)


def _table(path: Path) -> tuple[list[str], np.ndarray]:
    lines = [line.split(",") for line in path.read_text().splitlines() if line and not line.startswith("#")]
    return lines[0] if lines else [], np.array(lines[1:], float)


def _unrounded(values: np.ndarray) -> np.ndarray:
    """Stan prints too few digits to pass its own checks of sums and lengths, so what all draws nearly meet is met."""
    for axis in range(max(1, values.ndim - 2), values.ndim):
        sums, sizes = values.sum(axis, keepdims=True), np.linalg.norm(values, axis=axis, keepdims=True)
        if (abs(sums - 1) < _ROUNDING).all():
            values = values / sums
        elif (abs(sums) <= _ROUNDING * sizes).all():
            values = values - sums / values.shape[axis]
        elif (abs(sizes - 1) < _ROUNDING).all():
            values = values / sizes
    return values
