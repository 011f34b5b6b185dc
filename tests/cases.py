"""The kernels, inputs and assertions that several test files share."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import oracle
import pytest
import torch

import stein_ext as se
from stein_ext.kernels import kernel_arguments

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
CHAINS = ROOT.parent / "shared" / "chains"

every_kernel = pytest.mark.parametrize("name", oracle.KERNELS)
every_metric = pytest.mark.parametrize("metric", ["plain", "diagonal", "dense"])
every_layout = pytest.mark.parametrize(("name", "metric"), [("rbf", "plain"), ("imq", "plain"), ("matern", "dense")])


def make_kernel(name, metric, d):
    return oracle.KERNELS[name](1.2 * d**0.5, preconditioner=oracle.preconditioner(metric, d))


def random_multipliers(kind, n, draws):
    words = -(-n // 32)
    if kind == "signs":
        return torch.randint(-(2**31), 2**31, (words, draws), dtype=torch.int32)
    return torch.randint(-3, 9, (words, draws, 32), dtype=torch.int8)


def quadratic_forms(multipliers, x, s, kernel, backend):
    arguments = kernel_arguments(kernel, x, backend)
    return torch.ops.stein_ext.quadratic_forms(multipliers, x[None], s[None], *arguments, backend)[0]


def assert_forms(target, kind, kernel, x, s, draws):
    multipliers = random_multipliers(kind, len(x), draws)
    w, u = oracle.unpack(multipliers, len(x)), oracle.gram(kernel, x, s).fill_diagonal_(0)
    error = target(quadratic_forms, multipliers, x, s, kernel) - (u @ w * w).sum(0)
    assert (error.abs() <= oracle.TOLERANCE[x.dtype] * (u.abs() @ w.abs() * w.abs()).sum(0)).all()


def recorded(pattern):
    paths = sorted(DATA.glob(f"reference/{pattern}.json"))
    assert paths
    return pytest.mark.parametrize("case", [load(path) for path in paths], ids=[path.stem for path in paths])


def load(path):
    case = json.loads(path.read_text())
    inputs = {name: torch.tensor(value, dtype=torch.float64) for name, value in case["inputs"].items()}
    return SimpleNamespace(name=case["name"], expected=case["expected"], **inputs, **case["parameters"])


def assert_matches(got, expected):
    expected = torch.tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(got.detach(), expected, rtol=1e-10, atol=1e-12 * expected.abs().max())


def read(path, **options):
    if not path.exists():
        pytest.skip(f"{path.parent.name}/{path.name} is not distributed with the project")
    return torch.from_numpy(np.loadtxt(path, delimiter=",", **options))


def random_rbm(d, hidden, batch=(), dtype=torch.float64, scale=1.0):
    B, b, c = (torch.randn(*batch, *shape, dtype=dtype) for shape in ((d, hidden), (d,), (hidden,)))
    return se.GaussBernRBM(scale * B, b, c, coupling=0.7).requires_grad_(False)


def assert_score(target, model, x):
    """Against autograd through the marginal density."""
    B, b, c = (value.cpu().double() for value in (model.B, model.b, model.c))
    batch = torch.broadcast_shapes(x.shape[:-2], B.shape[:-2])
    points = x.double().expand(*batch, -1, -1).clone().requires_grad_()
    inputs = model.coupling * points @ B + c[..., None, :]
    log_density = (b[..., None, :] * points - points**2 / 2).sum() + torch.logaddexp(inputs, -inputs).sum()
    size = b.abs()[..., None, :] + points.abs() + model.coupling * inputs.tanh().abs() @ B.abs().mT
    got = target(se.GaussBernRBM.score, model, x)
    assert got.dtype == x.dtype
    oracle.assert_dense(got, torch.autograd.grad(log_density, points)[0], size.detach())
