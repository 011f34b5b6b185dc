"""Every kind of kernel in every function that takes one, against the autograd oracle."""

import pickle
from functools import cache

import matrix_oracle
import numpy as np
import oracle
import pytest
import torch
from cases import COMPOSITES, COVARIANCE, assert_matches, bump, every_composite, on_target, random_multipliers, recorded

import stein_ext as se
from stein_ext._pairs import Pairs
from stein_ext._util.run import Run
from stein_ext._util.windows import Window
from stein_ext.gof import SCORE_TESTS


@cache
def problem(name, dtype=torch.float64, n=70):
    """Correlated points, their scores, the resolved kernel and its matrix."""
    with torch.random.fork_rng():
        torch.manual_seed(n)
        x, s = oracle.sample(n, 3)
    root = torch.linalg.cholesky(torch.eye(3) + COVARIANCE / 8)
    x, s = (x @ root.T + 0.5).to(dtype), (s @ root.inverse()).to(dtype)
    kernel = COMPOSITES[name].resolved(x)
    return x, s, kernel, matrix_oracle.gram(kernel, x, s).detach()


def test_the_two_oracles_agree():
    (x, s), kernel = oracle.sample(9, 3), se.IMQ(1.3, c=2.0, preconditioner=COVARIANCE)
    torch.testing.assert_close(matrix_oracle.summands(kernel, x, s).detach(), oracle.terms(kernel, x, s)[1:])


@every_composite
def test_statistics(target, dtype, name):
    x, s, kernel, u = problem(name, dtype)
    target, w = on_target(target, kernel), torch.rand(len(x)).index_fill_(0, torch.tensor(3), 0).double()
    oracle.assert_statistics(target, COMPOSITES[name], x, s, u)
    pairs = torch.outer(w, w)
    oracle.assert_sum(target(se.ksd, x, s, kernel, weights=w).double() ** 2, u, pairs / pairs.sum(), dtype)
    pairs.fill_diagonal_(0)
    oracle.assert_sum(target(se.ksd_squared, x, s, kernel, weights=1e-40 * w), u, pairs / pairs.sum(), dtype)
    curve = target(se.cumulative_ksd, x, s, kernel)
    assert curve.dtype == dtype
    for size in 1, 33, 70:
        oracle.assert_sum(curve[size - 1].double() ** 2, u[:size, :size], 1 / size**2, dtype)
    contributions = target(se.ksd_diagnostics, x, s, COMPOSITES[name]).contributions
    oracle.assert_dense(contributions, (u.sum(1) - u.diagonal()) / 69, u.abs())


@every_composite
def test_matrices_and_the_witness(target, dtype, name):
    (x, s, kernel, u), (y, t), v = problem(name, dtype), oracle.sample(23, 3, dtype), torch.randn(23, 2, dtype=dtype)
    target, summands = on_target(target, kernel), matrix_oracle.summands(kernel, x, s, y, t).detach()
    oracle.assert_dense(target(se.stein_gram, x, s, kernel), u)
    oracle.assert_dense(target(se.stein_gram, x, s, COMPOSITES[name], y=y, score_y=t), summands.sum(0))
    for got, expected in zip(target(se.stein_terms, x, s, kernel, y=y, score_y=t)[1:], summands, strict=True):
        oracle.assert_dense(got, expected)
    product = target(se.stein_matvec, x, s, v, kernel, y=y, score_y=t)
    oracle.assert_dense(product, summands.sum(0) @ v.double(), summands.sum(0).abs() @ v.double().abs())
    for at in None, y:
        terms = torch.stack(matrix_oracle.witness_terms(kernel, x, s, x if at is None else at)).detach()
        oracle.assert_dense(target(se.witness, x, s, kernel, at=at), terms.sum(0).mean(1), terms.abs().sum(0))


@every_composite
@pytest.mark.parametrize("kind", ["signs", "counts"])
def test_the_bootstraps_forms(target, dtype, name, kind):
    (x, s, kernel, u), multipliers = problem(name, dtype), random_multipliers(kind, 70, 5)

    def forms(multipliers, x, s, backend):
        return Pairs(x, s, kernel, Run(backend)).forms(multipliers)

    w, u = oracle.unpack(multipliers, 70), u.clone().fill_diagonal_(0)
    error = on_target(target, kernel)(forms, multipliers, x, s) - (u @ w * w).sum(0)
    assert (error.abs() <= oracle.TOLERANCE[dtype] * (u.abs() @ w.abs() * w.abs()).sum(0)).all()


