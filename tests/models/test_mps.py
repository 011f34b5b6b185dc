"""Apple's GPUs have no float64. A stand-in refuses it as they do, and refuses to mix with tensors on the CPU."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import stein_ext as se


class OnMps(torch.Tensor):
    is_mps, is_cpu = True, False

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        if function is torch.Tensor.cpu:
            return arguments[0].as_subclass(torch.Tensor)
        if any(type(each) is torch.Tensor and each.ndim for each in tree_leaves((arguments, options))):
            raise RuntimeError("Expected all tensors to be on the same device, but found mps:0 and cpu!")
        result = super().__torch_function__(function, types, arguments, options)
        with torch._C.DisableTorchFunctionSubclass():
            if any(isinstance(each, OnMps) and each.dtype == torch.float64 for each in tree_leaves(result)):
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return result


class WithMps(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.Tensor.to and isinstance(arguments[1], str) and arguments[1] == "mps":
            return arguments[0].as_subclass(OnMps)
        return function(*arguments, **options or {})


def seeded():
    return {"generator": torch.Generator().manual_seed(0)}


CALLS = {
    "ksd": lambda x, model: se.ksd(x, model, se.RBF(2.0)),
    "weights": lambda x, model: se.ksd_squared(x, model, weights=x[:, 0].abs()),
    "witness": lambda x, model: se.witness(x, model, at=x[:3]),
    "ksd_test": lambda x, model: se.ksd_test(x, model, **seeded()).pvalue,
    "thin": lambda x, model: se.thin(x, model, 5),
    "expectation": lambda x, model: se.expectation(x, x, model).mean,
}
MODELS = {
    "scores": lambda x, mean: mean - x,
    "function": lambda x, mean: lambda at: mean - at,
    "distribution": lambda x, mean: torch.distributions.Normal(mean, mean.exp()),
    "bounded": lambda x, mean: torch.distributions.Pareto(mean + 0.5, mean + 3),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("call", CALLS)
def test_a_call_gives_the_cpus_result(call, model):
    arrays = 1 + torch.rand(200, 2), torch.tensor([0.1, 0.0])
    expected = CALLS[call](arrays[0], MODELS[model](*arrays))
    with WithMps():
        x, mean = (each.to("mps") for each in arrays)
        got = CALLS[call](x, MODELS[model](x, mean))
    assert not isinstance(got, OnMps)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


def test_a_loss_reaches_the_models_parameters():
    x, mean = torch.randn(50, 2), torch.tensor([0.5, 0.0], requires_grad=True)
    expected = torch.autograd.grad(se.ksd(x, mean - x), mean)
    with WithMps():
        loss = se.ksd(x.to("mps"), lambda at, there=mean.to("mps"): there - at)  # noqa: B008
    torch.testing.assert_close(torch.autograd.grad(loss, mean), expected)
