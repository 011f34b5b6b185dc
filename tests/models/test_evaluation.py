"""A model is evaluated in chunks and in its own precision, and must treat each row alone."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import stein_ext as se
from stein_ext.models import chunks

ONE_POINT = {
    "indexed": lambda p: -(p[0] ** 2 + (p[1] - p[0]) ** 2).sum(),
    "by its last entry": lambda p: -(p[5] ** 2).sum() - p.square().sum(),
    "by its norm": lambda p: -3 * p.square().sum().log1p(),
}


@pytest.mark.parametrize("name", ONE_POINT)
@pytest.mark.parametrize("function", [se.ksd, se.ksd_test, se.check, lambda *given: se.svgd(*given, steps=1)])
def test_the_gradient_at_one_point_is_no_score(name, function):
    with pytest.raises(ValueError, match="vmap"):
        function(torch.randn(100, 6), torch.func.grad(ONE_POINT[name]))


def test_models_that_only_seem_to_couple_their_rows():
    x = torch.randn(5000, 6)
    assert se.ksd(x[:99], torch.func.grad(lambda p: -p.square().sum() / 2)) == se.ksd(x[:99], -x[:99])
    assert se.ksd(x[:99], lambda x: torch.randn(6) - x).isfinite()
    times = torch.rand(5000, 1)  # as a diffusion model's are passed
    assert torch.equal(se.Draws(x, lambda x: -x * times).scores, -x * times)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_network_in_half_precision(dtype):
    net, x = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.Linear(8, 3)).to(dtype), torch.randn(50, 3).to(dtype)
    energy = se.score_from_log_prob(lambda x: -net(x).square().sum(1))
    assert se.ksd(x, net) == se.ksd(x, net(x))
    torch.testing.assert_close(
        se.ksd(x, energy), se.ksd(x, se.score_from_log_prob(lambda x: -net(x.to(dtype)).square().sum(1)))
    )


@pytest.mark.filterwarnings("ignore::stein_ext.ScalingWarning")
def test_scores_that_are_all_zero():
    x = torch.randn(300, 3)
    for function in se.ksd_test, se.fssd_test, se.nystrom_ksd_test:
        assert function(x, 0 * x).reject
    assert torch.equal(se.thin(x, 0 * x, 5), se.thin(x.double(), 0 * x, 5))


def test_a_parameter_of_a_kernel_that_would_get_no_gradient():
    learned = torch.tensor(0.5, requires_grad=True)
    for make in (lambda: se.IMQ(c=learned)), (lambda: se.IMQ(beta=-learned)), (lambda: se.Linear(c=learned)):
        with pytest.raises(TypeError, match="no gradient"):
            make()


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_ROWS", 16)
    monkeypatch.setattr(chunks, "_FEWEST_ROWS", 16)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("n", [40, 200], ids=["graphs kept", "evaluated again"])
@pytest.mark.parametrize("kind", ["score", "log density"])
def test_chunks_give_the_same_gradients(n, kind):
    net, x = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 2)).double(), torch.randn(n, 2).double()
    inputs = [x.requires_grad_(), log_scale := torch.zeros((), requires_grad=True), *net.parameters()]
    scale = log_scale.exp()  # which is no leaf
    if kind == "score":
        model = at_once = lambda x: scale * net(x)
    else:
        model = se.score_from_log_prob(lambda x: -scale * net(x).square().sum(1))
        at_once = model.at_once
    got, expected = (torch.autograd.grad(se.ksd(x, each), inputs, retain_graph=True) for each in (model, at_once(x)))
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.func.grad(lambda x: se.ksd(x, model))(x), expected[0])


@pytest.mark.usefixtures("small_chunks")
def test_no_gradient_is_taken_of_another_model():
    x, weight, shift = torch.randn(200, 2), torch.ones(2, requires_grad=True), [0.0]
    loss = se.ksd(x, lambda x: shift[0] - weight * x)
    shift[0] = 3.0
    with pytest.raises(RuntimeError, match="has changed"):
        loss.backward()
    noise = []

    def noisy(x):
        noise.append(torch.rand_like(x))
        return weight * noise[-1]

    scores = se.Draws(x, noisy).scores
    torch.testing.assert_close(torch.autograd.grad(scores.sum(), weight)[0], scores.sum(0))


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory as Linux gives it")
def test_a_network_at_a_million_points_needs_under_a_gigabyte():
    program = """
import resource, torch, stein_ext as se
from torch import nn
net = nn.Sequential(nn.Linear(4, 256), nn.SiLU(), nn.Linear(256, 1))
x, peak = torch.randn(10**6, 4), lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
before = peak()
se.witness(x, se.score_from_log_prob(net), se.IMQ(1.0), at=x[:2]).sum().backward()
assert net[0].weight.grad.any() and peak() - before < 0.5e9, peak() - before
"""
    subprocess.run([sys.executable, "-c", program], check=True)
