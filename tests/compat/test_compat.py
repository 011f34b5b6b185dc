"""The drop-in modules, against the packages themselves and against their recorded results."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import oracle
import pytest
import torch
from cases import CHAINS, assert_matches, import_pyro, read, recorded

import stein_ext as se

PRECONDITIONERS = ["id", "med", "sclmed", "smpcov"]


def assert_same_signature(ours, theirs):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(each.name, each.default) for each in parameters if each.kind != each.KEYWORD_ONLY]

    assert positional(ours) == positional(theirs)


@recorded("steinthinning_*")
def test_recorded_thinning(target, case):
    arguments = case.X, case.S, case.n_points, case.standardize, case.preconditioner
    assert target(se.compat.stein_thinning.thin, *arguments).tolist() == case.expected["idx"]


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("preconditioner", [*PRECONDITIONERS, "2.5"])
@pytest.mark.parametrize("chain", ["repeats", "goodwin"])
def test_stein_thinning(chain, preconditioner, standardize):
    theirs = pytest.importorskip("stein_thinning.thinning").thin
    if chain == "goodwin":
        x, s = (read(CHAINS / "goodwin" / name).numpy() for name in ("theta.csv", "grad.csv"))
    else:
        x = (torch.randn(700, 3).double() * torch.tensor([1, 5, 0.2])).repeat_interleave(2, 0).numpy()
        s = -x
    got, expected = (thin(x, s, 40, standardize, preconditioner) for thin in (se.compat.stein_thinning.thin, theirs))
    assert (got.dtype, got.tolist()) == (expected.dtype, expected.tolist())
    assert_same_signature(se.compat.stein_thinning.thin, theirs)


def kgof_test(case, **options):
    density = SimpleNamespace(grad_log=lambda _: case.S.numpy())
    kernel = SimpleNamespace(sigma2=case.sigma2) if "gauss" in case.name else SimpleNamespace(b=case.b, c=case.c)
    return se.compat.kgof.KernelSteinTest(density, kernel, **options), SimpleNamespace(data=case.X.numpy)


@recorded("kgof_ksd_*")
@pytest.mark.parametrize("scale", [1, 0.7], ids=["signs", "any weights"])
def test_kgof(case, scale):
    draws = iter(scale * case.W.numpy())
    test, data = kgof_test(case, bootstrapper=lambda _: next(draws), n_simulate=len(case.W))
    result = test.perform_test(data, return_simulated_stats=True, return_ustat_gram=True)
    assert_matches(torch.tensor(result.pop("sim_stats")) / scale**2, case.expected["sim_stats"])
    assert_matches(torch.tensor(result.pop("H")[0]), case.expected["H_row0"])
    assert result.pop("time_secs") > 0
    expected = {"alpha": 0.01, "h0_rejected": case.expected["pvalue"] < 0.01, "n_simulate": len(case.W)}
    assert result == pytest.approx(expected | {name: case.expected[name] for name in ("pvalue", "test_stat")})
    assert test.compute_stat(data) == pytest.approx(case.expected["test_stat"], rel=1e-10)


@recorded("kgof_ksd_gauss_d3")
def test_kgof_draws_numpys_signs_and_restores_its_state(case):
    test, data = kgof_test(case, n_simulate=5)
    before = np.random.get_state()[1].copy()
    result = test.perform_test(data, True, True)
    signs = 2.0 * np.random.RandomState(11).randint(0, 2, (5, len(case.X))) - 1
    np.testing.assert_allclose(result["sim_stats"], (signs @ result["H"] * signs).mean(1))
    assert (np.random.get_state()[1] == before).all()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ksdd_gradient", {"step": 0.5, "max_iter": 10, "bw": 1.7}),
        ("ksdd_gradient", {"step": 0.5, "max_iter": 10, "bw": 0.6, "kernel": "imq"}),
        ("ksdd_lbfgs", {"max_iter": 4, "bw": 1.7}),
        ("ksdd_lbfgs", {"max_iter": 4, "bw": 0.6, "kernel": "imq"}),
        ("svgd", {"step": 0.5, "max_iter": 10, "bw": 1.7}),
        ("svgd", {"step": 0.5, "tol": 1.0}),
    ],
)
def test_ksddescent(name, options):
    ours, theirs = (getattr(module, name) for module in (se.compat.ksddescent, pytest.importorskip("ksddescent")))
    assert_same_signature(ours, theirs)
    x = torch.randn(30, 2, dtype=torch.float64)
    for start in [x, x.numpy()] if name == "svgd" else [x]:
        got, expected = (method(start, lambda x: 1 - x, store=True, **options) for method in (ours, theirs))
        tolerance = 1e-3 if name == "ksdd_lbfgs" else 1e-10  # the former works in float32
        torch.testing.assert_close(got[:2], expected[:2], rtol=0, atol=tolerance)
        assert (type(got[0]), len(got[2])) == (type(expected[0]), len(expected[2]))


def test_ksddescent_clamps():
    x = se.compat.ksddescent.ksdd_gradient(torch.randn(9, 2), lambda x: 3 - x, 1.0, max_iter=20, clamp=(-1, 1))
    assert x.abs().max() == 1


def test_ksddescents_linear_kernel_matches_two_moments():
    """The package's own pairs each score with the other point, so its loss is not a Stein discrepancy."""
    x = se.compat.ksddescent.ksdd_lbfgs(torch.randn(30, 2), lambda x: -x / 4, "linear")
    torch.testing.assert_close(x.T @ x / 30, 4 * torch.eye(2), rtol=0, atol=1e-3)
    start = torch.randn(9, 2, dtype=torch.float64, requires_grad=True)
    gradient = torch.autograd.grad((torch.eye(2) - start.T @ start / 9).square().sum(), start)[0]
    moved = se.compat.ksddescent.ksdd_gradient(start, torch.neg, 0.1, "linear", max_iter=0)
    torch.testing.assert_close(moved, start - 0.1 * gradient)


