"""A report as text, HTML, JSON and a picture; and its R-hat and ESS."""

import json
import pickle
from html.parser import HTMLParser

import numpy as np
import oracle
import pytest
import torch
from cases import DATA, posterior

import stein_ext as se
from stein_ext.diagnostics.convergence import rhat_and_ess

NAMES = ["<script>alert(1)</script>", "$a^$ & <b>", "two\nlines\x1b[31m"]


@pytest.fixture(scope="module")
def report():
    x = torch.randn(4, 300, 3, generator=torch.Generator().manual_seed(0)) + 0.5
    return se.check(se.Draws(x, -x, tuple(NAMES), divergences=[0, 2, 0, 5]))


def test_names_stay_text_in_html(report):
    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)

        def handle_data(self, data):
            texts.append(data)

    for page in report.to_html(), report._repr_html_():
        tags, texts = set(), []
        Reader().feed(page)
        assert not tags & {"script", "link", "img"}
        assert {*NAMES, "FAIL", "Divergences"} <= set(texts)


def test_the_text(report):
    text = str(report)
    assert text.startswith("FAIL: ")
    assert "two\\nlines\\x1b[31m: about 0." in text
    assert "7 of the 1,200 draws diverged" in text
    passed = str(se.check(*posterior("earnings_nuts"))).replace("\n", " ")
    assert "would probably have been seen" in passed
    assert "No Stein test sees" in passed


def test_json_and_pickles(report):
    got = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (got["verdict"], got["pvalue"], got["chains"][3]["divergences"]) == ("fail", report.pvalue, 5)
    assert {"name", "kind", "size", "pvalue"} <= got["findings"][0].keys()
    assert pickle.loads(pickle.dumps(report)) == report
    assert json.dumps(se.check(torch.ones(9, 2), torch.neg).to_dict(), allow_nan=False)


def test_the_picture(report):
    figure = report.plot()
    figure.draw_without_rendering()
    shifts, _, evidence, *_, blame, divergences = figure.axes
    points = [line.get_xdata()[0] for line in shifts.lines if line.get_marker() == "o"]
    assert sorted(points) == sorted(each.shift for each in report.parameters)
    assert [bar.get_width() for bar in divergences.patches] == [0, 2, 0, 5]
    assert sorted(bar.get_width() for bar in evidence.patches) == sorted(each.evidence for each in report.parameters)
    assert sum(bar.get_width() for bar in blame.patches) == pytest.approx(100)
    se.check(torch.ones(4, 9, 2), torch.neg).plot().draw_without_rendering()


def test_rhat_and_ess_are_those_that_arviz_gave():
    for name, expected in json.loads((DATA / "reference" / "arviz_posteriors.json").read_text())["expected"].items():
        parameters = se.check(*posterior(name)).parameters
        np.testing.assert_allclose([each.rhat for each in parameters], expected["rhat"], rtol=1e-9)
        np.testing.assert_allclose([each.ess for each in parameters], expected["ess"], rtol=1e-9)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("count", "n", "rho"), [(4, 501, 0.9), (2, 9, 0.0), (3, 200, -0.8), (4, 60, 0.999), (1, 300, 0.5)]
)
def test_rhat_and_ess_against_arviz(count, n, rho):
    arviz, x = pytest.importorskip("arviz"), oracle.ar1(n, 6, rho, (count,))
    x[..., 0] = x[..., 0].round(decimals=1)  # ties
    (rhat, ess), data = rhat_and_ess(list(x)), arviz.convert_to_dataset(x.numpy())
    np.testing.assert_allclose(ess, arviz.ess(data)["x"], rtol=1e-9)
    if count > 1:  # ArviZ does not split a single chain
        np.testing.assert_allclose(rhat, arviz.rhat(data)["x"], rtol=1e-9)
