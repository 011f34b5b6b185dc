"""The compact routine: that it is right where it runs, and declines where it might not be."""

from functools import partial

import oracle
import pytest
import torch
from cases import assert_gradients, assert_witness, every_kernel, gradients, kernel_arguments, make_kernel

import stein_ext as se
from stein_ext._backends import compact, self_check

pytestmark = pytest.mark.native


def is_cuda(target):
    return target.name in ("cuda", "emulator")


@pytest.fixture
def served(monkeypatch, target):
    """The goals that it took on."""
    routine = compact.GpuCompact if is_cuda(target) else compact.CpuCompact
    goals, run = [], routine.run

    def watched(self, task, progress):
        result = run(self, task, progress)
        goals.extend(
            [] if result is None or (is_cuda(target) and len(task.x[0]) == self_check._POINTS) else [task.goal]
        )
        return result

    monkeypatch.setattr(routine, "run", watched)
    return goals


def results(target, kernel, x, s, statistic):
    """The value from each of its three passes, and then the gradients and the witness."""
    leaves = x.clone().requires_grad_(), s.clone().requires_grad_()
    function = se.ksd if statistic == "root" else partial(se.ksd_squared, statistic=statistic)
    alone, in_both = target(function, x, s, kernel), target(function, *leaves, kernel)
    gradients = torch.autograd.grad(-3 * in_both, leaves)
    in_scores = target(function, x, leaves[1], kernel)
    values = torch.stack([alone, in_both, in_scores]).detach()
    return values, *gradients, *torch.autograd.grad(in_scores, leaves[1]), target(se.witness, x, s, kernel)


def every_goal(target, statistic="u"):
    """Those of `results`. A GPU takes the gradients in the backward pass."""
    if not is_cuda(target):
        return ["value", "gradient", "scores", "witness"]
    return ["value", "value", "gradient", "value", "gradient" if statistic == "root" else "witness", "witness"]


def assert_right(target, kernel, x, s, statistic):
    """Against the twin in float64, which the oracle holds elsewhere."""
    twin = type(target)("torch", "cpu", "torch")
    (values, *fields), (_, *expected) = (
        results(*each, statistic) for each in [(target, kernel, x, s), (twin, kernel, x.double(), s.double())]
    )
    u, n = se.stein_gram(x.double(), s.double(), kernel, backend="torch"), len(x)
    weights = (1 - torch.eye(n).double()) / (n * (n - 1)) if statistic == "u" else 1 / n**2
    for value in values:
        oracle.assert_sum(value.double() ** (2 if statistic == "root" else 1), u, weights, x.dtype)
    for got, wanted in zip(fields, expected, strict=True):
        oracle.assert_dense(got, wanted)


@every_kernel
@pytest.mark.parametrize(
    ("n", "d", "statistic"),
    [(16, 1, "v"), (67, 3, "u"), (50, 16, "root"), (131, 47, "v"), (19, 1100, "u"), (53, 261, "root")],
)
def test_one_block(target, served, dtype, name, n, d, statistic):
    assert_right(target, oracle.KERNELS[name](2.5 * d**0.5), *oracle.sample(n, d, dtype), statistic)
    assert served == every_goal(target, statistic)


@pytest.mark.parametrize("name", ["rbf", "imq", "matern"])
@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.parametrize(("n", "d", "statistic"), [(61, 3, "u"), (110, 21, "root"), (27, 259, "v")])
def test_a_preconditioner_that_undoes_bad_scales(target, served, dtype, name, axes, n, d, statistic):
    if is_cuda(target):
        pytest.skip("a GPU leaves a preconditioner to the tiles")
    (x, s), scales = oracle.sample(n, d), torch.logspace(-3, 2, d).double()
    root = scales[:, None] * torch.linalg.cholesky(
        0.999 * (axes - 1) + (1 - 0.999 * (axes - 1)) * torch.eye(d).double()
    )
    x, s = (x @ root.T + 5 * scales).to(dtype), (s @ root.inverse()).to(dtype)
    kernel = oracle.KERNELS[name](2.5 * d**0.5, preconditioner=root @ root.T if axes == 2 else scales**2)
    assert_right(target, kernel, x, s, statistic)
    assert_witness(target, kernel, x, s, x.flip(0)[:21])
    assert served == [*every_goal(target), "witness"]


def test_a_preconditioner_that_numpy_changes_is_factorised_again(target):
    (x, s), diagonal = oracle.sample(20, 3), torch.ones(3).double()
    kernel = se.IMQ(3.0, preconditioner=diagonal)
    target(se.ksd, x, s, kernel)
    kernel.preconditioner.numpy()[0] = 4
    assert target(se.ksd, x, s, kernel) == target(se.ksd, x, s, se.IMQ(3.0, preconditioner=[4.0, 1.0, 1.0]))


