import itertools

import pytest
import torch
from cases import assert_score, random_rbm

import stein_ext as se
from stein_ext._backends import launcher


@pytest.mark.parametrize(
    ("n", "d", "hidden"), [(1, 1, 1), (7, 3, 2), (101, 50, 40), (49, 17, 65), (67, 130, 9), (5, 300, 270)]
)
def test_score(target, dtype, n, d, hidden):
    assert_score(target, random_rbm(d, hidden, dtype=dtype, scale=d**-0.5), torch.randn(n, d, dtype=dtype))


@pytest.mark.parametrize(("models", "points"), [((), (2, 3)), ((4,), ()), ((4,), (4,)), ((2, 1), (3,))])
def test_batches_broadcast(target, models, points):
    assert_score(target, random_rbm(5, 4, models), torch.randn(*points, 53, 5, dtype=torch.float64))


@pytest.mark.native
@pytest.mark.parametrize("points", [(), (3,)])
def test_work_cut_into_many_launches(target, monkeypatch, points):
    monkeypatch.setattr(launcher, "_CPU_THREAD_WORK", 3e3)
    monkeypatch.setattr(launcher, "_GPU_WORK", 6e3)
    assert_score(target, random_rbm(5, 4, (3,)), torch.randn(*points, 150, 5, dtype=torch.float64))


def test_tiny_inputs_keep_their_relative_accuracy(target):
    model = se.GaussBernRBM(torch.randn(6, 5), torch.zeros(6), torch.zeros(5)).requires_grad_(False)
    assert_score(target, model, torch.randn(30, 6) * 1e-6)


def test_saturated_units(target, dtype):
    model = se.GaussBernRBM(torch.tensor([[1000.0, -1000.0]], dtype=dtype), [0.0], [0.0, 0.0])
    x = torch.tensor([[1.0], [-1.0]], dtype=dtype)
    assert target(se.GaussBernRBM.score, model, x).tolist() == [[999], [-999]]
    assert model.energy(x.to(target.device)).tolist() == [-999.5, -999.5]


def test_a_nan_stays_in_its_own_row(target):
    x = torch.randn(20, 3)
    x[7, 1] = torch.nan
    bad = target(se.GaussBernRBM.score, random_rbm(3, 4), x).isnan()
    assert bad[7].all()
    assert bad.sum() == 3


def hidden_states(model):
    states = torch.tensor(list(itertools.product([-1.0, 1.0], repeat=len(model.c))), dtype=torch.float64)
    return states, model.b + model.coupling * states @ model.B.T


def test_energy_sums_over_the_hidden_states(device):
    model, x = random_rbm(3, 4), torch.randn(10, 3, dtype=torch.float64)
    states, means = hidden_states(model)
    expected = x.square().sum(1) / 2 - (x @ means.T + states @ model.c).logsumexp(1)
    torch.testing.assert_close(model.to(device).energy(x.to(device)).cpu(), expected)


def test_gibbs_samples_have_the_exact_moments(device):
    model, n = random_rbm(3, 3, scale=0.6), 20_000
    states, means = hidden_states(model)
    mass = (states @ model.c + means.square().sum(1) / 2).softmax(0)
    x = model.to(device).sample(n, burn_in=60).cpu()
    for got, expected in (x, mass @ means), (x**2, mass @ means**2 + 1):
        assert ((got.mean(0) - expected).abs() < 4 * got.std(0) / n**0.5).all()


def test_draws_follow_the_generator_alone(device):
    def draw():
        generator = torch.Generator().manual_seed(3)
        model = se.GaussBernRBM.random(4, 3, generator=generator, device=device).perturbed(0.1, generator=generator)
        return model.sample(5, burn_in=3, generator=generator)

    state = torch.get_rng_state()
    assert torch.equal(draw(), draw())
    assert torch.equal(torch.get_rng_state(), state)


def test_random_and_perturbed():
    model = se.GaussBernRBM.random(60, 50)
    before, other = model.B.clone(), model.perturbed(0.1)
    assert set(model.B.flatten().tolist()) == {-1, 1}
    assert torch.equal(model.B, before)
    assert torch.equal(model.b, other.b)
    assert (other.B - model.B).std().item() == pytest.approx(0.1, rel=0.06)
    assert random_rbm(4, 3, (2,)).sample(6, burn_in=2).shape == (2, 6, 4)


def test_first_and_second_derivatives(device):
    shapes = (2, 4, 3), (2, 3, 2), (2, 3), (2, 2)
    inputs = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(lambda *leaves: torch.ops.stein_ext.rbm_score(*leaves, 0.5), inputs)
    assert torch.autograd.gradgradcheck(lambda *leaves: torch.ops.stein_ext.rbm_score(*leaves, 0.5), inputs)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: se.GaussBernRBM(torch.ones(3, 2), torch.ones(2), torch.ones(2)), r"b \(2,\)"),
        (lambda: se.GaussBernRBM(torch.ones(3, 2), torch.ones(3), [0, torch.nan]), "c must be finite"),
        (lambda: se.GaussBernRBM(torch.ones(4, 3, 2), torch.ones(5, 3), torch.ones(2)), "do not broadcast"),
        (lambda: random_rbm(3, 2).score(torch.ones(5, 4)), "d = 3"),
        (lambda: random_rbm(3, 2, (4,)).score(torch.ones(5, 1, 3)), "do not broadcast"),
        (lambda: random_rbm(3, 2).sample(0), "n must be at least 1"),
        (lambda: random_rbm(3, 2).sample(10**12), "GB"),
        (lambda: random_rbm(3, 2).perturbed(-1), "std"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
