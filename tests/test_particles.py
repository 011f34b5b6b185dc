"""SVGD and KSD descent."""

from functools import partial

import numpy as np
import pytest
import torch

import stein_ext as se


@pytest.mark.parametrize("method", [se.svgd, se.ksd_descent])
def test_particles_reach_the_model(device, method):
    model = torch.distributions.Normal(
        torch.tensor([2.0, -1.0], device=device), torch.tensor([1.0, 0.5], device=device)
    )
    start = torch.randn(100, 2, device=device)
    before = start.clone()
    with torch.no_grad():
        x = method(start, model, steps=200)
    assert torch.equal(start, before)
    assert not x.requires_grad
    torch.testing.assert_close(x.mean(0), model.loc, atol=0.05, rtol=0)
    torch.testing.assert_close(x.std(0), model.scale, atol=0, rtol=0.1)
    assert torch.equal(method(start, model, steps=0), start)


def assert_standard(z, tolerance=0.15):
    assert z.mean(0).abs().max() < 0.2
    assert (z.std(0) - 1).abs().max() < tolerance


@pytest.mark.parametrize(
    ("mean", "sd"), [([200.0], [1.0]), ([1e4, 0, 5], [10, 1e4, 1e-3]), ([0, 0, 0, 9, -9e2], [1e-6, 30, 100, 1, 1])]
)
def test_any_scale_and_distance(device, mean, sd):
    mean, sd = torch.tensor(mean, device=device), torch.tensor(sd, device=device)
    x = se.svgd(torch.randn(60, len(sd), device=device), lambda x: (mean - x) / sd**2, steps=400)
    assert_standard((x - mean) / sd)


@pytest.mark.parametrize("correlation", [0, 0.9])
def test_few_particles_in_many_dimensions(correlation):
    precision = (correlation + (1 - correlation) * torch.eye(120)).inverse()
    state, x = torch.get_rng_state(), se.svgd(torch.zeros(30, 120), lambda x: (5 - x) @ precision, steps=600)
    assert_standard(x - 5)
    assert ((x - 5) @ precision * (x - 5)).mean().item() == pytest.approx(1, abs=0.3)  # across the ridge too
    assert torch.equal(state, torch.get_rng_state())


def test_a_named_whitened_kernel_on_a_regression():
    design = torch.randn(80, 1) + torch.randn(80, 4) * 0.1
    root = torch.linalg.cholesky((design := design * torch.logspace(-1, 2, 4)).T @ design)
    assert_standard(
        (se.svgd(torch.randn(100, 4), lambda x: (1 - x) @ root @ root.T, se.Whitened(), steps=600) - 1) @ root
    )


def test_equal_particles_part_and_two_modes_stay():
    assert_standard(se.svgd(torch.ones(40, 2), torch.neg, steps=200))
    assert_standard(se.svgd(torch.randn(40, 2) * torch.tensor([1, 0]), torch.neg, steps=200))
    x = se.svgd(torch.randn(80, 1), lambda x: 4 * torch.tanh(4 * x) - x, steps=300)
    assert 25 < (x > 0).sum() < 55
    assert_standard(x.abs() - 4, 0.25)


@pytest.mark.parametrize("method", [se.svgd, se.ksd_descent])
@pytest.mark.parametrize("start", [torch.rand, torch.randn])
def test_a_bounded_model(method, start):
    x = method(start(80, 2), torch.distributions.Exponential(torch.tensor([1.0, 4.0])), steps=300)
    assert x.min() > 0
    assert x.mean(0).tolist() == pytest.approx([1, 0.25], rel=0.1)


def test_a_simplex_and_an_optimiser_on_a_bounded_model():
    x = se.svgd(torch.randn(60, 3), torch.distributions.Dirichlet(torch.tensor([1.0, 2, 5])), steps=300, step_size=0.1)
    assert x.mean(0).tolist() == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.02)


def test_a_model_that_cannot_be_reached_raises():
    with pytest.raises(se.NotArrivedError, match="still pull") as caught:
        se.svgd(torch.randn(20, 2).double(), lambda x: torch.tensor([0, 1]) - x * torch.tensor([1, 0]), steps=100)
    assert caught.value.particles.shape == (20, 2)


def test_bad_input():
    x = torch.randn(20, 2)
    with pytest.raises(TypeError, match="not an array"):
        se.svgd(x, -x, steps=3)
    with pytest.raises(ValueError, match="step_size must be positive"):
        se.svgd(x, torch.neg, steps=3, step_size=0)
    with pytest.raises(ValueError, match="differentiable"):
        se.ksd_descent(x, lambda x: -np.asarray(x.detach()), steps=3)


def standard(particles):
    return {name: -values for name, values in particles.items()}


