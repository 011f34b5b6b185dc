"""`torch.ops.stein_ext.*`, called directly, and under torch's transforms."""

import pytest
import torch
from torch.autograd import forward_ad

import stein_ext as se
from stein_ext._backends import loader

OPS = torch.ops.stein_ext
NAMES = ["discrepancy", "cumulative_ksd", "quadratic_forms", "row_sums", "stein_gram", "stein_terms", "stein_matvec"]
NAMES += ["median_bandwidth", "rbm_score", "witness", "thin", "discrepancy_backward", "matrix_backward"]
NAMES += ["witness_backward", "block_sums", "fourier_sums", "kernel_matvec"]
DIFFERENTIABLE = ["discrepancy", "stein_gram", "stein_matvec", "witness", "rbm_score", "fourier_sums", "kernel_matvec"]
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script")


def arguments_for(name, device):
    def normal(*shape):
        return torch.randn(shape, dtype=torch.float64, device=device)

    x, y = (normal(2, 40, 3), normal(2, 40, 3)), (normal(2, 7, 3), normal(2, 7, 3))
    kernel = normal(2).exp(), normal(3).exp(), "imq", 1.0, -0.5
    return {
        "discrepancy": [*x, normal(2, 40).exp(), *kernel, "u"],
        "cumulative_ksd": [*x, *kernel],
        "quadratic_forms": [(normal(2, 5) * 1e8).int(), *x, *kernel],
        "stein_gram": [*x, *y, *kernel],
        "stein_terms": [*x, *y, *kernel],
        "stein_matvec": [normal(2, 7, 4), *x, *y, *kernel],
        "kernel_matvec": [normal(2, 7, 4), x[0], y[0], *kernel],
        "row_sums": [*x, normal(2, 40).exp(), *kernel],
        "block_sums": [*x, normal(2, 40).exp(), [3, 33, 40], *kernel],
        "witness": [*x, y[0], *kernel],
        "fourier_sums": [*x, y[0]],
        "thin": [*x, 4, *kernel],
        "discrepancy_backward": [normal(2), *x, normal(2, 40).exp(), *kernel, "v"],
        "matrix_backward": [normal(2, 40, 4), normal(2, 7, 4), *x, *y, *kernel],
        "witness_backward": [normal(2, 7, 3), *x, y[0], *kernel, True],
        "median_bandwidth": [x[0], kernel[1], 1000],
        "rbm_score": [x[0], normal(2, 3, 4), normal(2, 3), normal(2, 4), 0.5],
    }[name]


def spoiled(tensor):
    yield from (tensor[None], tensor[0], tensor.short())
    for axis in range(tensor.ndim):
        yield from (tensor.narrow(axis, 0, size) for size in (0, tensor.shape[axis] - 1))
    yield tensor.float()


@pytest.mark.parametrize("name", NAMES)
def test_a_wrong_shape_raises_or_is_a_valid_problem(target, name):
    op, valid, refused = getattr(OPS, name), arguments_for(name, target.device), 0
    for index, value in enumerate(valid):
        for bad in spoiled(value) if isinstance(value, torch.Tensor) else ():
            arguments = [*valid[:index], bad, *valid[index + 1 :]]
            try:
                got = op(*arguments, backend=target.backend)
            except (ValueError, TypeError):
                refused += 1
            else:
                torch.testing.assert_close(got, op(*arguments, backend="torch"))
    assert refused >= 10


