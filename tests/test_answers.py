"""`summary` and `compare`."""

import html
import json
import math
import pickle

import oracle
import pytest
import torch
from torch import distributions

import stein_ext as se

NAME = "<script>$a$</script>\n\x1b[31m"


def test_a_summary_of_constrained_variables():
    def constrain(x):
        return {"mu": 1e6 + x[:, :2].double(), "sigma": (x[:, 2] / 2).exp(), "one": x[:, 0] ** 0, "bad": x[:, 0].log()}

    x = oracle.ar1(300, 3, 0.5, (4,)).float()
    table = se.summary(se.Draws(x, -x, constrain=constrain))
    assert list(table) == ["mu[0]", "mu[1]", "sigma", "one", "bad"]
    assert table["mu[1]"][:2] == pytest.approx((1e6, 1), abs=1e-4)
    sigma, mean = table["sigma"], math.exp(1 / 8)
    assert abs(sigma.mean - mean) < 4 * sigma.standard_error < sigma.plain_standard_error
    assert sigma.sd == pytest.approx(mean * math.expm1(1 / 4) ** 0.5, rel=0.02)
    assert sigma.plain_mean == pytest.approx((x[..., 2] / 2).exp().mean().item())
    assert (table["one"][:3], math.isnan(table["bad"].mean)) == ((1, 0, 0), True)
    assert "1,000,000.00" in str(table)


def test_a_summary_of_a_bounded_model_and_of_some_variables():
    model = distributions.Exponential(torch.tensor([1.0, 100.0]))
    draws = se.Draws(model.sample((500,)), model, names=["a", "b"])
    table = se.summary(draws, variables="b")
    assert (list(table), table["b"][:2]) == (["b"], pytest.approx((0.01, 0.01), rel=0.01))
    with pytest.raises(ValueError, match="some of 'a', 'b'"):
        se.summary(draws, variables=["c"])


def langevin(step, n):
    """Without Metropolis's step, so its variance is 1 / (1 - step / 2)."""
    return oracle.ar1(n, 3, 1 - step, (2,)) / (1 - step / 2) ** 0.5


def test_step_sizes_are_ranked_whatever_their_lengths_and_units():
    units = torch.tensor([1e-3, 1, 1e3])
    runs = {1.0: langevin(1.0, 3000), 0.1: langevin(0.1, 1500), 1.4: langevin(1.4, 200), 0.6: langevin(0.6, 2000)}
    comparison = se.compare({step: x * units for step, x in runs.items()}, lambda x: -x / units**2)
    assert (comparison.ranking, 1.0 in comparison.tied) == ([0.1, 0.6, 1.0, 1.4], False)
    assert comparison[0.1].worth < comparison[0.1].draws / 8


def test_the_value_is_the_mean_over_independent_pairs(target):
    x, kernel = torch.randn(40, 2, dtype=torch.float64) + 1, se.IMQ(1.5)
    runs = {"a": se.Draws(x.to(target.device), -x.to(target.device))}
    value = se.compare(runs, kernel=kernel, backend=target.backend)["a"].ksd_squared
    assert value == pytest.approx(se.ksd_squared(x, -x, kernel, backend="torch").item())


@pytest.mark.exhaustive
@pytest.mark.parametrize(("rho", "shift"), [(0, 0), (0.8, 0), (0, 0.3), (0.8, 0.3)])
def test_the_error_bars_cover(rho, shift):
    kernel, large = se.IMQ(2.0), torch.randn(40_000, 2) + shift
    truth = se.ksd_squared(large, -large, kernel).item() if shift else 0
    entries = [se.compare({0: oracle.ar1(1000, 2, rho) + shift}, torch.neg, kernel)[0] for _ in range(200)]
    assert sum(abs(each.ksd_squared - truth) <= 2 * each.standard_error for each in entries) >= 170


def test_columns_are_matched_by_name():
    x = torch.randn(300, 2) * torch.tensor([1.0, 5.0]) + 1
    comparison = se.compare({"a": se.Draws(x, -x, ["p", "q"]), "b": se.Draws(x.flip(1), -x.flip(1), ["q", "p"])})
    assert comparison["a"] == comparison["b"]


def test_runs_that_cannot_be_compared():
    x = torch.randn(300, 2)
    for runs, message in [
        ([x, x], "must be a dict"),
        ({"a": x}, "run 'a': x holds no scores"),
        ({"a": se.Draws(x, -x), "b": se.Draws(x / 0, x)}, "run 'b': x must be finite"),
        ({"a": se.Draws(x, -x, ["p", "q"]), "b": se.Draws(x, -x, ["p", "r"])}, "only one of 'a' and 'b' has q"),
        ({"a": se.Draws(x, -x), "b": se.Draws(x[:, :1], -x[:, :1])}, "same parameters"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            se.compare(runs)


def test_names_stay_text():
    x = torch.randn(100, 1)
    for table in se.summary(se.Draws(x, -x, [NAME])), se.compare({NAME: x, "other": x + 1}, torch.neg):
        assert "<script>" not in table.to_html()
        assert html.escape(NAME) in table._repr_html_()
        assert "\\n\\x1b[31m" in str(table)
        assert NAME in json.loads(json.dumps(table.to_dict(), allow_nan=False))
        assert str(pickle.loads(pickle.dumps(table))) == str(table)
