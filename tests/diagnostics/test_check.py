"""The verdict of `check`, its findings and its warnings."""

import numpy as np
import oracle
import pytest
import scipy.signal
import torch
from cases import in_units, posterior
from scipy.stats import binom

import stein_ext as se
from stein_ext.diagnostics import _quadratic
from stein_ext.diagnostics._equations import Standard


def chains(n=500, d=3, rho=0.5, count=4):
    return oracle.ar1(n, d, rho, (count,))


def oscillating(n, d):
    coefficients = [1, -2 * 0.95 * np.cos(np.pi / 6), 0.95**2]
    size = np.linalg.norm(scipy.signal.lfilter([1], coefficients, np.eye(1, 2000)[0]))
    return torch.from_numpy(
        scipy.signal.lfilter([1 / size], coefficients, torch.randn(4, n + 200, d), 1)[:, 200:].copy()
    )


def log_gamma(z):
    x = torch.special.log_ndtr(z).neg().log()
    return x, 1 - x.exp()


def normal(z):
    return z, -z


def seeded():
    return {"generator": torch.Generator().manual_seed(1)}


@pytest.mark.parametrize(
    "draw",
    [
        lambda: normal(torch.randn(300, 1)),
        lambda: normal(torch.randn(60, 200)),
        lambda: log_gamma(torch.randn(400, 20)),
        lambda: in_units(*normal(chains(500, 3, 0.8))),
        lambda: log_gamma(chains(500, 3, -0.8)),
        lambda: normal(oscillating(500, 2)),
        lambda: normal(chains(100, 2, 0.5, 32).transpose(0, 1).flatten(0, 1)),
    ],
    ids=["independent", "wide", "skewed", "badly scaled", "antithetic", "oscillating", "interleaved"],
)
@pytest.mark.exhaustive
def test_the_level(draw):
    reports = [se.check(*draw(), alpha=0.1) for _ in range(150)]
    assert sum(report.verdict == "fail" for report in reports) <= binom.ppf(0.999, 150, 0.1)
    assert sum(report.verdict == "inconclusive" or bool(report.warnings) for report in reports) <= 7
    assert not any(report.findings for report in reports if report.passed)


@pytest.mark.parametrize(
    ("fault", "kind", "size", "words"),
    [
        (lambda z: z - 0.3, "location", -0.3, "sd too low"),
        (lambda z: 1.3 * z, "scale", 1.3, "% too wide"),
        (lambda z: 4 * z, "scale", 4, "times too wide"),
        (lambda z: z / 5, "scale", 0.2, "times too narrow"),
        (lambda z: z.sign() * torch.special.erfc(z.abs() / 2**0.5).log().neg() / 2**0.5, "tails", None, "too heavy"),
        (lambda z: (z + 0.2 * (z * z - 1)) / 1.04, "skew", None, "to the right"),
    ],
)
def test_one_wrong_coordinate_is_named_and_sized(fault, kind, size, words):
    x = torch.randn(4, 1000, 30, dtype=torch.float64)
    x[..., 17] = fault(x[..., 17])
    report = se.check(x, -x)
    first = report.findings[0]
    assert (report.verdict, first.name, first.kind) == ("fail", "x[17]", kind)
    assert size is None or first.size == pytest.approx(size, rel=0.15)
    assert words in str(first)
    assert report.pvalue <= first.pvalue


def test_a_shift_along_a_ridge_is_seen():
    z = chains(1000, 3, 0.3)
    z[..., 0] += 0.2
    first = se.check(*in_units(z, -z, 0.999)).findings[0]
    assert (first.kind, first.size) == ("location", pytest.approx(0.2, rel=0.3))


def test_many_small_errors_add_up():
    x = 1.02 * torch.randn(1000, 100)
    assert str(se.check(x, -x).findings[0]) == "all parameters: about 2% too wide"
    x = torch.randn(1000, 100) + 0.04
    assert se.check(x, -x).verdict == "fail"


def test_units_and_the_global_generator_do_not_matter(dtype):
    x, units = chains().to(dtype), torch.tensor([2.0**-30, 1, 2.0**20])
    state = torch.get_rng_state()
    first, second = se.check(x, 0.05 - x, **seeded()), se.check(x * units, (0.05 - x) / units, **seeded())
    assert first.pvalue == second.pvalue
    assert torch.equal(state, torch.get_rng_state())


