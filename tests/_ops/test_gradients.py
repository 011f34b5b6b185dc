"""The witness, and every gradient, against autograd on the oracle."""

import oracle
import pytest
import torch
from cases import assert_gradients, assert_witness, every_kernel, every_layout, every_metric, gradients, make_kernel

import stein_ext as se
from stein_ext._backends import launcher
from stein_ext._ops import pullbacks


def assert_statistic_gradients(target, kernel, x, s, statistic="u"):
    def ours(x, s, w, h):
        if statistic == "root":
            return target(se.ksd, x, s, kernel.with_bandwidth(h), weights=w)
        return target(se.ksd_squared, x, s, kernel.with_bandwidth(h), weights=w, statistic=statistic)

    def theirs(x, s, w, h):
        pairs = torch.outer(w, w) * (1 - torch.eye(len(w)) * (statistic == "u"))
        value = (pairs * oracle.radial_gram(kernel.with_bandwidth(h), x, s)).sum() / pairs.sum()
        return value.sqrt() if statistic == "root" else value

    w = torch.rand(len(x), dtype=x.dtype).index_fill_(0, torch.tensor(1), 0)
    assert_gradients(ours, theirs, x, s, w, torch.tensor(kernel.bandwidth, dtype=x.dtype))


@every_kernel
@every_metric
def test_witness_and_statistic(target, dtype, name, metric):
    (x, s), kernel = oracle.sample(67, 3, dtype), make_kernel(name, metric, 3)
    x[5] = x[4]
    assert_witness(target, kernel, x, s, torch.cat([x[:9], torch.randn(32, 3, dtype=dtype)]))
    assert_statistic_gradients(target, kernel, x, s)


@pytest.mark.parametrize("statistic", ["v", "root"])
@every_layout
def test_statistics_with_the_diagonal(target, dtype, name, metric, statistic):
    assert_statistic_gradients(target, make_kernel(name, metric, 2), *oracle.sample(35, 2, dtype), statistic)


@pytest.mark.parametrize(("n", "d"), [(3, 1), (101, 7), (50, 18), (35, 270)])
def test_ragged_shapes(target, dtype, n, d):
    (x, s), kernel = oracle.sample(n, d, dtype), make_kernel("imq", "plain", d)
    assert_witness(target, kernel, x, s, x)
    assert_statistic_gradients(target, kernel, x, s, "v")


@pytest.mark.parametrize("square", [True, False])
@pytest.mark.parametrize("what", ["gram", "matvec", "witness"])
@every_layout
def test_matrices_and_the_witness(target, dtype, name, metric, what, square):
    (x, s), (y, t), kernel = oracle.sample(37, 3, dtype), oracle.sample(51, 3, dtype), make_kernel(name, metric, 3)
    m = len(x if square else y)
    upstream = torch.randn({"gram": (37, m), "matvec": (37, 2), "witness": (m, 3)}[what], dtype=dtype)
    given = {"x": x, "s": s, "h": torch.tensor(kernel.bandwidth, dtype=dtype)}
    given |= {} if square else {"y": y} if what == "witness" else {"y": y, "t": t}
    given |= {"v": torch.randn(m, 2, dtype=dtype)} if what == "matvec" else {}

    def ours(x, s, h, y=None, t=None, v=None):
        if what == "witness":
            return target(se.witness, x, s, kernel.with_bandwidth(h), at=y)
        if what == "gram":
            return target(se.stein_gram, x, s, kernel.with_bandwidth(h), y=y, score_y=t)
        return target(se.stein_matvec, x, s, v, kernel.with_bandwidth(h), y=y, score_y=t)

    def theirs(x, s, h, y=None, t=None, v=None):
        if what == "witness":
            return sum(oracle.witness_terms(kernel.with_bandwidth(h), x, s, x if y is None else y)).mean(1)
        u = oracle.radial_gram(kernel.with_bandwidth(h), x, s, y, t)
        return u if v is None else u @ v

    def loss(function):
        return lambda *values: (function(**dict(zip(given, values, strict=True))) * upstream).sum()

    assert_gradients(loss(ours), loss(theirs), *given.values())


@pytest.mark.parametrize("case", ["shifted", "far modes", "tight modes", "narrow", "tiny units"])
@every_layout
def test_hard_cases(target, dtype, name, metric, case):
    x, s = oracle.sample(60, 3)
    side = torch.randn(60, 1).sign()
    x, s, bandwidth = {
        "shifted": (x + 1e4, s, 1.0),
        "far modes": (x + 1e4 * side, s, 1.0),
        "tight modes": (x * 1e-3 + 3 * side, s * 1e3, 1.0),
        "narrow": (x, s, 0.1),
        "tiny units": (x * 1e-9, s * 1e9, 1e-9),
    }[case]
    x, s, kernel = x.to(dtype), s.to(dtype), make_kernel(name, metric, 3).with_bandwidth(bandwidth)
    assert_witness(target, kernel, x, s, x)
    assert_gradients(
        lambda x, s: target(se.ksd_squared, x, s, kernel),
        lambda x, s: (oracle.radial_gram(kernel, x, s) * (1 - torch.eye(60))).sum() / (60 * 59),
        x,
        s,
    )


