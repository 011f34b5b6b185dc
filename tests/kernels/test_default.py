"""The default kernel is whitened where the scores are badly scaled, and only there."""

import pytest
import torch
from cases import in_units, posterior
from scipy.stats import binom

import stein_ext as se
from stein_ext.gof import SCORE_TESTS
from stein_ext.kernels.default import imbalance
from stein_ext.study.trials import published_models

every_test = pytest.mark.parametrize("name", [name for name, entry in SCORE_TESTS.items() if entry.takes("kernel")])


def normal(n, d, correlation=0.9, shift=0.0):
    z = torch.randn(n, d, dtype=torch.float64)
    z[:, -1] += shift
    return in_units(z, -z, correlation)


def student(n, d):
    z = torch.distributions.StudentT(3.0).sample((n, d)).double()
    return in_units(z, -4 * z / (3 + z * z))


def with_a_constant(n, d, force=0.0):
    x, s = normal(n, d)
    return torch.nn.functional.pad(x, (1, 0), value=3.0), torch.nn.functional.pad(s, (1, 0), value=force)


@every_test
def test_every_test_sees_a_fault_in_the_widest_direction(name):
    test, (x, s) = SCORE_TESTS[name].run, normal(600, 3, shift=1.5)
    result = test(x, s)
    assert result.reject
    assert isinstance(result.kernel, se.Whitened)
    assert "Whitened(IMQ(" in str(result)
    assert (result.kernel.kernel.c, result.kernel.kernel.beta, result.kernel.preconditioner) == (1, -0.5, None)
    with pytest.warns(se.ScalingWarning, match=r"Whitened\(...\)") as caught:
        assert test(x, s, se.RBF()).kernel.__class__ is se.RBF
    assert caught[0].filename == __file__


def test_correlation_alone_is_bad_scaling():
    x, s = normal(500, 2, 0.999)
    assert isinstance(se.ksd_test(x / x.std(0), s * x.std(0)).kernel, se.Whitened)


@pytest.mark.filterwarnings("ignore:x is constant")
@pytest.mark.parametrize(
    ("draw", "n", "d"), [(normal, 200, 4), (normal, 60, 55), (student, 200, 4), (with_a_constant, 200, 3)]
)
@pytest.mark.exhaustive
def test_the_level(draw, n, d):
    pvalues = torch.tensor([se.ksd_test(*draw(n, d), n_resamples=99).pvalue for _ in range(300)])
    assert (pvalues <= 0.1).sum() <= binom.ppf(0.999, 300, 0.1)
    assert pvalues.mean() < 0.65


def test_a_constant_column_is_named_and_a_stuck_one_rejected():
    with pytest.warns(se.ScalingWarning, match="constant in column 0,"):
        assert "constant_columns=[0]" in str(se.ksd_test(*with_a_constant(300, 3)))
    assert se.ksd_test(*with_a_constant(300, 3, force=1e-6)).reject
    with pytest.warns(se.ScalingWarning, match="constant in column 0,"):
        se.ksd_test(*with_a_constant(300, 3, force=1.0), 2 * se.Whitened())


@pytest.mark.parametrize(("n", "d"), [(30, 5), (100, 2), (100, 40), (300, 100), (50, 500), (2000, 10)])
def test_round_samples_stay_plain(n, d):
    for _ in range(20):
        z, heavy = torch.randn(n, d), torch.distributions.StudentT(3.0).sample((n, d))
        for scores in z, z.sign(), heavy, -4 * heavy / (3 + heavy**2):
            assert imbalance(scores, "auto") < 4


@pytest.mark.parametrize("sigma", [0.0, 0.06])
def test_the_rbm_study_stays_plain(sigma):
    large = se.GaussBernRBM.random(200, 100)
    for data, model in published_models(sigma), (large, large.perturbed(sigma)):
        assert type(se.ksd_test(data.sample(1000, burn_in=100), model, n_resamples=9, alpha=0.5).kernel) is se.IMQ


def test_a_discrepancy_is_never_whitened_unasked():
    x, s = normal(200, 3)
    assert se.ksd(x, s) == se.ksd(x, s, se.IMQ())
    assert se.ksd_squared(x, s) == se.ksd_squared(x, s, se.IMQ())


@pytest.mark.parametrize("name", ["earnings_meanfield", "scaled_regression_no_jacobian"])
def test_wrong_posteriors_are_rejected(name):
    assert se.ksd_test(*posterior(name), bootstrap="markov").pvalue < 0.01


@pytest.mark.parametrize("name", ["earnings_nuts", "heavy_tailed_nuts", "schools_noncentred_nuts"])
def test_right_posteriors_pass(name):
    assert not se.ksd_test(*posterior(name), bootstrap="markov").reject


@pytest.mark.exhaustive
def test_selection_on_a_real_regression():
    x, s = (values.flatten(0, 1) for values in posterior("earnings_nuts"))
    assert (x[se.thin(x, s, 100)].std(0) > 0.8 * x.std(0)).all()
    # The posterior is nearly normal, so regressing on the scores gives its mean almost exactly.
    mean = torch.linalg.lstsq(torch.nn.functional.pad(s / s.std(0), (0, 1), value=1.0), x).solution[-1]
    x, s = x[::4], s[::4]
    weighted, plain = (((estimate - mean) / x.std(0)).norm() for estimate in (se.stein_weights(x, s) @ x, x.mean(0)))
    assert weighted < plain / 3
    with pytest.warns(se.ScalingWarning):
        se.thin(x, s, 3, se.IMQ())
    with pytest.warns(se.ScalingWarning):
        se.stein_weights(x[:50], s[:50], se.IMQ())


def test_given_bandwidths_keep_their_units():
    with pytest.warns(se.ScalingWarning):
        assert type(se.aggregated_ksd_test(*normal(100, 3), bandwidths=[1.0, 5.0]).kernel) is se.IMQ
