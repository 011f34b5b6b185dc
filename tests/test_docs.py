"""The examples in docstrings, in the docs and in examples/ all run."""

import doctest
import importlib
import pkgutil
import re
import runpy

import pytest
import torch
from cases import ROOT

import stein_ext as se

BLOCKS = {
    f"{page.name}-{index}": block
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for index, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


def test_docstrings():
    names = [module.name for module in pkgutil.walk_packages(se.__path__, "stein_ext.")]
    modules = [importlib.import_module(name) for name in names if name != "stein_ext.compat.pyro"]  # Pyro is optional
    # A stored class gives its released path as its module, so the search of its own would pass over it.
    stored = [value for value in vars(se).values() if isinstance(value, type) and value.__module__ not in names]
    finder, runner, namespace = doctest.DocTestFinder(), doctest.DocTestRunner(), {"torch": torch, **vars(se)}
    results = [runner.run(test) for each in modules + stored for test in finder.find(each, extraglobs=namespace)]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("name", BLOCKS)
def test_docs(name, capsys):
    exec(BLOCKS[name], {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    output = capsys.readouterr().out
    assert output
    assert "nan" not in output
