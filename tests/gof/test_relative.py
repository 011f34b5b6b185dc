"""Which of two models fits better."""

import pytest
import torch
from cases import recorded

import stein_ext as se


@recorded("relative_*")
def test_lkgof(target, case):
    kernel = (se.RBF if "gauss" in case.name else se.IMQ)(case.bandwidth)
    result = target(se.relative_ksd_test, case.X, case.S_p, case.S_q, kernel)
    expected = [case.expected[name] for name in ("difference", "variance")]
    assert [result.statistic, result.standard_error**2] == pytest.approx(expected, rel=1e-9)
    assert result.pvalue >= case.expected["pvalue"] * (1 - 1e-9)  # which does not allow for skew
    assert "q fits better than p" in str(result)


@pytest.mark.exhaustive
def test_level_and_power_in_mixed_units():
    units, shift = torch.tensor([1e3, 1e-3]), torch.tensor([1.0, 0.0])

    def rejections(p, q, trials):
        samples = torch.randn(trials, 200, 2)
        return sum(
            se.relative_ksd_test(x * units, (p * shift - x) / units, (q * shift - x) / units).reject for x in samples
        )

    assert rejections(0.3, -0.3, 200) <= 20  # a level of 5% exceeds this once in 800 runs
    assert rejections(0.6, 0.2, 20) >= 19
    assert rejections(0.2, 0.6, 20) == 0


@pytest.mark.exhaustive
def test_level_on_skewed_rows():
    shift, samples = 0.3 * torch.eye(2)[0], torch.empty(600, 100, 2).exponential_().log()
    results = [se.relative_ksd_test(x, 1 + shift - x.exp(), 1 - shift - x.exp()) for x in samples]
    assert sum(result.pvalue <= 0.05 for result in results) <= 47  # a level of 5% exceeds this once in 800 runs


def test_equal_models_and_bad_scores():
    x = torch.randn(50, 2)
    assert se.relative_ksd_test(x, -x, torch.neg).pvalue == 1
    with pytest.raises(ValueError, match="score_q has shape"):
        se.relative_ksd_test(x, -x, -x[1:])
