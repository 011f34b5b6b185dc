"""`stein_ext.jax`, against dense JAX."""

import numpy as np
import pytest
import torch

import stein_ext as se

jax = pytest.importorskip("jax")
jnp, sj, KERNEL = jax.numpy, se.jax, se.IMQ(1.5)
X, Y = np.split(np.random.default_rng(0).normal(size=(50, 3)), [30])


@pytest.fixture(params=["float32", "float64"])
def close(request):
    before, tolerance = jax.config.jax_enable_x64, 1e-4 if request.param == "float32" else 1e-9
    jax.config.update("jax_enable_x64", request.param == "float64")

    def check(got, expected):
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
            assert (isinstance(a, jax.Array), a.dtype, a.shape) == (True, request.param, b.shape)
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * np.abs(b).max())

    yield check
    jax.config.update("jax_enable_x64", before)


def k(x, y):
    return (1 + jnp.square(x - y).sum() / 1.5**2) ** -0.5


def over_pairs(function, x, y):
    return jax.vmap(lambda a: jax.vmap(lambda b: function(a, b))(y))(x)


def gram(x, score, y):
    def u(a, b):
        drifts = score(a) @ jax.grad(k, 1)(a, b) + score(b) @ jax.grad(k)(a, b)
        return score(a) @ score(b) * k(a, b) + drifts + jnp.trace(jax.jacfwd(jax.grad(k), 1)(a, b))

    return over_pairs(u, x, y)


def model(theta):
    return lambda point: theta[0] - jnp.exp(theta[1]) * point


def off_diagonal(matrix):
    return (matrix.sum() - jnp.trace(matrix)) / (matrix.size - len(matrix))


