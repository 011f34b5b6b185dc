"""The code in the docs and in examples/ runs, and each walk-through comes out as it says."""

import re
import runpy

import pytest
import torch
from cases import ROOT
from matplotlib import pyplot

run_page = runpy.run_path(str(ROOT / "tools/run_page.py"))["run"]
BLOCKS = {
    f"{page.name}-{index}": block
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for index, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.fixture
def walk_through(tmp_path, monkeypatch):
    def run(name):
        text = (ROOT / "docs/guides" / name).read_text(encoding="utf-8")
        _, names = run_page(text)
        assert {path.name for path in tmp_path.iterdir()} == set(re.findall(r"!\[.*\]\((.*)\)", text))
        return names

    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("agg")
    yield run
    pyplot.close("all")


@pytest.mark.exhaustive
def test_the_sampler_walk_through(walk_through):
    names = walk_through("sampler.md")
    assert names["before"].verdict == "fail"
    assert names["before"].findings[0].kind == "scale"
    assert names["after"].pvalue > 0.005
    assert (names["rough"].verdict, names["rough"].findings[0].name) == ("fail", "log tau")
    assert names["comparison"].ranking[0] == "with Metropolis"
    # With the schools' own effects integrated out, the posterior of mu and tau fits on a grid.
    mu, tau = torch.meshgrid(torch.linspace(-25, 35, 601), torch.linspace(0.01, 39.99, 2000), indexing="ij")
    fits = torch.distributions.Normal(mu[..., None], names["error"].hypot(tau[..., None])).log_prob(names["effect"])
    weights = (fits.sum(2) - (mu**2 + tau**2) / 50).double().flatten().softmax(0)
    for name, values in ("mu", mu), ("tau", tau):
        row, truth = names["table"][name], weights @ values.flatten().double()
        assert abs(row.mean - truth) < 4 * row.standard_error
        assert row.standard_error < row.plain_standard_error / 3


@pytest.mark.exhaustive
def test_the_model_walk_through(walk_through):
    names = walk_through("model.md")
    assert names["before"].reject
    assert names["after"].pvalue > 0.005
    assert abs(names["losses"][-1]) < names["losses"][0] / 50


def test_the_building_walk_through(walk_through):
    wide, own = walk_through("building.md")["pvalues"]
    assert own < 0.005 < wide


@pytest.mark.parametrize("name", BLOCKS)
def test_docs(name, capsys):
    exec(BLOCKS[name], {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
@pytest.mark.exhaustive
def test_examples(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    output = capsys.readouterr().out
    assert output
    assert "nan" not in output
