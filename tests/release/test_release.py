"""Programs and data from release ac52456 keep working. That release wrote the fixtures, with `surface.py`."""

import dataclasses
import importlib
import json
import pickle
import shutil
import subprocess
import sys
from functools import reduce

import pytest
import torch
from cases import DATA
from release import surface

import stein_ext as se
from stein_ext import cli
from stein_ext.study import trials

FIXTURES = DATA / "release"
SURFACE = json.loads((FIXTURES / "surface.json").read_text())
EXPECTED = torch.load(FIXTURES / "expected.pt")
X = EXPECTED["x"]
OPTIONAL = ("VAR_POSITIONAL", "VAR_KEYWORD")


def assert_same(got, expected):
    if isinstance(expected, dict):
        assert got.keys() == expected.keys()
        got, expected = list(got.values()), list(expected.values())
    if isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, str):
        assert got == expected
    else:
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("path", SURFACE["modules"])
def test_import_paths_and_signatures(path):
    if path.endswith("pyro") and not hasattr(torch.jit, "script"):
        pytest.skip("Pyro needs torch.jit.script, which this torch no longer has")
    module = importlib.import_module(path)
    for name, old in SURFACE["modules"][path].items():
        value = reduce(getattr, name.split("."), module)
        new = surface.parameters(value) if old else []
        positional = [each for each in old if each[1] != "KEYWORD_ONLY" and each[1] != "VAR_KEYWORD"]
        assert new[: len(positional)] == positional, name
        assert all(each in new for each in old), name
        assert all(each in old or each[2] is not None or each[1] in OPTIONAL for each in new), name


def test_modules_are_attributes_after_a_bare_import():
    program = f"import stein_ext; [getattr(stein_ext, name).__name__ for name in {SURFACE['attributes']}]"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", SURFACE["schemas"])
def test_op_schemas_only_gain_trailing_defaults(name):
    (old, old_result), (new, new_result) = (
        each[name].split(") -> ") for each in (SURFACE["schemas"], surface.schemas())
    )
    assert (new[: len(old)], new_result) == (old, old_result)
    assert all("=" in added for added in new[len(old) :].split(", ")[1:])


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_flags(command):
    new = surface.flags()[command]
    for flag, old in SURFACE["flags"][command].items():
        assert new[flag]["nargs"] == old["nargs"]
        assert set(old["choices"] or ()) <= set(new[flag]["choices"] or ())


def load_with_an_allowlist():
    classes = [se.RBF, se.IMQ, se.Matern52, se.MLPCritic, se.AffineCritic, se.GaussBernRBM, se.SteinTestResult]
    classes += [se.TrainingCurves, se.KSDDiagnostics, se.SteinTerms, se.Draws, torch.nn.ParameterList, set]
    with torch.serialization.safe_globals(classes):
        return torch.load(FIXTURES / "objects.pt", weights_only=True)


def unpickle():
    return pickle.loads((FIXTURES / "objects.pickle").read_bytes())


@pytest.mark.parametrize("load", [unpickle, load_with_an_allowlist, lambda: pickle.loads(pickle.dumps(unpickle()))])
def test_pickles(load):
    objects = load()
    assert_same(surface.behaviour(objects, X), EXPECTED["behaviour"])
    results = objects["results"]
    assert (len(results["aggregated"].singles), results["fssd"].locations.shape) == (10, (2, 3))
    assert (results["lsd"].critic(X).shape, len(results["lsd"].curves.objective)) == (X.shape, 5)


def test_state_dicts():
    modules = {"mlp": se.MLPCritic(3, (4, 5)).double(), "affine": se.AffineCritic.fit(-X, X)}
    modules["rbm"] = se.GaussBernRBM.random(3, 2, coupling=0.7, dtype=torch.float64)
    for name, module in modules.items():
        module.load_state_dict(EXPECTED["states"][name])
        torch.testing.assert_close(module(X[:5]), EXPECTED["behaviour"]["modules"][name])


def test_round_samples_get_the_same_results():
    for name, new in surface.results(X).items():
        old = unpickle()["results"][name]
        assert isinstance(new, se.SteinTestResult)
        assert (new.statistic, new.pvalue) == pytest.approx((old.statistic, old.pvalue), rel=1e-5), name
        assert (new.method, repr(new.kernel), new.flip_probability) == (
            old.method,
            repr(old.kernel),
            old.flip_probability,
        )
        assert vars(old).keys() <= {field.name for field in dataclasses.fields(new)}
        assert dataclasses.replace(new, alpha=0.999999).reject == (old.pvalue < 1)


def test_the_studys_progress(tmp_path, monkeypatch, capsys):
    shutil.copy(FIXTURES / "progress.json", tmp_path)
    monkeypatch.setattr(trials, "plan", lambda _: surface.SMALL_PLAN)
    monkeypatch.setattr(trials, "run", None)
    assert cli.main(["reproduce", "--out", str(tmp_path)]) == 0
    assert "0 of 3 batches are left" in capsys.readouterr().err
    assert (tmp_path / "rates.csv").read_text() == (FIXTURES / "rates.csv").read_text()
