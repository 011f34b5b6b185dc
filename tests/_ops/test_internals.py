"""What works when a torch lacks one of the private names that the ops use."""

import subprocess
import sys

import pytest

PROGRAM = """
import importlib, torch, torch._functorch.utils, torch._functorch.autograd_function, torch._dynamo
module = importlib.import_module({module!r})
hidden = vars(module).pop({name!r})
import stein_ext as se
if {name!r} == "_SingleLevelFunction":  # this torch's own Function needs it
    module._SingleLevelFunction = hidden
from stein_ext._ops.internals import PRIVATE
assert PRIVATE is None

torch.manual_seed(0)
x, h = torch.randn(9, 2, dtype=torch.float64, requires_grad=True), torch.tensor(1.5).double().requires_grad_()
model = se.GaussBernRBM.random(2, 3, dtype=torch.float64)
assert se.ksd_squared([[0.0, 0.0]], [[3.0, 4.0]], se.IMQ(1.0), statistic="v") == 27
for function in se.ksd, se.stein_gram, se.witness:
    assert torch.autograd.gradcheck(lambda x, h: function(x, model, se.IMQ(h)), (x, h), fast_mode=True)
assert se.ksd_test(torch.randn(200, 2), lambda x: 2 - x).reject
assert len(se.thin(x, -x, 3)) == 3
try:
    se.cumulative_ksd(x, -x).sum().backward()
except NotImplementedError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("torch._functorch.utils", "enable_single_level_autograd_function"),
        ("torch.autograd.function", "_SingleLevelFunction"),
        ("torch.autograd.forward_ad", "_set_fwd_grad_enabled"),
        ("torch.autograd.forward_ad", "_current_level"),
        ("torch._C", "_AutoDispatchBelowAutograd"),
        ("torch", "DispatchKeySet"),
    ],
)
@pytest.mark.exhaustive
def test_values_and_ordinary_autograd_survive(module, name):
    program = PROGRAM.format(module=module, name=name)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "cumulative_ksd is not differentiable" in done.stdout, done.stderr