def test_kgofs_diagonal_gaussian_kernel():
    (x, s), variances = oracle.sample(30, 3), np.array([0.5, 2.0, 9.0])
    density, kernel = SimpleNamespace(grad_log=lambda _: s.numpy()), SimpleNamespace(sigma2s=variances)
    result = se.compat.kgof.KernelSteinTest(density, kernel).perform_test(SimpleNamespace(data=x.numpy))
    expected = oracle.gram(se.RBF(1.0, preconditioner=variances), x, s).sum().item() / 30
    assert result["test_stat"] == pytest.approx(expected, rel=1e-10)


def test_kgofs_mixture_of_gaussian_kernels():
    (x, s), kernel = oracle.sample(30, 3), SimpleNamespace(sigma2s=[0.25, 4.0, 9.0], wts=np.array([0.7, 0.3, 0]))
    test = se.compat.kgof.KernelSteinTest(SimpleNamespace(grad_log=lambda _: s.numpy()), kernel)
    expected = (0.7 * oracle.gram(se.RBF(0.5), x, s) + 0.3 * oracle.gram(se.RBF(2.0), x, s)).sum().item() / 30
    assert test.perform_test(SimpleNamespace(data=x.numpy))["test_stat"] == pytest.approx(expected, rel=1e-10)


def test_ksddescents_svgd_refuses_a_string_as_it_does():
    with pytest.raises(TypeError, match="x0 must be"):
        se.compat.ksddescent.svgd("x", torch.neg, 0.1, backend="unknown")


