"""The examples in the docs and in examples/ all run."""

import re
import runpy

import pytest
from cases import ROOT

BLOCKS = {
    f"{page.name}-{index}": block
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for index, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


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