@pytest.mark.large
@pytest.mark.exhaustive
def test_work_cut_into_many_launches_and_blocks(target, monkeypatch):
    monkeypatch.setattr(launcher, "_CPU_THREAD_WORK", 3e7)
    monkeypatch.setattr(launcher, "_GPU_WORK", 3e8)
    monkeypatch.setattr(pullbacks, "_BLOCK_VALUES", 2**15)
    (x, s), kernel, v = oracle.sample(1100, 2), se.IMQ(1.0), torch.randn(1100, dtype=torch.float64)
    assert_witness(target, kernel, x, s, x)
    assert_statistic_gradients(target, kernel, x, s)
    assert_gradients(
        lambda x, s: target(se.stein_matvec, x, s, v, kernel).sum(),
        lambda x, s: (oracle.radial_gram(kernel, x, s) @ v).sum(),
        x,
        s,
    )


def test_a_batch_has_each_problems_gradient(target):
    x, s = (value.view(3, 40, 2) for value in oracle.sample(120, 2))
    h, factors = torch.tensor([0.5, 1, 2.0]).double(), torch.tensor([1, -2, 1e-30], dtype=torch.float64)
    together = gradients(lambda x, s, h: target(se.ksd, x, s, se.IMQ(h)) @ factors, x, s, h)
    for i in range(3):
        alone = gradients(lambda x, s, h: oracle.radial_gram(se.IMQ(h), x, s).mean().sqrt(), x[i], s[i], h[i])
        torch.testing.assert_close([value[i] / factors[i] for value in together], alone)


@every_kernel
def test_gradcheck_with_two_equal_points(device, name):
    x, s = (value.to(device) for value in oracle.sample(6, 2))
    x[1] = x[0]
    leaves = [value.requires_grad_() for value in (x, s, x.new_tensor(1.3))]
    for function in se.ksd, se.ksd_squared, se.stein_gram, se.witness:
        assert torch.autograd.gradcheck(lambda x, s, h, f=function: f(x, s, oracle.KERNELS[name](h)), leaves)


def test_through_a_models_parameters(target):
    model, x = se.GaussBernRBM.random(4, 3, dtype=torch.float64), torch.randn(40, 4, dtype=torch.float64)
    scores = model.b - x + 0.5 * torch.tanh(0.5 * x @ model.B + model.c) @ model.B.T
    expected = torch.autograd.grad(oracle.radial_gram(se.IMQ(2.0), x, scores).mean(), list(model.parameters()))
    got = torch.autograd.grad(target(se.ksd_squared, x, model, se.IMQ(2.0), statistic="v"), list(model.parameters()))
    torch.testing.assert_close([value.cpu() for value in got], expected)


def test_the_median_is_a_constant():
    x, s = oracle.sample(30, 2)
    fixed = se.IMQ(se.median_bandwidth(x).item())
    assert torch.equal(*(gradients(lambda x, k=k: se.ksd(x, s, k), x)[0] for k in (se.IMQ(), fixed)))


def test_tiny_upstream_gradients_do_not_underflow(target):
    x, s = oracle.sample(40, 2, torch.float32)
    for function in se.witness, se.stein_gram:
        full, tiny = (
            gradients(lambda x, c=c, f=function: c * target(f, x * 1e-6, s * 1e6, se.RBF(1e-6))[0].sum(), x)[0]
            for c in (1.0, 2.0**-125)
        )
        oracle.assert_dense(tiny * 2.0**125, full)


def test_a_gradient_that_overflows_raises():
    x, s = oracle.sample(40, 2, torch.float32)
    value = se.ksd_squared((x * 1e-15).requires_grad_(), s * 1e15, se.RBF(1e-15))
    with pytest.raises(se.ResultOverflowError):
        value.backward()


@pytest.mark.native
@pytest.mark.large
def test_the_same_bits_at_any_thread_count(target, threads):
    (x, s), kernel, results = oracle.sample(1500, 5, torch.float32), make_kernel("imq", "dense", 5), []
    for count in 1, 5:
        threads(count)
        results.append([target(se.witness, x, s, kernel), *gradients(lambda *v: target(se.ksd, *v, kernel), x, s)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("n", [2, 3])
@pytest.mark.parametrize("gap", [1e-1, 1e-3])
@pytest.mark.large
def test_a_few_nearly_equal_rows(target, n, gap):
    x, kernel = 1 + gap * torch.randn(n, 2), se.IMQ(1.0)

    def by_the_oracle(x, s):
        return (oracle.radial_gram(kernel, x, s) * (1 - torch.eye(n))).sum() / (n * (n - 1))

    assert_gradients(lambda x, s: target(se.ksd_squared, x, s, kernel), by_the_oracle, x, 0.3 - x)