@pytest.mark.parametrize("name", ["rbf", "imq"])
@pytest.mark.parametrize("form", ["plain", "diagonal", "dense"])
@pytest.mark.parametrize("d", [1, 2, 7])
def test_heavy_tails_leave_the_bulk_to_the_products(target, served, name, form, d):
    x, s = oracle.sample(300, d)
    x[::37], x[1] = 25 * x[::37], 25 * x[0] + 1e-3
    assert_right(target, make_kernel(name, form, d).with_bandwidth(2.5 * d**0.5), x.float(), s.float(), "u")
    assert served == ([] if is_cuda(target) and form != "plain" else every_goal(target))


@pytest.mark.parametrize("name", ["rbf", "imq"])
@pytest.mark.parametrize("case", ["narrow", "far modes"])
def test_many_spread_points_are_served_unless_many_pairs_need_differences(target, served, name, case):
    if is_cuda(target):
        pytest.skip("a GPU takes every pair by differences")
    x, s = oracle.sample(500, 4, torch.float32)
    x[250:] += 100 * (case == "far modes")
    assert_right(target, oracle.KERNELS[name](0.8), x, s, "u")
    assert served == (every_goal(target) if case == "narrow" else [])


@every_kernel
@pytest.mark.parametrize("form", ["diagonal", "dense"])
@pytest.mark.parametrize("spread", [0, 1e-9, 1])
@pytest.mark.parametrize(("n", "d"), [(40, 3), (30, 270)])
def test_a_far_mode_with_a_preconditioner(target, served, dtype, name, form, spread, n, d):
    if is_cuda(target):
        pytest.skip("a GPU leaves a preconditioner to the tiles")
    (x, s), kernel = oracle.sample(n, d), make_kernel(name, form, d).with_bandwidth(3 * d**0.5)
    x[1::9] = 30 + spread * x[1::9]
    x, s = x.to(dtype), s.to(dtype)
    assert_right(target, kernel, x, s, "u")
    is_unresolved = form == "dense" and dtype == torch.float64 and spread == 1e-9
    assert ("gradient" in served) != is_unresolved


@pytest.mark.large
@pytest.mark.parametrize("name", ["rbf", "imq"])
def test_many_blocks_and_the_same_bits_at_any_thread_count(target, served, threads, name):
    (x, s), kernel = oracle.sample(801, 9, torch.float32), oracle.KERNELS[name](4.0)
    assert_right(target, kernel, x, s, "u")
    assert served == every_goal(target)
    for n, d in [(2400, 6), (30, 3000), *[(3100, 2), (200, 257)] * (not is_cuda(target))]:
        sample = oracle.sample(n, d, torch.float32)
        both = []
        for count in 1, 5:
            threads(count)
            both.append(results(target, kernel.with_bandwidth("median"), *sample, "v"))
        assert all(torch.equal(a, b) for a, b in zip(*both, strict=True))


@every_kernel
@pytest.mark.parametrize("case", ["shifted", "repeats", "tight modes", "faint scores", "far modes", "burn-in", "tiny"])
def test_hard_data(target, dtype, name, case):
    (x, s), side = oracle.sample(90, 8), torch.randn(90, 1).sign()
    x, s, h = {
        "shifted": (x + 1e4, s, 4.0),
        "repeats": (x[:6].repeat(15, 1), s, 4.0),
        "tight modes": (1e-3 * x + 1.5 * side, s, 4.0),
        "faint scores": (x, 1e-6 * s, 4.0),
        "far modes": (x + 1e4 * side, s, 4.0),
        "burn-in": (torch.cat([300 * x[:4], x[4:]]), s, 4.0),
        "tiny": (1e-9 * x, 1e9 * s, 4e-9),
    }[case]
    assert_right(target, oracle.KERNELS[name](h), x.to(dtype), s.to(dtype), "u")


