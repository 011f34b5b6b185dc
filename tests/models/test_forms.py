"""Models and samples as people have them give the plain arrays' result."""

import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import oracle
import pandas as pd
import pytest
import torch
from torch import distributions, nn
from torch.distributions import transforms

import stein_ext as se


def seeded():
    return {"generator": torch.Generator().manual_seed(1)}


EVERY_FUNCTION = {
    "ksd": se.ksd,
    "cumulative_ksd": se.cumulative_ksd,
    "stein_gram": se.stein_gram,
    "witness": se.witness,
    "thin": partial(se.thin, m=5),
    "stein_weights": partial(se.stein_weights, tolerance=0.1),
    "ksd_diagnostics": lambda *given: se.ksd_diagnostics(*given).contributions,
    "lsd": partial(se.lsd, critic=torch.tanh),
    "ksd_test": lambda *given: se.ksd_test(*given, n_resamples=19).statistic,
    "lsd_test": lambda *given: se.lsd_test(*given, critic="affine", **seeded()).statistic,
    "check": lambda *given: se.check(*given, **seeded()).parameters[0].evidence,
}
every_function = pytest.mark.parametrize("function", EVERY_FUNCTION.values(), ids=EVERY_FUNCTION)
X = np.random.default_rng(0).normal(size=(80, 3))
MEAN = np.array([0.5, 0.0, -1.0])


def by_autograd(log_prob, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(log_prob(x).sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("name", ["MAF", "NSF", "NICE", "NAF", "UNAF", "SOSPF", "BPF", "GF", "CNF", "NCSF"])
def test_zuko_flows(name):
    zuko = pytest.importorskip("zuko")
    flow, x = getattr(zuko.flows, name)(2, **{} if name == "CNF" else {"transforms": 1}), 0.5 * torch.randn(20, 2)
    expected = se.ksd(x, by_autograd(flow().log_prob, x).detach())
    for score in flow(), se.score_from_log_prob(lambda x: flow().log_prob(x)):
        torch.testing.assert_close(se.ksd(x, score).detach(), expected)
        with torch.no_grad():
            torch.testing.assert_close(se.ksd(x, score), expected)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, upstream):
        return 2 * upstream * context.saved_tensors[0]


def test_a_classic_function_trains_and_keeps_a_graph_only_if_needed():
    x, mean = torch.randn(30, 2), torch.ones(2, requires_grad=True)
    loss = se.ksd(x, se.score_from_log_prob(lambda x: -Square.apply(x - mean) / 2))
    torch.testing.assert_close(*(torch.autograd.grad(each, mean) for each in (loss, se.ksd(x, mean - x))))
    fixed = se.score_from_log_prob(lambda x: -Square.apply(x) / 2)
    assert not fixed(x).requires_grad
    with torch.inference_mode():
        torch.testing.assert_close(fixed(x.clone()), -x)


def test_batch_norm_must_be_in_eval_mode():
    net, x = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1)), torch.randn(30, 2)
    for score in se.score_from_log_prob(net), se.score_from_log_prob(lambda x: -net(x)), net:
        with pytest.raises(ValueError, match=r"\.eval\(\)"):
            se.ksd(x, score)
    assert not net[1].running_mean.any()
    torch.testing.assert_close(se.score_from_log_prob(net.eval())(x), by_autograd(net, x))


@every_function
def test_images(function):
    energy = nn.Sequential(nn.Conv2d(1, 2, 3), nn.SiLU(), nn.Flatten(), nn.Linear(8, 1)).requires_grad_(False)
    images, model = torch.randn(80, 1, 4, 4), distributions.Normal(torch.zeros(1, 4, 4), 1.0)

    def log_prob(x):
        return energy(x)[:, 0] - x.square().sum((1, 2, 3)) / 2

    scores = by_autograd(log_prob, images).detach()
    expected = function(images.flatten(1), scores.flatten(1))
    for score in se.score_from_log_prob(log_prob), scores:
        torch.testing.assert_close(function(*se.flatten_events(images, score)), expected)
    expected = function(images.flatten(1), torch.neg)
    torch.testing.assert_close(function(images, distributions.Independent(model, 3)), expected)
    torch.testing.assert_close(function(*se.flatten_events(images, model)), expected)


