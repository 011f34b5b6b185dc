"""What the releases stored still opens whole. They wrote the fixtures themselves; see tests/data/README.md."""

import json
import pickle
import pkgutil
import shutil

import pytest
import torch
from cases import DATA
from release import stored

import stein_ext as se
from stein_ext import cli
from stein_ext.study import trials

FIRST, SECOND = DATA / "release/ac52456", DATA / "release/142cf6e"
SURFACE = json.loads((SECOND / "surface.json").read_text())
EXPECTED = {folder: torch.load(folder / "expected.pt") for folder in (FIRST, SECOND)}
X = EXPECTED[SECOND]["x"]


def assert_holds(got, expected, where=""):
    """A dict may have gained entries, and so a record's own repr may have gained fields."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(got[key], value, f"{where}/{key}")
    elif isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_holds(*pair, where)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(got, expected, msg=lambda text: f"{where}: {text}")
    elif isinstance(expected, str) and expected.startswith("ParameterSummary("):
        assert got.startswith(expected[:-1]), where
    else:
        assert got == expected, where


def unpickled(folder):
    return pickle.loads((folder / "objects.pickle").read_bytes())


def pickled_again(folder):
    return pickle.loads(pickle.dumps(unpickled(folder)))


def through_an_allowlist(folder):
    """Torch knows an allowed class by its module and its name, so those must be the stored ones."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(folder / "objects.pt")
    public = [getattr(se, name.rpartition(".")[2], None) if name.startswith("stein_ext") else None for name in names]
    allowed = [each or pkgutil.resolve_name(name) for each, name in zip(public, names, strict=True)]
    with torch.serialization.safe_globals([*allowed, set, type(X.numpy().dtype)]):
        return torch.load(folder / "objects.pt", weights_only=True)


every_way = pytest.mark.parametrize("load", [unpickled, pickled_again, through_an_allowlist])


@every_way
def test_the_first_layout(load):
    objects, x = load(FIRST), EXPECTED[FIRST]["x"]
    results, (*tuples, draws) = objects["results"], objects["tuples"]
    behaviour = {
        "kernels": [[repr(kernel), se.ksd(x, -x, kernel)] for kernel in objects["kernels"]],
        "modules": {name: module(x[:5]).detach() for name, module in objects["modules"].items()},
        "results": {name: str(result) for name, result in results.items()},
        "tuples": [*([type(each).__name__, each[0]] for each in tuples), [type(draws).__name__, draws.x]],
    }
    assert_holds(behaviour, EXPECTED[FIRST]["behaviour"])
    assert (len(results["aggregated"].singles), results["fssd"].locations.shape) == (10, (2, 3))
    assert (results["lsd"].critic(x).shape, len(results["lsd"].curves.objective)) == (x.shape, 5)
    assert results["markov"].details()["flip_probability"] == results["markov"].flip_probability > 0


@every_way
def test_the_second_layout(load):
    assert_holds(stored.plain(load(SECOND), X), EXPECTED[SECOND]["behaviour"])


@pytest.mark.parametrize("folder", [FIRST, SECOND], ids=lambda folder: folder.name)
def test_state_dicts(folder):
    expected, modules = EXPECTED[folder], stored.modules(-X)
    points = expected["x"][:5] if folder == FIRST else (X[:5] > 0).double()
    for name, state in expected["states"].items():
        modules[name].load_state_dict(state)
        torch.testing.assert_close(modules[name](points), expected["behaviour"]["modules"][name])


def test_the_same_calls_give_the_same_results():
    for name, new in stored.results(X).items():
        old = EXPECTED[SECOND]["behaviour"]["results"][name]
        assert (new.statistic, new.pvalue) == pytest.approx((old["statistic"], old["pvalue"]), rel=1e-5), name
        assert (type(new).__name__, new.method) == (old["class"], old["method"])


@pytest.mark.parametrize("name", SURFACE["schemas"])
def test_op_schemas_only_gain_trailing_defaults(name):
    (old, old_result), (new, new_result) = (
        each[name].split(") -> ") for each in (SURFACE["schemas"], stored.schemas())
    )
    assert (new[: len(old)], new_result) == (old, old_result)
    assert all("=" in added for added in new[len(old) :].split(", ")[1:])


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_flags(command):
    new = stored.flags()[command]
    for flag, old in SURFACE["flags"][command].items():
        assert new[flag]["nargs"] == old["nargs"]
        assert set(old["choices"] or ()) <= set(new[flag]["choices"] or ())


def test_the_studys_progress(tmp_path, monkeypatch, capsys):
    cells = [("poster", 0.0), ("poster", 2.0), ("published", 0.0)]
    shutil.copy(FIRST / "progress.json", tmp_path)
    monkeypatch.setattr(trials, "plan", lambda _: [trials.Batch(name, 6, 4, sigma, 0, 2) for name, sigma in cells])
    monkeypatch.setattr(trials, "run", None)
    assert cli.main(["reproduce", "--out", str(tmp_path)]) == 0
    assert "0 of 3 batches are left" in capsys.readouterr().err
    assert (tmp_path / "rates.csv").read_text() == (FIRST / "rates.csv").read_text()