@every_kernel
@pytest.mark.parametrize("case", ["wild rows", "far modes", "tight modes", "narrow", "repeats"])
@pytest.mark.parametrize(("n", "d"), [(40, 3), (110, 71), (30, 270)])
def test_spread_samples_are_served_pair_by_pair(target, served, dtype, name, case, n, d):
    (x, s), side, h = oracle.sample(n, d), torch.randn(n, 1).sign(), (2 * d) ** 0.5
    x, h = {
        "wild rows": (torch.cat([x[:-3], 30 * x[:1], 30 * x[:1] + x[1:3]]), h),
        "far modes": (x + 1e3 * side, h),
        "tight modes": (1e-4 * x + 3 * side, h),
        "narrow": (x, h / 4),
        "repeats": (x[:10].repeat(n // 10, 1), h / 5),
    }[case]
    x, s, kernel = x.to(dtype), s.to(dtype), oracle.KERNELS[name](h)
    assert_right(target, kernel, x, s, "u")
    assert_witness(target, kernel, x, s, x.flip(0)[:21])
    assert served == [*every_goal(target), "witness"]


@pytest.mark.parametrize("form", ["plain", "diagonal"])
@pytest.mark.parametrize(("d", "jitter"), [(20, 0), (20, 1e-4), (300, 0)])
def test_materns_gradient_on_copies(target, form, d, jitter):
    x = (oracle.sample(32, d)[0].repeat(2, 1) + jitter * torch.randn(64, d)).float()
    assert_right(target, make_kernel("matern", form, d).with_bandwidth(1.4 * d**0.5), x, -x, "u")


@pytest.mark.parametrize("name", ["rbf", "imq"])
@pytest.mark.parametrize("spread", [1e-5, 1e-2, 3e-2])
def test_points_that_all_but_coincide(target, name, spread):
    x = 1 + spread * torch.randn(64, 3)
    assert_right(target, oracle.KERNELS[name](1.0), x, -x, "u")


@pytest.mark.parametrize("name", ["rbf", "imq"])
def test_a_clump_that_holds_all_the_large_scores(target, name):
    x = 0.01 * torch.randn(40, 7) + 40 * (torch.arange(40) % 4 == 1)[:, None]
    assert_right(target, oracle.KERNELS[name](100.0), x, -x, "u")


def test_weights_on_a_few_close_rows_and_denormal_ones(target):
    (x, s), kernel = oracle.sample(40, 7, torch.float32), se.IMQ(4.0)
    w = torch.full((40,), 1e-6).double()
    x[[1, 2, 3, 5, 6]], w[[1, 2, 3, 5, 6]] = 1 + 0.05 * x[:5], 1
    pairs = torch.outer(w, w).fill_diagonal_(0)
    assert_gradients(
        partial(target, se.ksd_squared, kernel=kernel, weights=w),
        lambda x, s: (oracle.radial_gram(kernel, x, s) * pairs).sum() / pairs.sum(),
        x,
        1e-3 * s,
    )
    w = 1 + 2 * (torch.arange(40) < 8).double()
    torch.testing.assert_close(*(target(se.ksd, x, s, kernel, weights=scale * w) for scale in (1e-308, 1)))


@pytest.mark.parametrize("statistic", ["u", "v"])
@pytest.mark.parametrize(("n", "d", "wild"), [(40, 3, 1), (70, 20, 30), (400, 6, 30), (22, 260, 30)])
@pytest.mark.parametrize("name", ["rbf", "imq"])
def test_weights(target, served, dtype, name, n, d, wild, statistic):
    if is_cuda(target):
        pytest.skip("a GPU leaves weights to the tiles")
    (x, s), kernel, w = oracle.sample(n, d, dtype), make_kernel(name, "plain", d), 7 * torch.rand(n).double()
    x[-1], x[0], w[3] = wild * x[0] + 0.1, wild * x[0], 0
    pairs = torch.outer(w, w) * (1 - torch.eye(n) * (statistic == "u"))
    ours = partial(target, se.ksd_squared, kernel=kernel, statistic=statistic, weights=w)
    oracle.assert_sum(ours(x, s), oracle.gram(kernel, x, s), pairs / pairs.sum(), dtype)
    assert_gradients(ours, lambda x, s: (oracle.radial_gram(kernel, x, s) * pairs).sum() / pairs.sum(), x, s)
    terms = [term.detach() * w[:, None] for term in oracle.witness_terms(kernel, x, s, x[:350])]
    arguments = x[None], s[None], x[None, :350], *kernel_arguments(kernel, x, "native"), "native", False, w[None]
    oracle.assert_dense(torch.ops.stein_ext.witness(*arguments)[0], sum(terms).mean(1), sum(map(abs, terms)).mean(1))
    assert served == ["value", "gradient", "witness"]


@every_kernel
@pytest.mark.parametrize("form", ["plain", "diagonal"])
@pytest.mark.parametrize(("few", "many", "d", "columns"), [(1, 1, 1, 1), (3, 333, 7, 5), (8, 1030, 70, 1)])
def test_a_few_rows_against_many(target, served, threads, dtype, name, form, few, many, d, columns):
    if is_cuda(target):
        pytest.skip("a GPU leaves matrices to the tiles")
    (x, s), kernel = oracle.sample(many, d, dtype), make_kernel(name, form, d)
    x = x + 1e3
    some = x[:few] + 0.01 * torch.arange(few)[:, None], s[:few].flip(1)
    for rows, (y, t) in (some, (x, s)), ((x, s), some):
        u, v = oracle.gram(kernel, *rows, y, t), torch.randn(len(y), columns, dtype=dtype).squeeze(1)
        oracle.assert_dense(target(se.stein_gram, *rows, kernel, y=y, score_y=t), u)
        products = []
        for count in 1, 3:
            threads(count)
            products.append(target(se.stein_matvec, *rows, v, kernel, y=y, score_y=t))
        assert torch.equal(*products)
        oracle.assert_dense(products[0], u @ v.double(), u.abs() @ v.double().abs())
    assert served == ["gram", "matvec", "matvec"] * 2


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["x", "score", "y", "score_y", "v"])
@pytest.mark.parametrize("sizes", [(2, 50), (50, 2)])
def test_a_few_rows_name_what_is_not_finite(name, bad, sizes):
    arrays = dict(zip(["x", "score", "y", "score_y"], [a for n in sizes for a in oracle.sample(n, 3)], strict=True))
    arrays["v"] = torch.ones(sizes[1], 1).double()
    arrays[name][1, 0] = bad
    with pytest.raises(ValueError, match=f"^{name} must be finite.* row 1"):
        se.stein_matvec(kernel=se.RBF(1.0), **arrays)


def test_gradients_that_came_with_the_value_serve_every_backward_pass():
    x, s = (each.requires_grad_() for each in oracle.sample(30, 3, torch.float32))
    value, expected = (se.ksd(x.detach(), 100 * s, se.IMQ(3.0), backend=backend) for backend in ("native", "torch"))
    pull = partial(torch.autograd.grad, inputs=s, retain_graph=True)
    pull(value)[0].zero_()
    for options in {}, {"create_graph": True}, {"grad_outputs": torch.tensor([2.0, -7.0]), "is_grads_batched": True}:
        oracle.assert_dense(pull(value, **options)[0].detach(), pull(expected, **options)[0].detach().double())
    with pytest.raises(ValueError, match="upstream gradient must be finite"):
        pull(value, grad_outputs=torch.tensor(torch.nan))
    with torch.no_grad():
        x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pull(value)


def test_bad_input_and_overflows_get_the_usual_errors(target, served):
    x, s = oracle.sample(40, 3, torch.float32)
    for function in se.ksd, se.witness:
        with pytest.raises(ValueError, match="score must be finite, but has a NaN in row 7"):
            target(function, x, s.index_fill(0, torch.tensor(7), torch.nan), se.RBF(3.0))
    with pytest.raises(se.ResultOverflowError):
        target(se.ksd_squared, x, 1e25 * s, se.RBF(3.0))
    assert not served or is_cuda(target)  # whose verdict comes later


@pytest.mark.parametrize(("n", "m", "d"), [(20, 1, 3), (45, 75, 40), (17, 33, 9000)])
def test_a_batch_and_the_witness_elsewhere(target, dtype, n, m, d):
    (x, s), at = (value.view(2, n, d) for value in oracle.sample(2 * n, d, dtype)), torch.randn(m, d, dtype=dtype)
    h = torch.tensor([1.0, 3.0], dtype=dtype) * d**0.5
    for i, (got, expected) in enumerate(
        zip(
            *(
                gradients(lambda x, s, t=t: t(se.ksd, x, s, se.IMQ(h)) @ h, x, s)
                for t in (target, type(target)("torch", "cpu", "torch"))
            ),
            strict=True,
        )
    ):
        oracle.assert_dense(got, expected)
        kernel = se.IMQ(h[i].item())
        oracle.assert_dense(
            target(se.witness, x[i], s[i], kernel, at=at), se.witness(x[i], s[i], kernel, at=at, backend="torch")
        )


@pytest.mark.large
@pytest.mark.exhaustive
def test_a_long_call_takes_turns_and_agrees_with_the_tiles(target, served, capsys):
    if is_cuda(target):
        pytest.skip("a GPU leaves long calls to the tiles")
    x, s = oracle.sample(5000, 30)

    def gradient(h, **options):
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(target(se.ksd, leaf, s, se.IMQ(h), **options), leaf)[0]

    oracle.assert_dense(gradient(8.0, progress=True), gradient(torch.tensor(8.0, requires_grad=True)))
    assert served == ["gradient"]
    assert "KSD gradient: 100%" in capsys.readouterr().err