def test_batches_keep_their_meaning_and_errors_name_the_way():
    images = torch.randn(20, 1, 4, 4)
    assert se.ksd_squared(images[:, 0], torch.neg).shape == (20,)
    assert se.ksd(torch.randn(2, 3, 20, 2), torch.neg).shape == (2, 3)
    with pytest.raises(ValueError, match="seems to be of images"):
        se.ksd(torch.randn(64, 8, 8, 3), torch.neg)
    for function in se.ksd, se.ksd_test, se.witness, partial(se.thin, m=2), se.check:
        with pytest.raises(ValueError, match="flatten_events"):
            function(images, -images)
    x, score = se.flatten_events(images, torch.neg)
    assert torch.equal(se.stein_gram(x, score, y=images[:3]), se.stein_gram(x, -x, y=x[:3], score_y=-x[:3]))


def in_place(x):
    x -= torch.as_tensor(MEAN)
    x *= -1
    return x


@every_function
def test_numpy_functions_frames_and_functions_that_work_in_place(function):
    expected, x, frame = function(X, MEAN - X), X.copy(), pd.DataFrame(X, columns=list("abc"))
    scores = (MEAN - frame).add_prefix("grad_").iloc[::-1, [2, 0, 1]]
    for given in [
        (x, lambda a: MEAN - a),
        (x, lambda a: MEAN - a.astype(float)),
        (x, lambda t: torch.from_numpy(MEAN).sub(t.double())),
        (x, in_place),
        (frame, scores),
        (frame.astype("Float64"), (MEAN - frame)[["c", "b", "a"]].convert_dtypes()),
    ]:
        torch.testing.assert_close(function(*given), expected)
    assert np.array_equal(x, X)


def test_particles_follow_a_numpy_function():
    moved = se.svgd(X[:20], lambda a: MEAN - np.asarray(a).astype(float).copy(), steps=150)
    np.testing.assert_allclose(moved.mean(0), MEAN, atol=0.05)
    with pytest.raises(ValueError, match="differentiable torch operations"):
        se.ksd_descent(X[:20], lambda a: MEAN - a.astype(float), steps=3)


def test_a_reused_buffer():
    x, y, buffer = torch.randn(9, 2), torch.randn(9, 2), torch.empty(9, 2)
    got = se.stein_gram(x, lambda points: buffer.copy_(-points), y=y)
    assert torch.equal(got, se.stein_gram(x, -x, y=y, score_y=-y))


@pytest.mark.exhaustive
def test_jax():
    program = """
import jax, jax.numpy as jnp, numpy as np, stein_ext as se
x = np.random.default_rng(0).normal(size=(50, 2)).astype("float32")
score = jax.jit(jax.vmap(jax.grad(lambda a: -jnp.sum((a - 1) ** 2) / 2)))
expected = se.ksd(x, 1 - x, se.IMQ(2.0))
for points in x, jnp.asarray(x):
    assert se.ksd(points, score, se.IMQ(jnp.asarray(2.0))) == expected
assert se.ksd(jnp.asarray(x), lambda a: 1 - a.at[0, 0].add(0), se.IMQ(2.0)) == expected
half = jnp.asarray(x, jnp.bfloat16)
assert se.ksd(half, -half) == se.ksd(half.astype("float32"), -half.astype("float32"))
"""
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program], check=True)


def test_labels_that_cannot_be_aligned():
    frame = pd.DataFrame(X, columns=list("abc"))
    with pytest.raises(ValueError, match="score has the columns b, a, z"):
        se.ksd(frame.set_axis(list("acb"), axis=1), frame.set_axis(list("baz"), axis=1))
    with pytest.raises(ValueError, match="y has the columns c, b, a"):
        se.stein_gram(frame, torch.neg, y=frame.iloc[:, ::-1])
    with pytest.warns(UserWarning, match="paired by position"):
        assert se.ksd(frame.iloc[::-1], pd.DataFrame(-X[::-1])) == se.ksd(X[::-1], -X[::-1])
    with pytest.raises(ValueError, match="NaN in row 3"):
        se.ksd(frame.convert_dtypes().mask(frame == X[3, 1]), -X)
    assert se.ksd(frame.set_axis(["x1", "x2", "x3"], axis=1), pd.DataFrame(-X).add_prefix("s")) == se.ksd(X, -X)
    weights = pd.Series(np.arange(80.0))
    assert se.ksd(frame, -X, weights=weights[::-1]) == se.ksd(X, -X, weights=weights.values)