def pyro_steps(svgd_class, dtype, kernel, count, *mode):
    pyro = import_pyro()

    def model(observed):
        scale = pyro.sample("scale", pyro.distributions.LogNormal(observed.new_zeros(()), 1))
        mean = pyro.sample("mean", pyro.distributions.Normal(observed.new_zeros(2), 3).to_event(1))
        shift = pyro.param("shift", observed.new_zeros(()))
        pyro.sample("x", pyro.distributions.Normal(mean + shift, scale[..., None]).to_event(1), obs=observed)

    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    svgd = svgd_class(model, kernel, pyro.optim.SGD({"lr": 1e-3}), count, 0, *mode)
    sizes = [svgd.step(torch.tensor([1.0, -2.0], dtype=dtype)) for _ in range(4)]
    return svgd.get_named_particles(), sizes, pyro.param("shift")


@pytest.mark.parametrize("count", [2, 21, 40, 601])
@pytest.mark.parametrize("mode", [(), ("multivariate",)], ids=["default", "multivariate"])
@pytest.mark.parametrize("name", ["rbf", "imq", "steep imq", "own"])
def test_pyro(dtype, name, mode, count):
    infer = import_pyro().infer

    class Wider(infer.RBFSteinKernel):
        def _bandwidth(self, squares):
            return 3 * super()._bandwidth(squares)

    kernels = {"rbf": infer.RBFSteinKernel(1.5), "imq": infer.IMQSteinKernel(), "own": Wider()}
    kernel = kernels.get(name, infer.IMQSteinKernel(1.3, -5.0, 2.0))
    assert_same_signature(se.compat.pyro.SVGD, infer.SVGD)
    ours, theirs = (pyro_steps(each, dtype, kernel, count, *mode) for each in (se.compat.pyro.SVGD, infer.SVGD))
    for name, particles in theirs[0].items():  # some are near 0, where float32 leaves no relative accuracy
        oracle.assert_dense(ours[0][name].detach(), particles.detach())
    torch.testing.assert_close(ours[1:], theirs[1:], rtol=1e-4 if dtype == torch.float32 else 1e-10, atol=0)


@pytest.mark.parametrize("n", [10, 200])
def test_pyro_names_what_makes_its_own_steps_nan(n):
    import_pyro()
    x, direction = torch.randn(n, 300), se.compat.pyro.direction
    with pytest.raises(se.ResultOverflowError, match="pass alpha=1"):
        direction(x, -x, None, "auto", "multivariate", (0.5, -0.5))
    with pytest.raises(ValueError, match="share their coordinate 4"):
        direction(x.index_fill(1, torch.tensor(4), 1), -x, None, "auto", "univariate")
    with pytest.raises(ValueError, match="gradient of the model's log density must be finite"):
        direction(x, x / 0, None, "auto")


@recorded("pyro_*")
def test_recorded_pyro(target, case):
    import_pyro()
    assert_matches(target(se.compat.pyro.direction, case.X, case.S, None), case.expected["direction"])


def test_what_is_not_supported_is_refused_by_name():
    x = torch.randn(9, 2)
    with pytest.raises(ValueError, match="cubic"):
        se.compat.ksddescent.ksdd_lbfgs(x, torch.neg, "cubic")
    with pytest.raises(TypeError, match="KGauss or KIMQ"):
        se.compat.kgof.KernelSteinTest(None, SimpleNamespace(degree=3))
    with pytest.raises(ValueError, match="'sclmed'"):
        se.compat.stein_thinning.thin(x, -x, 3, preconditioner="median")
    with pytest.raises(ValueError, match="column 1 of sample is constant"):
        se.compat.stein_thinning.thin(x * torch.tensor([1, 0]), -x, 3)


def test_kgof_in_threads_repeats_and_spares_the_global_generator():
    x, state = np.random.default_rng(0).normal(size=(300, 2)), np.random.get_state()[1].copy()

    def draws(seed):
        test = se.compat.kgof.KernelSteinTest(SimpleNamespace(grad_log=np.negative), se.RBF(1.0), seed=seed)
        return test.perform_test(SimpleNamespace(data=lambda: x), True)["sim_stats"].tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(draws, [0, 1, 2] * 2)) == [draws(seed) for seed in range(3)] * 2
    assert np.array_equal(state, np.random.get_state()[1])