def test_a_dict_moves_as_its_columns_do(device):
    start = {"w": torch.randn(30, 2, 3, device=device), "b": torch.randn(30, device=device)}
    flat = se.svgd(torch.cat([start["w"].flatten(1), start["b"][:, None]], 1), torch.neg, steps=60)
    by_density = se.score_from_log_prob(lambda p: -(p["w"].square().sum((1, 2)) + p["b"].square()) / 2)
    for score in standard, by_density:
        with torch.inference_mode():
            moved = se.svgd(start, score, steps=60)
        torch.testing.assert_close(moved, {"w": flat[:, :6].view(30, 2, 3), "b": flat[:, 6]})


def test_entries_keep_their_dtypes():
    moved = se.svgd({"a": torch.randn(20), "b": np.linspace(-1, 1, 20)}, standard, steps=50)
    assert (moved["a"].dtype, moved["b"].dtype) == (torch.float32, torch.float64)


def test_an_optimiser_of_ones_own_takes_the_witness_as_it_is():
    x = torch.randn(30, 2)
    moved = se.svgd(x, torch.neg, se.RBF(1.0), steps=1, optimizer=lambda p: torch.optim.SGD(p, lr=0.5))
    torch.testing.assert_close(moved, x + 0.5 * se.witness(x, -x, se.RBF(1.0)))


@pytest.mark.parametrize("name", ["Adagrad", "RMSprop", "LBFGS"])
def test_other_optimisers_arrive(name):
    make = partial(getattr(torch.optim, name), lr={"RMSprop": 0.02}.get(name, 0.3))
    x = se.svgd(torch.randn(40, 2), lambda x: 2 - x, steps=200, optimizer=make)
    torch.testing.assert_close(x.mean(0), torch.tensor([2.0, 2.0]), atol=0.1, rtol=0)


def test_a_callback_gets_copies_and_can_stop_the_run():
    seen = {}

    def callback(step, particles):
        seen[step] = particles
        return step == 3

    x = se.svgd(torch.randn(20, 2), lambda x: 200 - x, steps=100, callback=callback)
    assert list(seen) == [0, 1, 2, 3]
    assert torch.equal(seen[3], x)
    assert (seen[3] > seen[0]).all()


@pytest.mark.parametrize(
    ("spread", "score", "sign"),
    [
        (1, lambda x: torch.tensor([0, 200]) - x, "coordinate 1, the scores still pull"),
        (1, lambda x: -200 - x + 30 * torch.randn(2), "the scores still pull"),
        (100, torch.neg, "far wider"),
        (1, lambda x: -x / 1e6, "still spreading"),
    ],
)
def test_it_warns_if_it_stops_while_travelling(spread, score, sign):
    with pytest.warns(UserWarning, match=f"200 steps while still travelling.*{sign}"):
        se.svgd(spread * torch.randn(30, 2), score, steps=200, step_size=0.1)


@pytest.mark.parametrize("d", [1, 100])
@pytest.mark.parametrize(
    "score",
    [
        lambda x: 5 - x,
        lambda x: -x + 3 * torch.randn(x.shape[1]),
        lambda x: -4 * x / (3 + x * x),
        lambda x: 1 - x.exp(),
        lambda x: 3 * torch.tanh(3 * x) - x,
        lambda x: -x / torch.logspace(-2, 1, x.shape[1]),
    ],
    ids=["shifted", "minibatches", "heavy tails", "skewed", "two modes", "mixed units"],
)
@pytest.mark.exhaustive
def test_it_is_silent_once_it_has_arrived(score, d):
    assert se.svgd(torch.randn(30, d), score, steps=300).isfinite().all()


def test_bad_dicts_optimisers_and_callbacks():
    start, elsewhere = {"a": torch.randn(9, 2), "b": torch.randn(9)}, [torch.zeros(1)]
    for message, (x0, score, options) in {
        "empty dict": ({}, standard, {}),
        r"x0\['b'\] has 8 draws, but x0\['a'\] has 9": (start | {"b": torch.randn(8)}, standard, {}),
        r"x0\['b'\] must be finite": (start | {"b": start["b"] / 0}, standard, {}),
        r"keys \['a', 'b'\], as the points do, but has the keys \['a'\]": (start, lambda p: {"a": p["a"]}, {}),
        r"score\['b'\] has shape \(9, 2\)": (start, lambda p: {"a": p["a"], "b": p["a"]}, {}),
        r"score\['a'\] must be finite": (start, lambda p: p | {"a": p["a"] / 0}, {}),
        "must map the parameters": (start, standard, {"optimizer": torch.optim.SGD(elsewhere)}),
        "would not move": (start, standard, {"optimizer": lambda _: torch.optim.SGD(elsewhere)}),
        "callback must be a function": (start, standard, {"callback": 3}),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            se.svgd(x0, score, steps=2, **options)
