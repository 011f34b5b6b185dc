"""Each parameter's shift and scale, against the known moments of the model; and the verdict by a tolerance."""

import json
import math

import numpy as np
import pytest
import torch
from torch import distributions

import stein_ext as se
from stein_ext import cli

ROOT = torch.tensor([[1.0, 0, 0], [9.5, 3, 0], [0, -0.01, 0.003]], dtype=torch.float64)
SD, PRECISION = ROOT.norm(dim=1), torch.cholesky_inverse(ROOT)
LOG_GAMMA_MEAN, LOG_GAMMA_SD = -np.euler_gamma, math.pi / 6**0.5


def ridge(x):
    return -x @ PRECISION


def log_gamma(x):
    return 1 - x.exp()


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def errors(x, mean, sd):
    rows = x.flatten(0, -2)
    return ((rows.mean(0) - mean) / sd).tolist(), (rows.std(0, correction=0) / sd).tolist()


def assert_sized(report, shifts, scales, tolerance):
    assert [each.shift for each in report.parameters] == pytest.approx(shifts, abs=tolerance, rel=tolerance)
    assert [each.scale for each in report.parameters] == pytest.approx(scales, rel=tolerance)


def test_a_normal_model_is_sized_exactly_wherever_the_draws_lie():
    x = normal(2000, 3) * SD * torch.tensor([0.3, 1, 5]) + SD * torch.tensor([0.5, -24, 0])
    report = se.check(x, ridge(x))
    assert_sized(report, *errors(x, 0, SD), 1e-6)
    assert [(each.name, each.kind) for each in report.findings[:3]] == [
        ("x[1]", "location"),
        ("x[2]", "scale"),
        ("x[0]", "scale"),
    ]
    assert report.findings[0].size == report.parameters[1].shift
    assert report.findings[0].description == "about 24 sd too low"
    assert "times too narrow, and about 0." in report.findings[2].description


def test_more_parameters_than_draws():
    x = normal(100, 300) * 0.7
    assert_sized(se.check(x, -x), *errors(x, 0, 1), 1e-6)


def test_a_minibatchs_noise_is_not_taken_for_curvature():
    x = normal(4000, 2) + 0.5
    assert_sized(se.check(x, 1.5 * normal(4000, 2) - x), *errors(x, 0, 1), 0.1)


@pytest.mark.parametrize(
    "model", [log_gamma, se.score_from_log_prob(lambda x: (x - x.exp()).sum(1))], ids=["score", "density"]
)
def test_a_skewed_model_needs_chains(model, device):
    x = normal(3000, 4)  # Laplace's approximation
    withheld = se.check(x, log_gamma(x))
    assert all(math.isnan(each.shift) and each.scale_interval == (0, math.inf) for each in withheld.parameters)
    assert not any(
        char.isdigit() for each in withheld.findings for char in each.description if each.kind != "correlation"
    )
    assert "pass the model" in withheld.notes[-1]
    report, (shifts, scales) = se.check(x.to(device), model), errors(x, LOG_GAMMA_MEAN, LOG_GAMMA_SD)
    assert_sized(report, shifts, scales, 0.1)
    assert all(low < each.shift < high < low + 0.2 for each in report.parameters for low, high in [each.shift_interval])


def test_a_bounded_model_is_sized_on_its_unconstrained_scale():
    x = distributions.Gamma(1.0, 2.0).sample((3000, 2)).double()
    report = se.check(x, distributions.Exponential(1.0))
    assert_sized(report, *errors(x.log(), LOG_GAMMA_MEAN, LOG_GAMMA_SD), 0.1)


def test_a_funnel_gets_bounds_alone():
    def funnel(x):
        return (-(x[:, 0] ** 2) / 8 - 9 * x[:, 0]) - (x[:, 1:] / x[:, :1].exp()).square().sum(1) / 2

    neck = se.check(0.3 * normal(2000, 10), se.score_from_log_prob(funnel), modes=False).parameters[0]
    assert math.isnan(neck.scale)
    assert 0.15 < neck.scale_interval[1] < 0.7


def test_weights_count():
    x = 1.5 * normal(4000, 1)
    report = se.check(x, -x, weights=((x / 1.5) ** 2 / 2 - (x - 0.4) ** 2 / 2).exp()[:, 0])
    assert_sized(report, [0.4], [1.0], 0.06)


def test_the_model_is_asked_for_at_most_200_batches():
    calls = []
    se.check(normal(1000, 3), lambda x: calls.append(len(x)) or log_gamma(x))
    assert 100 < len(calls) <= 200


def test_a_model_that_fails_elsewhere_or_is_random_still_gets_its_verdict():
    x = normal(1000, 2)

    def picky(points):
        if not torch.isin(points, x).all():
            raise RuntimeError("out of range")
        return log_gamma(points)

    report = se.check(x, picky)
    assert (report.verdict, "out of range" in report.notes[-1]) == ("fail", True)


def test_what_scores_cannot_see_gets_no_size():
    def two_modes(x):
        return torch.logaddexp(-(x**2) / 2, -((x - 12) ** 2) / 2)[:, 0]

    x = normal(1000, 1)
    for report in se.check(x, log_prob=two_modes, tolerance=0.2), se.check(x.abs() * 2, -x.abs() * 2), se.check(x, x):
        assert not report.passed
        assert math.isnan(report.parameters[0].shift)


@pytest.mark.parametrize(
    ("shift", "scale", "verdict"), [(0.1, 1.1, "pass"), (0.3, 1, "fail"), (0, 0.75, "fail"), (0, 1.3, "fail")]
)
def test_a_tolerance(shift, scale, verdict):
    x = (normal(5000, 3) @ ROOT.T) * scale + shift * SD
    assert se.check(x, ridge(x)).verdict == "fail"
    report = se.check(x, ridge(x), tolerance=0.2)
    assert (report.verdict, bool(report.findings), report.tolerance) == (verdict, verdict == "fail", 0.2)
    assert "the tolerance of 0.2" in str(report)


def test_a_tolerance_is_no_pass_without_sizes():
    x = torch.empty(2000, 3, dtype=torch.float64).exponential_().log()
    report = se.check(x, log_gamma(x), tolerance=0.05)
    assert (report.verdict, "neither within the tolerance" in report.warnings[0]) == ("inconclusive", True)
    assert se.check(x, log_gamma, tolerance=0.2).passed
    for bad in 0, -1, math.nan, "small":
        with pytest.raises((ValueError, TypeError), match="tolerance"):
            se.check(x, log_gamma, tolerance=bad)


@pytest.mark.parametrize("tolerance", [None, 0.2])
def test_more_than_a_few_divergences_never_pass(tolerance):
    x = normal(4, 1000, 2)
    few, many = (se.check(x, -x, divergences=[0, 1, count, 0], alpha=0.002, tolerance=tolerance) for count in (3, 8))
    assert (few.verdict, many.verdict) == ("pass", "inconclusive")


def test_the_command_line(tmp_path, capsys):
    x = normal(5000, 2) + 0.1
    np.savez(path := tmp_path / "run.npz", x=x, score=-x)
    assert cli.main(["check", str(path), "--tolerance", "0.2", "--fail-on-reject", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["parameters"][0]["shift"] == pytest.approx(x[:, 0].mean().item())
    assert cli.main(["check", str(path), "--tolerance", "0.05", "--fail-on-reject"]) == 1
