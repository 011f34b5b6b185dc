"""Every public name is in the reference, describes its arguments, and has an example that runs."""

import doctest
import inspect
import os
import pkgutil
import re
from importlib.util import find_spec

import pytest
import torch
from cases import ROOT, import_pyro

import stein_ext as se

LISTED = re.findall(
    r"^::: stein_ext\.([\w.]+)$", (ROOT / "docs/reference.md").read_text(encoding="utf-8"), re.MULTILINE
)
CALLABLES = [name for name in LISTED if name != "types"]
LIBRARIES = {f"from_{name}": name for name in ("cmdstanpy", "emcee", "numpyro", "pymc", "pyro")}
LIBRARIES |= {"from_arviz": "xarray", "compat.pyro.SVGD": "pyro"}


def public(name):
    if LIBRARIES.get(name) == "pyro":
        import_pyro()
    if name in LIBRARIES and not find_spec(LIBRARIES[name]) and not os.environ.get("STEIN_EXT_ALL_SAMPLERS"):
        pytest.skip(f"{LIBRARIES[name]} is not installed")
    return pkgutil.resolve_name(f"stein_ext.{name}")


def is_only_received(value):
    return inspect.isclass(value) and (
        issubclass(value, tuple | Exception) or (hasattr(value, "__match_args__") and not issubclass(value, se.Kernel))
    )


def test_the_reference_lists_every_public_name():
    names = {
        *se.__all__,
        *(f"{part}.{name}" for part in ("plot", "distributed", "jax") for name in getattr(se, part).__all__),
    }
    assert {name for name in LISTED if not name.startswith("compat.")} == names - {"__version__"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", CALLABLES)
def test_arguments_are_described(name):
    text = inspect.getdoc(value := public(name))
    assert text
    if is_only_received(value):
        return
    assert ">>>" in text
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]*)`", text))))
    parameters = inspect.signature(value).parameters
    assert set(parameters) <= quoted
    if not name.startswith("compat."):
        assert all(str(parameters[each].annotation) != "typing.Any" for each in {"x", "score"} & set(parameters))


@pytest.mark.filterwarnings("ignore")  # the samplers' own
@pytest.mark.parametrize("name", CALLABLES)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    value, runner = public(name), doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(value, name, module=False, globs={"torch": torch, **vars(se)}):
        assert not runner.run(test).failed
