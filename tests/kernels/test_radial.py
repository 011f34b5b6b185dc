"""A user's profile, and the memory of the kernels that run on torch operations."""

import os
import subprocess
import sys

import oracle
import pytest
import torch
from cases import two_scales

import stein_ext as se
from stein_ext._backends.jets import by_chain_rule
from stein_ext._backends.user_profile import UserProfile

RATE = torch.tensor(0.7, dtype=torch.float64)
KNOWN_TO_JETS = {
    "rbf": lambda r: torch.exp(-0.5 * r),
    "imq": lambda r: (2.89 + r) ** -0.3,
    "roots": lambda r: 1 / torch.sqrt(1 + r) + (3 + 2 * r).rsqrt() - 0.1 * (1 + r).reciprocal().square(),
    "tensors": lambda r: RATE * torch.pow(1 + r / RATE, -RATE) + (RATE + r).pow(-3) / 100,
    "powers": lambda r: 2**-r * (1 - r / 9 + r**2 / 200 + r**3 / 9000) / (1 + r) ** (1 + 0 * r),
    "logarithms": lambda r: torch.exp(-torch.log1p(r) - (2 + r).log()) * torch.cos(r / 3),
    "tanh": lambda r: 1 - torch.tanh(r),
    "two scales": two_scales,
}


@pytest.mark.parametrize("name", KNOWN_TO_JETS)
def test_jets_agree_with_autograd(name):
    r, profile = torch.linspace(0, 9, 50, dtype=torch.float64), KNOWN_TO_JETS[name]
    got = [each.whole() for each in by_chain_rule(profile, r)]
    torch.testing.assert_close(got, list(UserProfile(profile, r.device).by_autograd(r)), rtol=1e-10, atol=1e-14)


def rbf_by_autograd(r):
    return torch.exp(-r[..., None] * torch.tensor([0.5, 0.5], device=r.device)).mean(-1)


@pytest.mark.parametrize(
    "case", ["round", "shifted", "far modes", "burn-in", "repeats", "narrow", "tiny units", "wide"]
)
@pytest.mark.parametrize(
    ("profile", "built_in"),
    [(KNOWN_TO_JETS["rbf"], se.RBF()), (rbf_by_autograd, se.RBF()), (KNOWN_TO_JETS["imq"], se.IMQ(c=1.7, beta=-0.3))],
    ids=["rbf", "autograd", "imq"],
)
def test_the_accuracy_promise(device, dtype, profile, built_in, case):
    x, s = oracle.sample(600, 5)
    x, s, h = {
        "round": (x, s, 3.0),
        "shifted": (x + 1e4, s, 3.0),
        "far modes": (x + 1e4 * torch.randn(600, 1).sign(), s, 3.0),
        "burn-in": (torch.cat([300 * x[:20], x[20:]]), torch.cat([300 * s[:20], s[20:]]), 3.0),
        "repeats": (x[:20].repeat(30, 1), s, 0.5),
        "narrow": (x, s, 0.1),
        "tiny units": (x * 1e-15, s * 1e15, 3e-15),
        "wide": (x, s / 1e3, 1e3),
    }[case]
    x, s, kernel, same = x.to(dtype), s.to(dtype), se.Radial(profile, h), built_in.with_bandwidth(h)
    u, there = oracle.gram(same, x, s), (x.to(device), s.to(device))
    oracle.assert_sum(se.ksd_squared(*there, kernel), u, (1 - torch.eye(600).double()) / (600 * 599), dtype)
    oracle.assert_dense(se.stein_gram(*there, kernel).cpu(), u)
    oracle.assert_dense(se.witness(*there, kernel).cpu(), se.witness(x.double(), s.double(), same))
    leaves = [value.double().requires_grad_() for value in (x, s)], [value.clone().requires_grad_() for value in there]
    expected, got = (
        torch.autograd.grad(se.ksd(*each, k), each) for each, k in zip(leaves, (same, kernel), strict=True)
    )
    for gradient, wanted in zip(got, expected, strict=True):
        oracle.assert_dense(gradient.cpu(), wanted)


def test_a_lower_matmul_precision_does_not_reach_it():
    (x, s), before = oracle.sample(300, 40, torch.float32), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        got = se.stein_gram(x, s, se.Radial(KNOWN_TO_JETS["rbf"], 9.0))
    finally:
        torch.set_float32_matmul_precision(before)
    oracle.assert_dense(got, oracle.gram(se.RBF(9.0), x, s))