def test_every_form_of_input(device):
    x = chains()
    expected = se.check(x, -x, names=["a", "b", "c"], **seeded())
    there = x.to(device)
    for arguments in [
        (there, torch.distributions.Normal(0.0, 1.0)),
        (x.numpy(), -x.numpy()),
        (list(there), list(-there)),
        ([chain.tolist() for chain in x], torch.neg),
        (se.Draws(x, -x, ("a", "b", "c")),),
    ]:
        assert se.check(*arguments, names=["a", "b", "c"], modes=False, **seeded()) == expected
    with torch.inference_mode():
        assert se.check(x.clone(), torch.neg, backend="torch", **seeded()).pvalue == pytest.approx(
            expected.pvalue, abs=0.005
        )
    uneven = se.check([x[0], x[1, :200], x[2, :333]], lambda x: 0.5 - x)
    assert (uneven.verdict, [chain.draws for chain in uneven.chains]) == ("fail", [500, 200, 333])
    assert uneven.ess == pytest.approx(1033 / 3, rel=0.4)
    assert len(se.check([x[0, :, 0], x[1, :400, 0]], torch.neg).chains) == 2


def test_a_data_frames_names_and_order():
    pandas, x = pytest.importorskip("pandas"), torch.randn(500, 2).numpy() * [1, 2]
    frame = pandas.DataFrame(x, columns=["a", "b"])
    report = se.check(frame, (-frame)[["b", "a"]])
    assert [finding.name for finding in report.findings if finding.name != "all parameters"] == ["b"]


VERDICTS = {
    "schools_noncentred_nuts": ("pass", None),
    "earnings_nuts": ("pass", None),
    "heavy_tailed_nuts": ("pass", None),
    "schools_centred_nuts": ("inconclusive", None),
    "schools_noncentred_stuck_chain": ("fail", "chain 3: frozen"),
    "earnings_meanfield": ("fail", "times too narrow"),
    "scaled_regression_no_jacobian": ("fail", "x[7]: about 0.1"),
    "scaled_regression_ula": ("fail", "too wide"),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_real_posteriors(name):
    report, (verdict, words) = se.check(*posterior(name)), VERDICTS[name]
    assert (report.verdict, report.passed) == (verdict, verdict == "pass")
    assert words in str(report.findings[0]) if words else not report.findings
    assert bool(report.warnings) == (verdict == "inconclusive")


def test_one_wrong_chain_takes_the_blame():
    x = chains(1000)
    x[2, :, 1] += 0.6
    report = se.check(x, -x)
    assert (report.verdict, report.findings[0].name) == ("fail", "chain 2")
    assert "x[1]" in report.findings[0].description
    assert report.chains[2].blame > 0.7
    assert sum(chain.blame for chain in report.chains) == pytest.approx(1)


def two_modes():
    z = chains()
    return z + 20 * torch.tensor([1.0, 1, -1, 1])[:, None, None], -z


def test_chains_in_separate_modes_are_inconclusive_unless_one_mode_is_wrong():
    z, places = chains(), 70 * torch.tensor([1.0, -1, -1, 1])[:, None, None]
    report = se.check(z + places, -z)
    assert (report.verdict, report.findings) == ("inconclusive", ())
    assert "2 separate modes" in report.warnings[0]
    assert "in chains 1, 2; and " in report.warnings[0]
    assert se.check(z + places, (places > 0) * 0.5 - z).verdict == "fail"


def warm_up():
    x = chains()
    x[:, :30] += 40 * 0.8 ** torch.arange(30.0)[:, None]
    return x, -x


def exponentiated():
    z = 3 + 0.1 * chains()
    return z.exp(), (3 - z) / 0.01


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (lambda: normal(chains(200, 2, 0.995)), "too short"),
        (lambda: normal(torch.randn(12, 2)), "too short"),
        (two_modes, "the chains disagree"),
        (lambda: (x := chains(), x), "wrong sign"),
        (lambda: normal(chains(500, 3, 0.8, 8).transpose(0, 1)), "axes may be swapped"),
        (lambda: normal(chains().transpose(1, 2)), "axes may be swapped"),
        (lambda: normal(torch.randn(5, 600)), "axes may be swapped"),
        (lambda: (x := torch.empty(2000, 2).exponential_(), -torch.ones_like(x)), "look constrained"),
        (exponentiated, "look constrained"),
        (warm_up, "warm-up seems to be left in"),
        (lambda: normal(warm_up()[0].flatten(0, 1)), "warm-up seems to be left in"),
        (lambda: normal(chains().index_fill_(1, torch.tensor(0), 20)), "warm-up seems to be left in"),
        (lambda: normal(chains().index_fill_(1, torch.tensor(77), 1e3)), "from draw 77 of chain 0"),
        (lambda: normal(chains(50, 3, 0.99, 32)), "R-hat"),
        (lambda: normal(chains(500, 1, 0.9, 64)[..., 0]), "x[..., None]"),
    ],
)
def test_what_cannot_pass_is_explained(draw, words):
    report = se.check(*draw())
    assert not report.passed
    assert any(words in warning for warning in report.warnings), report
    assert "PASS" not in str(report)