@pytest.mark.parametrize("name", ["tilted", "linear", "radial"])
@pytest.mark.parametrize("window", [Window(), Window(most_lag=130), Window(least_lag=70), Window(768, 768, 9)], ids=str)
def test_windows_over_many_tiles(name, window):
    (x, s), rows, multipliers = oracle.sample(1100, 3), torch.arange(1100), random_multipliers("signs", 1100, 3)
    pairs, lags, w = Pairs(x, s, COMPOSITES[name], Run()), rows[:, None] - rows, oracle.unpack(multipliers, 1100)
    inside = (rows[:, None] >= window.first_row) & (rows < window.columns)
    u = pairs.gram() * (inside & (lags >= window.least_lag) & (lags <= window.most_lag))
    torch.testing.assert_close(pairs.row_sums(x[:, 0].exp(), window)[0], u @ x[:, 0].exp())
    torch.testing.assert_close(pairs.forms(multipliers, window), 2 * (u @ w * w).sum(0))
    torch.testing.assert_close(pairs.matvec(w), pairs.gram() @ w)


@every_composite
@pytest.mark.parametrize("what", ["u", "root", "gram", "matvec", "witness"])
def test_gradients(target, name, what):
    x, s, kernel, _ = problem(name, n=36)
    target, upstream = on_target(target, kernel), torch.randn(36, 36, dtype=torch.float64)

    def ours(x, s, w, y):
        if what in ("u", "root"):
            return target(se.ksd_squared if what == "u" else se.ksd, x, s, kernel, weights=w)
        if what == "witness":
            return (target(se.witness, x, s, kernel, at=y) * upstream[:, :3]).sum()
        if what == "gram":
            return (target(se.stein_gram, x, s, kernel, y=y, score_y=-y) * upstream).sum()
        return target(se.stein_matvec, x, s, w, kernel) @ upstream[0]

    def theirs(x, s, w, y):
        if what == "witness":
            return (sum(matrix_oracle.witness_terms(kernel, x, s, y)).mean(1) * upstream[:, :3]).sum()
        if what == "gram":
            return (matrix_oracle.gram(kernel, x, s, y, -y) * upstream).sum()
        u, pairs = matrix_oracle.gram(kernel, x, s), torch.outer(w, w) * (1 - torch.eye(36) * (what == "u"))
        if what == "matvec":
            return upstream[0] @ u @ w
        value = (u * pairs).sum() / pairs.sum()
        return value if what == "u" else value.sqrt()

    leaves = [value.clone().requires_grad_() for value in (x, s, torch.rand(36).double(), torch.randn_like(x))]
    got, expected = (torch.autograd.grad(loss(*leaves), leaves, materialize_grads=True) for loss in (ours, theirs))
    torch.testing.assert_close(got, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("function", [se.ksd, se.witness, se.stein_gram])
@pytest.mark.parametrize("n", [9, 40], ids=["by differences", "by products"])
def test_a_kernels_own_tensors_get_gradients(function, n):
    x, s = oracle.sample(n, 3)

    def loss(h, raw, amount, covariance):
        rate = raw.exp()  # not a leaf
        radial = se.Radial(lambda r: (1 + r) ** -rate, h)
        inner = se.Tilted(se.IMQ(h) + amount * radial + se.Linear(h), lambda x: bump(rate * x))
        return function(x, s, se.Whitened(inner.resolved(x), covariance=covariance + covariance.T)).sum()

    values = [torch.tensor(value, dtype=torch.float64) for value in (1.5, -0.4, 0.7)] + [COVARIANCE.clone()]
    assert torch.autograd.gradcheck(loss, [value.requires_grad_() for value in values], fast_mode=True)


@every_composite
def test_thinning_is_greedy(target, dtype, name):
    x, s, kernel, u = problem(name, dtype)
    objective = u.diagonal().clone()
    for index in on_target(target, kernel)(se.thin, x.repeat(2, 1), s.repeat(2, 1), 12, kernel).tolist():
        assert index == objective.argmin()
        objective += 2 * u[:, index]


@every_composite
def test_weights_are_optimal(name):
    x, s, _, u = problem(name)
    w = se.stein_weights(x, s, COMPOSITES[name])
    assert w.min() >= 0
    assert w.sum() == pytest.approx(1)
    assert w @ u @ w - (u @ w).min() < 1e-4 * u.diagonal().mean()


@every_composite
def test_batches(device, name):
    x, w = torch.randn(2, 2, 40, 3, dtype=torch.float64, device=device), torch.rand(40, device=device)
    x[0] *= torch.tensor([1.0, 3.0, 0.2], device=device)
    each = torch.stack([se.ksd(one, torch.neg, COMPOSITES[name], weights=w) for one in x.flatten(0, 1)]).view(2, 2)
    torch.testing.assert_close(se.ksd(x, torch.neg, COMPOSITES[name], weights=w), each)
    torch.testing.assert_close(se.ksd(x, torch.neg, COMPOSITES[name].resolved(x), weights=w), each)


@every_composite
@pytest.mark.parametrize("test", [name for name, entry in SCORE_TESTS.items() if entry.takes("kernel")])
def test_every_test_takes_it(device, test, name):
    entry, x = SCORE_TESTS[test], torch.randn(400, 3, device=device)
    options = entry.options(n_resamples=199)
    wrong, right = (entry.run(x, shift - x, COMPOSITES[name], **options) for shift in (2, 0))
    assert wrong.reject
    assert right.pvalue > wrong.pvalue
    assert "median" not in repr(pickle.loads(pickle.dumps(wrong)).kernel)


@every_composite
def test_the_linear_and_fssd_statistics(name):
    x, s, kernel, u = problem(name)
    assert se.linear_ksd_test(x, s, kernel).statistic == pytest.approx(u.diagonal(35).mean().item())
    if "Whitened" not in repr(kernel):  # whose features stay in its own units
        tau = sum(matrix_oracle.witness_terms(kernel, x, s, x[:2] + 1)).detach().transpose(0, 1).flatten(1) / 6**0.5
        expected = (tau @ tau.T).fill_diagonal_(0).sum().item() / 69
        assert se.fssd_test(x, s, kernel, locations=x[:2] + 1).statistic == pytest.approx(expected)


@every_composite
def test_equal_signs_tie_with_the_statistic(name):
    x = torch.randn(4, 3)
    result = se.ksd_test(x, 30 - x, COMPOSITES[name], n_resamples=999, alpha=0.5)
    assert (result.null_distribution == result.statistic).sum() > 80


@every_composite
@pytest.mark.parametrize("method", [se.svgd, se.ksd_descent])
def test_particles_move_towards_the_model(name, method):
    x = torch.randn(30, 3, dtype=torch.float64)
    moved, kernel = method(x, lambda x: 1 - x, COMPOSITES[name], steps=10), COMPOSITES[name].resolved(x)
    assert se.ksd(moved, 1 - moved, kernel) < se.ksd(x, 1 - x, kernel)


@pytest.mark.filterwarnings("ignore:`torch.jit.script")
@pytest.mark.parametrize("name", ["whitened", "tilted", "sum", "linear"])
@pytest.mark.exhaustive
def test_transforms(name):
    def loss(x):
        return se.ksd(x, 0.3 - x, COMPOSITES[name])

    xs = torch.randn(2, 40, 3, dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.grad(loss(xs).sum(), xs)[0], loss(xs)
    torch.testing.assert_close(torch.vmap(torch.func.grad_and_value(loss))(xs), expected)
    compiled = torch.compile(loss, fullgraph=torch.__version__ >= "2.13", backend="aot_eager")
    torch.testing.assert_close((torch.autograd.grad(compiled(xs).sum(), xs)[0], compiled(xs)), expected)


@every_composite
def test_modes_do_not_change_the_value(name):
    x, s, kernel, _ = problem(name, torch.float32)
    expected = se.ksd(x, s, kernel)
    with torch.inference_mode():
        assert se.ksd(x.clone(), s.clone(), kernel) == expected
    with torch.autocast("cpu"):
        assert se.ksd(x, s, kernel) == expected


@pytest.mark.large
@pytest.mark.native
@pytest.mark.parametrize(
    "kernel", [se.Whitened(), COMPOSITES["nested"], se.Linear()], ids=["whitened", "nested", "linear"]
)
def test_the_same_bits_at_any_thread_count(target, threads, kernel):
    x, s = oracle.sample(1500, 70)
    x = x.cumsum(1)

    def results(count):
        threads(count)
        return target(se.ksd, x, s, kernel), target(se.witness, x, s, kernel, at=x[:9])

    assert all(torch.equal(a, b) for a, b in zip(results(1), results(5), strict=True))


@recorded("bounded_tilted_*")
def test_a_tilt_agrees_with_robust_kernel_test(target, case):
    kernel = se.Tilted(se.IMQ(case.bandwidth), lambda x: 1 - x.square().sum(1) / case.radius**2)
    for statistic in "uv":
        got = target(se.ksd_squared, case.X, case.S, kernel, statistic=statistic)
        assert_matches(got, case.expected[f"{statistic}stat"])


def test_arithmetic():
    first, second, (x, s) = se.RBF(1.0), se.IMQ(), oracle.sample(20, 2)
    kernel = sum([np.float64(2) * first, second * 3, first]).with_bandwidth(2.0)
    assert repr(kernel) == "2 * RBF(bandwidth=2) + 3 * IMQ(bandwidth=2, c=1, beta=-0.5) + RBF(bandwidth=2)"
    torch.testing.assert_close(se.ksd(x, s, kernel), se.ksd(x, s, 3 * (se.RBF(2.0) + se.IMQ(2.0))))
    with pytest.raises(AttributeError):
        kernel.kernels = ()


X = torch.randn(12, 2, generator=torch.Generator().manual_seed(0))
ERRORS = {
    "multiple must be positive": lambda: -1 * se.RBF(),
    "multiple must be positive, not 0": lambda: torch.tensor(0.0) * se.RBF(),
    "cannot be multiplied by each other": lambda: se.RBF() * se.IMQ(),
    "unsupported operand": lambda: se.RBF() + 1,
    "kernel must be an instance": lambda: se.Whitened(se.RBF),
    "Radial takes a formula": lambda: se.ksd(X, -X, type("Mine", (se.Kernel,), {})(1.0)),
    "weight must be a function": lambda: se.Tilted(se.RBF(), X[:, 0]),
    "weight must be positive, but is -1 in row 0": lambda: se.ksd(X, -X, se.Tilted(None, lambda x: 0 * x[:, 0] - 1)),
    r"weight must return a tensor of shape \(12,\)": lambda: se.ksd(X, -X, se.Tilted(None, torch.exp)),
    "weight must be computed from x": lambda: se.ksd(X, -X, se.Tilted(None, lambda x: bump(x.detach()))),
    "c must not be negative": lambda: se.Linear(c=-1),
    "centre must be a point or 'mean'": lambda: se.Linear(centre="median"),
    r"centre has shape \(3,\)": lambda: se.ksd(X, -X, se.Linear(centre=[0, 0, 0])),
    "bandwidth must be positive": lambda: se.ksd(X, -X, se.Linear(torch.tensor(-1.0))),
    "weights must not be negative": lambda: se.ksd(X, -X, se.Linear(), weights=-X[:, 0].abs()),
    "U-statistic needs at least 2": lambda: se.ksd_squared(X[:1], X[:1], se.Linear(1.0)),
    "v has 5 rows": lambda: se.stein_matvec(X, -X, X[:5], se.Linear()),
    "overflows torch.float32": lambda: se.ksd_squared(X, 1e30 * X, se.Linear()),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        ERRORS[message]()


@every_composite
def test_the_first_bad_row_is_named(name):
    x, s, _, _ = problem(name)
    bad = x.index_fill(0, torch.tensor([7, 9]), torch.inf)
    for arguments, options, what in ((bad, s), {}, "x"), ((x, bad), {}, "score"), ((x, s), {"at": bad}, "at"):
        with pytest.raises(ValueError, match=f"^{what} must be finite, but has an infinite value in row 7$"):
            se.witness(*arguments, COMPOSITES[name], **options)