class Mixture(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 4, bias=False)

    def forward(self, r):
        return torch.exp(-r[..., None] * self.layer(torch.ones_like(r[..., None])).exp()).sum(-1)


def test_a_modules_parameters_get_gradients_from_a_loss_but_not_from_a_test(dtype):
    (x, s), profile = oracle.sample(100, 2, dtype), Mixture()
    se.fssd_test(x, s, se.Radial(profile))
    assert profile.layer.weight.grad is None
    se.ksd_squared(x, s, se.Radial(profile, 1.0)).backward()
    terms = (se.ksd_squared(x, s, se.RBF((2 * rate.exp()).rsqrt())) for rate in profile.layer.weight[:, 0])
    expected = torch.autograd.grad(sum(terms), profile.layer.weight)[0]
    torch.testing.assert_close(profile.layer.weight.grad, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        (lambda r: torch.exp(-r.sqrt()), "smooth at r = 0"),
        (lambda r: (1 + r.sqrt()) * torch.exp(-r.sqrt()), "smooth at r = 0"),
        (lambda r: torch.exp(-(r**0.75)), "smooth at r = 0"),
        (lambda r: torch.exp(-r.clamp(min=1e-12).sqrt()), "smooth at r = 0"),
        (lambda r: torch.exp(-r.abs()), "smooth at r = 0"),
        (lambda r: 1 / r, "smooth at r = 0"),
        (lambda r: (1 - r).sqrt(), "not finite at r = "),
        (lambda r: 1 + r, "not positive definite"),
        (lambda r: torch.exp(-r * r), "not positive definite"),
        (lambda r: torch.exp(-r.detach()), "differentiable torch operations"),
        (lambda r: torch.exp(-r).sum(), "elementwise"),
        (lambda r: torch.exp(-r / r.median()), "depends on the others"),
        (lambda r: 1.0, "gave a float"),
        (2.0, "must be a function"),
    ],
)
def test_a_bad_profile_is_refused(profile, message):
    with pytest.raises((ValueError, TypeError), match=message):
        se.ksd(*oracle.sample(9, 2), se.Radial(profile))


def test_what_it_cannot_do_is_refused_by_name():
    x, kernel = torch.randn(9, 2, requires_grad=True), se.Radial(two_scales, 1.0)
    with pytest.raises(RuntimeError, match="Radial runs on torch operations"):
        se.ksd(x, -x, kernel, backend="native")
    with pytest.raises(NotImplementedError, match="not differentiable twice"):
        torch.autograd.grad(se.ksd(x, -x, kernel), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="Radial does not run under"):
        torch.vmap(lambda x: se.ksd(x, -x, kernel))(x[None])
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: se.ksd(x, -x, kernel))(x)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.exhaustive
def test_no_kernel_holds_the_matrix():
    program = """
import re, torch, stein_ext as se
peak = lambda: 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
def use(x):
    for kernel in se.Radial(lambda r: (1 + r) ** -0.5), se.Linear(), se.Tilted(se.Whitened(), lambda x: x[:, 0].exp()):
        (se.ksd(x, -x, kernel) + se.stein_matvec(x, -x, x, kernel).sum() + se.witness(x, -x, kernel).sum()).backward()
use(torch.randn(3000, 3, requires_grad=True)); before = peak()  # which fills the allocator's pools
use(torch.randn(5000, 3, requires_grad=True)); print(peak() - before)"""
    # Large blocks then go straight back to the system, so the peak counts live memory and not the heap's holes.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**17)}
    assert int(subprocess.check_output([sys.executable, "-c", program], env=environment)) < 5000**2 * 4 / 2


@pytest.mark.parametrize("profile", [lambda r: 1 / torch.exp(r / 2), lambda r: torch.exp(-r) ** 0.5])
def test_a_profile_may_overflow_where_it_has_vanished(profile):
    x, s = oracle.sample(50, 2)
    x[:5] += 1e3
    oracle.assert_dense(se.stein_gram(x, s, se.Radial(profile, 1.0)), oracle.gram(se.RBF(1.0), x, s))


def test_a_float32_network_as_the_weight_of_float64_points():
    (x, s), net = oracle.sample(50, 2), torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Softplus())
    got = se.ksd(x, s, se.Tilted(None, net))
    torch.testing.assert_close(got, se.ksd(x, s, se.Tilted(None, net.double())), rtol=1e-5, atol=0)
