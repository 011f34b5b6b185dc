"""The numbers that other packages give, and those of real chains."""

import math

import pytest
import torch
from cases import CHAINS, DATA, assert_matches, quadratic_forms, read, recorded

import stein_ext as se


def packed_counts(rows):
    """(draws, n) small integers, as `quadratic_forms` takes them."""
    return torch.nn.functional.pad(rows, (0, -rows.shape[1] % 32)).view(len(rows), -1, 32).transpose(0, 1).char()


@recorded("coreax_*")
def test_coreax(target, case):
    kernel = se.RBF(case.length_scale) if "gauss" in case.name else se.IMQ(case.length_scale * 2**0.5)
    assert_matches(target(se.ksd, case.X, case.S, kernel), case.expected["ksd"])
    assert_matches(target(se.ksd, case.X, case.S, kernel, weights=case.w), case.expected["ksd_weighted"])


@recorded("kernax_*")
def test_kernax(target, case):
    assert_matches(target(se.ksd, case.X, case.S), case.expected["ksd"])


@recorded("kgof_ksd_*")
def test_kgof(target, case):
    kernel = kgof_kernel(case)
    n, gram = len(case.X), target(se.stein_gram, case.X, case.S, kernel)
    assert_matches(target(se.median_bandwidth, case.X), case.expected["meddistance"])
    assert_matches(n * target(se.ksd_squared, case.X, case.S, kernel, statistic="v"), case.expected["test_stat"])
    assert_matches(gram[0], case.expected["H_row0"])
    forms = target(quadratic_forms, packed_counts(case.W), case.X, case.S, kernel)
    assert_matches((forms + gram.trace()) / n, case.expected["sim_stats"])


@recorded("kgof_rbm_*")
def test_kgof_rbm(target, case):
    model = se.GaussBernRBM(case.B, case.b, case.c)
    assert_matches(-model.energy(case.X), case.expected["log_den"])
    assert_matches(target(se.GaussBernRBM.score, model, case.X), case.expected["grad_log"])


@recorded("ksdagg_*")
def test_ksdagg(target, case):
    x, s = (value.expand(10, -1, -1) for value in (case.X, case.S))
    assert_matches(target(se.ksd_squared, x, s, se.IMQ(case.expected["bandwidths"])), case.expected["ksd_u"])
    result = target(
        se.aggregated_ksd_test, case.X, case.S, bandwidths=case.expected["bandwidths"], n_resamples=3, alpha=0.5
    )
    assert [single.statistic for single in result.singles] == pytest.approx(case.expected["ksd_u"], rel=1e-10)


@recorded("ksddescent_loss_*")
def test_ksddescent(target, case):
    kernel = se.RBF(case.sigma**0.5) if "gauss" in case.name else se.IMQ(case.g**-0.5, beta=-case.beta)
    assert_matches(target(se.ksd_squared, case.X, case.S, kernel, statistic="v"), case.expected["loss"])
    leaves = [value.clone().requires_grad_() for value in (case.X, case.S)]
    to_x, to_s = torch.autograd.grad(target(se.ksd_squared, *leaves, kernel, statistic="v"), leaves)
    assert_matches(to_x, case.expected["grad_X"])
    assert_matches(to_s, case.expected["grad_S"])


@recorded("ksddescent_svgd_*")
def test_ksddescent_svgd(target, case):
    assert_matches(
        len(case.X) * target(se.witness, case.X, case.S, se.RBF(case.sigma**0.5)), case.expected["direction"]
    )


def kgof_kernel(case):
    return se.RBF(case.sigma2**0.5) if "gauss" in case.name else se.IMQ(1.0, c=case.c, beta=case.b)


@recorded("kgof_linear_*")
def test_kgof_linear(device, case):
    result = se.linear_ksd_test(case.X.to(device), case.S.to(device), kgof_kernel(case))
    assert (result.statistic, result.pvalue) == pytest.approx((case.expected["stat"], case.expected["pvalue"]), 1e-10)


@recorded("kgof_fssd_*")
def test_kgof_fssd(device, case):
    result = se.fssd_test(case.X.to(device), case.S.to(device), kgof_kernel(case), locations=case.V.to(device))
    assert result.statistic == pytest.approx(case.expected["stat"], rel=1e-10)


@recorded("nystroem_*")
def test_nystroem_ksd(target, case):
    result = target(
        se.nystrom_ksd_test,
        case.X,
        case.S,
        kgof_kernel(case),
        landmarks=case.landmarks.long(),
        n_resamples=3,
        alpha=0.5,
    )
    assert result.statistic == pytest.approx(case.expected["stat"], rel=1e-10)


@recorded("ksdmetric_*")
def test_ksd_metric(target, case):
    kernel = se.IMQ(1.0, beta=-case.beta, preconditioner=case.linv.inverse())
    assert_matches(target(se.ksd, case.X, case.S, kernel), case.expected["ksd"])


@recorded("rksd_*")
def test_r_ksd(target, case):
    kernel, n = se.RBF(case.expected["bandwidth"]), len(case.X)
    assert_matches(target(se.ksd_squared, case.X, case.S, kernel), case.expected["ksd"])
    forms = target(quadratic_forms, packed_counts(case.counts - 1), case.X, case.S, kernel)
    assert_matches(forms / n**2, case.expected["boot"])


@recorded("steinthinning_*")
def test_stein_thinning(target, case):
    scale = (case.X - case.X.mean(0)).abs().mean(0) if case.standardize else 1
    x, s = case.X / scale, case.S * scale
    kernel = {
        "id": se.IMQ(1.0),
        "med": se.IMQ(),
        "sclmed": se.IMQ(se.median_bandwidth(x) / math.sqrt(math.log(len(x)))),
        "smpcov": se.IMQ(1.0, preconditioner=torch.atleast_2d(x.T.cov())),
    }[case.preconditioner]
    assert_matches(target(se.cumulative_ksd, x, s, kernel), case.expected["ksd"])


@pytest.mark.large
def test_eight_schools(target, dtype):
    x, potential = read(DATA / "stan" / "schools.csv", skiprows=1).to(dtype).chunk(2, 1)
    got = target(se.ksd, x, -potential, se.IMQ(1.0)).item()
    assert got == pytest.approx(0.10897077931755203, rel=1e-10 if dtype == torch.float64 else 1e-5)


@pytest.mark.large
def test_gaussian_mixture(target):
    x, s = read(CHAINS / "gmm" / "smp.csv"), read(CHAINS / "gmm" / "scr.csv")
    assert_matches(target(se.ksd, x, s, se.IMQ(1.0)), 0.6814885958394864)


@pytest.mark.large
@pytest.mark.native
@pytest.mark.parametrize(("bandwidth", "expected"), [(1.0, 57.67936245927463), (0.01, 36.28294260262591)])
def test_goodwin_with_its_burn_in(target, bandwidth, expected):
    x, s = read(CHAINS / "goodwin" / "theta.csv"), read(CHAINS / "goodwin" / "grad.csv")
    assert_matches(target(se.ksd, x, s, se.IMQ(bandwidth)), expected)
    x, s = x.float(), s.float()
    rounded = target(se.ksd, x.double(), s.double(), se.IMQ(bandwidth)).item()
    assert target(se.ksd, x, s, se.IMQ(bandwidth)).item() == pytest.approx(rounded, rel=1e-5)