def test_constant_columns():
    x = chains()
    x[..., 1] = 0
    fixed = se.check(x, -x)
    assert ([each.name for each in fixed.parameters], "x[1]" in fixed.warnings[0]) == (["x[0]", "x[2]"], True)
    x[..., 1] = 0.01
    assert str(se.check(x, -x).findings[0]) == "x[1]: never moves"
    assert not se.check(torch.ones(4, 100, 2), torch.neg).passed


@pytest.mark.exhaustive
def test_the_detectable_shift_is_mostly_seen():
    shift = se.check(*normal(chains(d=5))).detectable_shift[0]
    moved = (chains(d=5) + shift * torch.eye(5)[0] for _ in range(60))
    assert 36 <= sum(se.check(x, -x).verdict == "fail" for x in moved) < 60


def test_a_small_alpha_can_be_reached():
    x = torch.randn(300, 2)
    assert se.check(x, 1 - x, alpha=5e-4).verdict == "fail"


@pytest.mark.parametrize(("n", "d"), [(203, 3), (30, 40)], ids=["by moments", "by pairs"])
def test_the_cross_moments(monkeypatch, n, d):
    monkeypatch.setattr(_quadratic, "_VALUES_AT_ONCE", 500)
    monkeypatch.setattr(_quadratic, "_LOCATION_SHARE", 0)
    standard = Standard(*oracle.sample(n, d), torch.ones(d))
    s, f = _quadratic.cross_factors(standard)
    terms = (s[:, :, None] * f[:, None] * (1 - torch.eye(d))).flatten(1)
    sums = torch.stack([block.sum(0) for block in terms.split(4)])
    torch.testing.assert_close(_quadratic.cross_moments(standard, 4), sums @ sums.T)


X = torch.randn(2, 30, 2, generator=torch.Generator().manual_seed(0))
ERRORS = {
    "x holds no scores": lambda: se.check(X),
    "there are 1 names, but x has 2": lambda: se.check(X, -X, names="ab"),
    "at least 4 points": lambda: se.check(X[0, :3], torch.neg),
    "the same columns": lambda: se.check([X[0], X[1, :, :1]], torch.neg),
    "a list of as many arrays": lambda: se.check(list(X), -X[0]),
    "the score of chain 1 must be finite": lambda: se.check(list(X), [X[0], X[1] / 0]),
    "chain 0 must be finite": lambda: se.check(X / 0, X),
    "alpha must be at least": lambda: se.check(X, -X, alpha=1e-9),
    "a count for each of the 2 chains": lambda: se.check(X, -X, divergences=[1]),
    "too large to square": lambda: se.check(X.double(), 1e200 * X.double()),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        ERRORS[message]()


def test_a_few_wild_draws_do_not_hide_the_findings():
    precision = torch.tensor([[1.0, 0.9], [0.9, 1.0]]).inverse()
    x = 1.3 * torch.randn(4000, 2) / precision.diagonal().sqrt()  # a mean-field fit, stopped early
    scores = -x @ precision
    x[1500], scores[1500] = 2, -500
    report = se.check(x, scores)
    assert report.verdict == "fail"
    assert "almost no mass at 1 of the draws" in report.warnings[0]
    assert "scattered" in report.warnings[0]
    assert {"scale", "correlation"} <= {finding.kind for finding in report.findings}