def is_batched(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point() and len(value) == 2


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch 2.16 reads it, and warns itself
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.exhaustive
def test_opcheck(device, name):
    arguments = [
        value.requires_grad_() if name in DIFFERENTIABLE and is_batched(value) else value
        for value in arguments_for(name, device)
    ]
    if name == "fourier_sums":
        arguments[2] = arguments[2].detach()
    assert set(torch.library.opcheck(getattr(OPS, name).default, tuple(arguments)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("everything", [False, True], ids=["one argument", "every tensor"])
@pytest.mark.parametrize("name", NAMES)
def test_vmap(name, everything):
    op, both = getattr(OPS, name), (arguments_for(name, "cpu"), arguments_for(name, "cpu"))
    mapped = [i for i, value in enumerate(both[0]) if isinstance(value, torch.Tensor) and (everything or i == 0)]

    def call(*values):
        return op(*(values[mapped.index(i)] if i in mapped else value for i, value in enumerate(both[0])))

    got = torch.vmap(call, -1)(*(torch.stack([each[i] for each in both], -1) for i in mapped))
    torch.testing.assert_close(got, torch.stack([call(*(each[i] for i in mapped)) for each in both]))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "thin"])
def test_derivatives_are_right_or_raise(name):
    op, arguments = getattr(OPS, name), arguments_for(name, "cpu")
    index = next(i for i, value in enumerate(arguments) if value.is_floating_point())
    point = arguments[index]

    def call(value):
        return op(*arguments[:index], value, *arguments[index + 1 :]).square().sum()

    if name in ("rbm_score", "kernel_matvec"):
        torch.testing.assert_close(
            torch.func.jvp(call, (point,), (point,))[1], (torch.func.grad(call)(point) * point).sum()
        )
    else:
        with forward_ad.dual_level(), pytest.raises(NotImplementedError):
            call(forward_ad.make_dual(point, point.clone()))
        with pytest.raises(NotImplementedError):
            torch.func.jvp(call, (point,), (point,))
    if name not in DIFFERENTIABLE:
        with pytest.raises(NotImplementedError, match="not differentiable"):
            torch.func.grad(call)(point)
        return
    leaf = point.clone().requires_grad_()
    assert torch.autograd.gradcheck(call, leaf, fast_mode=True)
    torch.testing.assert_close(torch.func.grad(call)(point), torch.autograd.grad(call(leaf), leaf)[0])


@pytest.mark.parametrize("function", [se.ksd, se.ksd_squared, se.stein_gram, se.witness])
def test_second_derivatives_in_the_points_raise(function):
    x = torch.randn(10, 2, requires_grad=True)

    def loss(x):
        return function(x, -x, se.RBF(1.0)).sum()

    with pytest.raises(NotImplementedError, match="not differentiable"):
        torch.autograd.grad(loss(x), x, create_graph=True)[0].sum().backward()
    with pytest.raises(NotImplementedError, match="not differentiable"):
        torch.func.grad(lambda x: torch.func.grad(loss)(x).sum())(x.detach())
    with pytest.raises(NotImplementedError):
        torch.func.hessian(loss)(x.detach())


def test_a_preconditioners_gradient_is_refused():
    x, scales = torch.randn(10, 2), torch.ones(2, requires_grad=True)
    with pytest.raises(NotImplementedError, match="not differentiable in preconditioner"):
        se.ksd(x, -x, se.IMQ(preconditioner=scales)).backward()


LOSSES = {
    "ksd": lambda x: se.ksd(x, 0.3 - x),
    "weighted": lambda x: se.ksd_squared(x, lambda x: -x, se.RBF(), weights=x[:, 0].exp()),
    "bandwidth": lambda x: se.ksd_squared(x, -x, se.IMQ(x.std(), beta=-0.3), statistic="v"),
    "log density": lambda x: se.ksd(x, se.score_from_log_prob(lambda x: -x.cosh().sum(-1)), se.Matern52(2.0)),
    "witness": lambda x: se.witness(x, -x).square().sum(),
    "gram": lambda x: se.stein_gram(x, -x, y=x[:5], score_y=x[:5]).square().sum(),
    "matvec": lambda x: se.stein_matvec(x, -x, x[:, 0]).sum(),
}


def value_and_gradient(loss, x):
    x = x.clone().requires_grad_()
    value = loss(x)
    return torch.autograd.grad(value, x)[0], value.detach()


@pytest.mark.parametrize("name", LOSSES)
def test_transforms(device, name):
    loss, xs = LOSSES[name], torch.randn(3, 40, 2, device=device)
    expected = [torch.stack(values) for values in zip(*(value_and_gradient(loss, x) for x in xs), strict=True)]
    torch.testing.assert_close(torch.vmap(torch.func.grad_and_value(loss))(xs), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(
        value_and_gradient(lambda xs: torch.vmap(loss)(xs).sum(), xs)[0], expected[0], rtol=1e-4, atol=1e-4
    )
    with torch.autocast(device):
        torch.testing.assert_close(value_and_gradient(loss, xs[0]), [each[0] for each in expected], rtol=0, atol=0)
    value_alone = loss(xs[0])  # one that comes with its gradient is summed in another order
    with torch.inference_mode():
        assert loss(xs[0].clone()) == value_alone
    if torch.__version__ < "2.7" and name in ("weighted", "log density"):
        pytest.skip("this torch cannot trace a score that is defined inside the compiled function")
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(value_and_gradient(compiled, xs[0]), [each[0] for each in expected])


@pytest.mark.filterwarnings("ignore:Skipping serialization")  # torch 2.6, about its own settings
@pytest.mark.exhaustive
def test_inductor_keeps_the_checks_and_the_models_gradient():
    model, x = se.GaussBernRBM.random(3, 2), torch.randn(50, 3)
    compiled = torch.compile(lambda x: se.ksd(x, model), fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x), model.B) for f in (compiled, lambda x: se.ksd(x, model))))
    x[7] = torch.nan
    with pytest.raises(ValueError, match="row 7"):
        compiled(x)


def test_an_op_without_a_derivative_still_compiles():
    model, x = se.GaussBernRBM.random(3, 2), torch.randn(50, 3)
    curve = torch.compile(lambda x: se.cumulative_ksd(x, model), fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(curve[-1], se.ksd(x, model))
    with pytest.raises(NotImplementedError, match="not differentiable"):
        curve.sum().backward()


def test_an_unknown_profile_raises_in_both_languages():
    x = torch.randn(1, 5, 2)
    with pytest.raises(ValueError, match=r"profile must be one of 'rbf', 'imq', .*, not 'cubic'"):
        OPS.discrepancy(x, x, None, torch.ones(1), None, "cubic", 1.0, -0.5, "u")
    module, _ = loader.native_module()
    points = module.Points(n=1, x=0, score=0, diagonal=0)
    numbers = "batch d is_double with_features beta gain stretch bandwidth centre precision whitener"
    fields = dict.fromkeys(numbers.split(), 0) | {"metric": module.Metric.identity, "owners": points, "sources": points}
    assert module.Problem(profile=module.Profile.imq, **fields).profile == module.Profile.imq
    with pytest.raises(ValueError, match="unknown profile"):
        module.Problem(profile=module.Profile(9), **fields)
