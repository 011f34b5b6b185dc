"""The examples in docstrings, in the docs and in examples/ all run."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import pytest
import torch

import stein_ext as se

ROOT = Path(__file__).parents[1]
BLOCKS = {
    f"{page.name}-{index}": block
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for index, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


def test_docstrings():
    names = [module.name for module in pkgutil.walk_packages(se.__path__, "stein_ext.")]
    modules = [importlib.import_module(name) for name in names if name != "stein_ext.compat.pyro"]  # Pyro is optional
    results = [doctest.testmod(module, extraglobs={"torch": torch, **vars(se)}) for module in modules]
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