def test_a_network_in_the_other_precision():
    net, x = nn.Linear(3, 3).requires_grad_(False), torch.from_numpy(X)
    assert se.ksd(x, net) == se.ksd(x, net(x.float()))
    log_prob = se.score_from_log_prob(lambda x: -net(x).square())
    assert se.ksd(x, log_prob) == se.ksd(x, log_prob(x.float()))


class Flow(nn.Module):
    def forward(self, x):
        return 2 * x

    def log_prob(self, x):
        return -2 * x.square().sum(1)


def test_a_flow_module_gives_its_log_prob_and_its_score_pickles():
    x = torch.randn(50, 2)
    assert se.ksd(x, Flow()) == se.ksd(x, -4 * x)
    assert se.ksd(x, pickle.loads(pickle.dumps(se.score_from_log_prob(Flow().log_prob)))) == se.ksd(x, -4 * x)


def transformed(base, *steps):
    return distributions.TransformedDistribution(base, list(steps))


EXPONENTIAL, LOG = distributions.Exponential(1.0), transforms.ExpTransform().inv


@pytest.mark.parametrize(
    "model",
    [
        transformed(EXPONENTIAL, transforms.AffineTransform(1.0, -2.0)),
        transformed(distributions.Uniform(0.0, 1.0), LOG),
        distributions.Independent(transformed(EXPONENTIAL.expand([2]), transforms.AffineTransform(1.0, 2.0)), 1),
        distributions.VonMises(0.0, 1.0),
    ],
)
def test_hidden_bounds_warn(model):
    with pytest.warns(UserWarning, match="bounded support"):
        se.ksd(model.sample((30,)), model)


@pytest.mark.parametrize(
    "model",
    [
        distributions.Gumbel(0.0, 1.0),
        transformed(EXPONENTIAL, transforms.AffineTransform(0.0, 2.0), LOG),
        transformed(distributions.Beta(2.0, 2.0), transforms.SigmoidTransform().inv),
        transformed(distributions.Normal(0.0, 1.0), transforms.AffineTransform(1.0, 2.0)),
    ],
)
def test_a_model_mapped_onto_the_whole_space_does_not_warn(model):
    assert not se.ksd_test(model.sample((100,)), model).warnings


@pytest.mark.parametrize("name", ["cumulative_ksd", "thin", "stein_weights", "ksd_diagnostics"])
def test_chains_are_put_end_to_end(name):
    function, (x, s) = EVERY_FUNCTION[name], oracle.sample(90, 2)
    expected = function(x, s)
    assert torch.equal(function(x.view(3, 30, 2), s.view(3, 30, 2)), expected)
    assert torch.equal(function(x.split(40), list(s.split(40))), expected)


@pytest.mark.parametrize("test", [se.ksd_test, se.aggregated_ksd_test, se.nystrom_ksd_test])
def test_chains_of_unequal_length(test):
    chains = [oracle.ar1(n, 2, 0.6) for n in (300, 450, 200)]
    result = test(chains, lambda x: 1 - x, bootstrap="markov")
    assert (result.n, result.reject) == (950, True)
    assert 3 < result.autocorrelation_time < 7


def test_subclasses_of_kernels():
    class Preset(se.RBF):
        def __init__(self):
            super().__init__(2.0)

    class OwnFormula(Preset):
        def __call__(self, x, y): ...

    class Unclear(Preset):
        def similarity(self, x, y): ...

    class Bare(se.Kernel):
        def __init__(self): ...

    x = torch.randn(30, 2)
    assert se.ksd(x, -x, Preset()) == se.ksd(x, -x, se.RBF(2.0))
    for kernel in OwnFormula(), Bare():
        for function in se.ksd, se.ksd_test:
            with pytest.raises(TypeError, match="Radial"):
                function(x, -x, kernel)
    with pytest.warns(UserWarning, match="similarity is never called"):
        se.ksd(x, -x, Unclear())


def test_arrays_and_labels_elsewhere():
    assert torch.equal(se.AffineCritic.fit(X, -X).matrix, se.AffineCritic.fit(torch.tensor(X), torch.tensor(-X)).matrix)
    frame = pd.DataFrame(X, columns=list("abc"))
    assert se.plot.thinned(frame, [1], names=frame.columns, ax=se.plot.detached_axes()).get_ylabel() == "b"
