"""`torch.ops.stein_ext.*`, called directly."""

import pytest
import torch
from torch.autograd import forward_ad

import stein_ext  # noqa: F401 (registers the ops)

OPS = torch.ops.stein_ext
NAMES = ["discrepancy", "cumulative_ksd", "quadratic_forms", "stein_gram", "stein_terms", "stein_matvec"]
NAMES += ["median_bandwidth", "rbm_score"]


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


@pytest.mark.parametrize("name", NAMES)
def test_schemas_and_fake_shapes(device, name):
    checks = ("test_schema", "test_faketensor")
    outcome = torch.library.opcheck(getattr(OPS, name).default, tuple(arguments_for(name, device)), test_utils=checks)
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("name", NAMES)
def test_derivatives_are_never_dropped_silently(name):
    op, arguments = getattr(OPS, name), arguments_for(name, "cpu")
    index = next(i for i, value in enumerate(arguments) if value.is_floating_point())

    def call(value):
        return op(*arguments[:index], value, *arguments[index + 1 :])

    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        call(forward_ad.make_dual(arguments[index], arguments[index].clone()))
    if name != "rbm_score":
        with pytest.raises(NotImplementedError, match="not differentiable"):
            call(arguments[index].requires_grad_()).sum().backward()