PAIRS = {
    "ksd": (lambda x, s: sj.ksd(x, s, KERNEL), lambda x, s: gram(x, s, x).mean() ** 0.5),
    "ksd_squared": (lambda x, s: sj.ksd_squared(x, s, KERNEL), lambda x, s: off_diagonal(gram(x, s, x))),
    "weighted": (
        lambda x, s: sj.ksd_squared(x, s, KERNEL, statistic="v", weights=jnp.exp(x[:, 0])),
        lambda x, s: (w := jax.nn.softmax(x[:, 0])) @ gram(x, s, x) @ w,
    ),
    "witness": (
        lambda x, s: sj.witness(x, s, KERNEL, at=2 * x[:7]),
        lambda x, s: over_pairs(lambda a, z: k(a, z) * s(a) + jax.grad(k)(a, z), x, 2 * x[:7]).mean(0),
    ),
    "stein_matvec": (
        lambda x, s: sj.stein_matvec(x, s, x[:9, :2], KERNEL, y=x[:9] + 1),
        lambda x, s: gram(x, s, x[:9] + 1) @ x[:9, :2],
    ),
    "mmd_squared": (
        lambda x, s: sj.mmd_squared(x, s(x[:20]), KERNEL),
        lambda x, s: (
            sum(off_diagonal(over_pairs(k, a, a)) for a in (x, s(x[:20]))) - 2 * over_pairs(k, x, s(x[:20])).mean()
        ),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.exhaustive
def test_values_and_gradients_at_once_and_under_jit_and_vmap(close, name):
    x, thetas = jnp.asarray(X), jnp.asarray([[0.3, -0.2], [-1.0, 0.4]])

    def with_gradients(function):
        return jax.value_and_grad(lambda x, theta: jnp.sin(function(x, model(theta))).sum(), (0, 1))

    ours, theirs = map(with_gradients, PAIRS[name])
    expected = jax.jit(jax.vmap(theirs, (None, 0)))(x, thetas)
    close(jax.jit(jax.vmap(ours, (None, 0)))(x, thetas), expected)
    close(ours(x, thetas[0]), jax.tree.map(lambda each: each[0], expected))


@pytest.mark.parametrize("name", ["ksd", "ksd_squared"])
@pytest.mark.exhaustive
def test_a_hessian_in_the_scores(close, name):
    ours, theirs = (jax.jit(jax.hessian(lambda theta, f=f: f(jnp.asarray(X), model(theta)))) for f in PAIRS[name])
    close(ours(theta := jnp.asarray([0.3, -0.2])), theirs(theta))


def test_scan(close):
    def run(function):
        def total(theta):
            return jax.lax.scan(lambda x, _: (0.9 * x + theta[0], function(x, model(theta))), jnp.asarray(X), None, 3)[
                1
            ].sum()

        return jax.jit(jax.value_and_grad(total))(jnp.asarray([0.3, -0.2]))

    close(*map(run, PAIRS["ksd"]))


def test_pytrees_and_every_form_of_score():
    tree, rows = {"a": X[:, 0], "b": (X[:, 1:].reshape(30, 2, 1),)}, torch.tensor(X).float()
    expected = se.ksd(rows, -rows).item()
    of_one = jax.grad(lambda point: -(point["a"] ** 2 + jnp.square(point["b"][0]).sum()) / 2)
    for score in of_one, jax.vmap(of_one), jax.tree.map(np.negative, tree):
        assert jax.jit(lambda x, score=score: sj.ksd(x, score))(tree) == pytest.approx(expected, rel=1e-5)
    by_index = jax.grad(lambda point: -sum(jnp.square(point[column]).sum() for column in range(3)) / 2)
    for score in by_index, lambda x: -x[:, :3]:
        assert sj.ksd(X, score) == pytest.approx(expected, rel=1e-5)
    field = sj.witness(tree, of_one)
    np.testing.assert_allclose(field["b"][0][..., 0], se.witness(rows, -rows)[:, 1:], atol=1e-6)
    assert jax.jit(lambda x: sj.thin(x, of_one, 4))(tree).tolist() == se.thin(rows, -rows, 4).tolist()


def test_float64_within_a_context():
    with jax.enable_x64():
        got = jax.jit(lambda x: sj.ksd(x, jnp.negative, KERNEL))(X + 1e-9)
        assert (got.dtype, got.item()) == (
            "float64",
            pytest.approx(se.ksd(X + 1e-9, -X - 1e-9, KERNEL).item(), rel=1e-12),
        )


def test_host_arrays_are_not_copied(monkeypatch):
    x, addresses = jnp.asarray(X), []
    monkeypatch.setattr(se.discrepancies, "ksd", lambda x, *_, **__: addresses.append(x.data_ptr()) or x.sum())
    sj.ksd(x, x), jax.jit(lambda x: sj.ksd(x, x))(x).block_until_ready()
    assert addresses == [x.unsafe_buffer_pointer()] * 2


MISTAKES = {
    "score has .* but its points have": lambda x: sj.ksd(x, x[:5]),
    "weights has shape": lambda x: sj.ksd(x, x, weights=x),
    "preconditioner has shape": lambda x: sj.ksd(x, x, se.Whitened(se.IMQ(preconditioner=[1.0, 2.0]))),
    "kernel must be": lambda x: sj.witness(x, x, "rbf"),
    "their columns differ": lambda x: sj.mmd_squared(x, x[:, :2]),
    "v must have shape": lambda x: sj.stein_matvec(x, x, x[:5]),
    "needs at least 2 points": lambda x: sj.ksd_squared(x[:1], x[:1]),
    "a row for each point": lambda x: sj.ksd({"a": x, "b": x[:5]}, x),
    "use jax.vmap": lambda x: sj.ksd(x[None], x[None]),
    "m must be": lambda x: sj.thin(x, x, 0),
    "backend must be": lambda x: sj.ksd(x, x, backend="fast"),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_shows_when_it_is_traced(cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        jax.eval_shape(MISTAKES[cause], X)


def test_a_nan_is_named_when_it_is_met():
    with pytest.raises(ValueError, match="score must be finite"):
        sj.ksd(X, jnp.log)
    with pytest.raises(Exception, match="score must be finite"):
        jax.jit(lambda x: sj.ksd(x, jnp.log))(X).block_until_ready()
    assert jnp.isnan(jax.jit(lambda x: sj.ksd(x, jnp.log, check_finite=False))(X))
