"""The kernels, inputs and assertions that several test files share."""

import dataclasses
import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import oracle
import pytest
import torch

import stein_ext as se
from stein_ext._util.run import Run
from stein_ext.kernels.base import Reference

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
CHAINS = ROOT.parent / "shared" / "chains"

every_kernel = pytest.mark.parametrize("name", oracle.KERNELS)
every_metric = pytest.mark.parametrize("metric", ["plain", "diagonal", "dense"])
every_layout = pytest.mark.parametrize(("name", "metric"), [("rbf", "plain"), ("imq", "plain"), ("matern", "dense")])


def make_kernel(name, metric, d):
    return oracle.KERNELS[name](1.2 * d**0.5, preconditioner=oracle.preconditioner(metric, d))


def kernel_arguments(kernel, x, backend):
    """A built-in kernel as `torch.ops.stein_ext` takes it, for points of (..., n, d)."""
    bandwidth, *rest = kernel._arguments(Reference(x, x.dtype, Run(backend)))
    return torch.as_tensor(bandwidth, dtype=torch.float64).expand(x.shape[:-2].numel()), *rest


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
    B, b, c = (value.to("cpu", torch.float64, copy=True) for value in (model.B, model.b, model.c))
    batch = torch.broadcast_shapes(x.shape[:-2], B.shape[:-2])
    points = x.double().expand(*batch, -1, -1).clone().requires_grad_()
    inputs = model.coupling * points @ B + c[..., None, :]
    log_density = (b[..., None, :] * points - points**2 / 2).sum() + torch.logaddexp(inputs, -inputs).sum()
    size = b.abs()[..., None, :] + points.abs() + model.coupling * inputs.tanh().abs() @ B.abs().mT
    got = target(se.GaussBernRBM.score, model, x)
    assert got.dtype == x.dtype
    oracle.assert_dense(got, torch.autograd.grad(log_density, points)[0], size.detach())


def bump(x):
    return (1 + x.square().sum(-1)).rsqrt()


def two_scales(r):
    """Its value at 0 is not 1."""
    return 2 * torch.exp(-r / 2) + 0.5 / (1 + r / 3)


COVARIANCE = torch.tensor([[4.0, 1.5, 0.1], [1.5, 1.0, 0.0], [0.1, 0.0, 0.3]], dtype=torch.float64)
# For three dimensions.
COMPOSITES = {
    "whitened": se.Whitened(),
    "given covariance": se.Whitened(se.Matern52(2.0), covariance=COVARIANCE),
    "diagonal": se.Whitened(se.RBF(), covariance="diagonal"),
    "tilted": se.Tilted(se.IMQ(), bump),
    "sum": se.RBF(1.5) + 0.3 * se.IMQ(preconditioner=[1.0, 2.0, 0.5]),
    "multiple": 2.5 * se.Matern52(),
    "nested": se.Tilted(se.Whitened(se.Tilted(se.RBF(), bump) + se.IMQ(1.0)), bump) * 3 + se.IMQ(2.0),
    "linear": se.Linear(),
    "whitened linear": se.Whitened(se.Linear(2.0, c=0.5, centre=[0.1, 0.2, -0.3])),
    "radial": se.Radial(two_scales),
    "preconditioned radial": se.Radial(two_scales, 1.5, preconditioner=COVARIANCE),
    "mixed": se.Tilted(se.Linear(3.0) + se.Whitened(se.Radial(two_scales)), bump) + se.RBF(),
}
every_composite = pytest.mark.parametrize("name", COMPOSITES)


def on_target(target, kernel):
    """Radial has no native kernel, and lets the other terms of a sum have theirs."""
    is_mixed = target.backend == "native" and "Radial" in repr(kernel)
    return dataclasses.replace(target, backend="auto") if is_mixed else target


def posterior(name):
    """The points and scores of real chains."""
    with np.load(DATA / "posteriors" / f"{name}.npz") as archive:
        return torch.from_numpy(archive["x"]).double(), torch.from_numpy(archive["score"]).double()


def in_units(z, score, correlation=0.9):
    """Neighbouring coordinates get this correlation, and then units from 1e-3 to 1e3."""
    lags = torch.arange(z.shape[-1], dtype=z.dtype)
    root = (
        torch.linalg.cholesky(correlation ** (lags[:, None] - lags).abs()) * torch.logspace(-3, 3, len(lags))[:, None]
    )
    return z @ root.T, torch.linalg.solve_triangular(root, score, upper=False, left=False)


def shifted(x, s):
    return x + 1e4, s


def modes_at(distance):
    def make(x, s):
        return x + distance * torch.randn(len(x), 1).sign(), s

    return make


def burn_in(x, s):
    scale = torch.ones(len(x), 1)
    scale[:4] = 300
    x, s = x * scale, s * scale**2
    x[1], x[3] = x[0], x[2] + 0.1
    return x, s


def repeated(x, s):
    rows = torch.randint(12, (len(x),))
    return x[rows], s[rows]


def wide_with_faint_scores(x, s):
    return x * 300, s / 300


def one_enormous_score(x, s):
    x[5], s[5] = 1e3, 1e12
    return x, s


HARD_CASES = {f"modes_{distance:g}": modes_at(distance) for distance in (3, 10, 100, 1e4)}
HARD_CASES |= {case.__name__: case for case in (shifted, burn_in, repeated, wide_with_faint_scores, one_enormous_score)}


def gradients(function, *values):
    leaves = [value.detach().clone().requires_grad_() for value in values]
    return torch.autograd.grad(function(*leaves), leaves)


def assert_gradients(ours, theirs, *values):
    """Where a gradient's terms have random signs, its own size is about 1/√n of theirs."""
    expected = gradients(theirs, *(value.double() for value in values))
    for got, wanted in zip(gradients(ours, *values), expected, strict=True):
        oracle.assert_dense(got, wanted, wanted.abs() * (1 if wanted.ndim else 10))


def assert_witness(target, kernel, x, s, at):
    attraction, repulsion = (term.detach() for term in oracle.witness_terms(kernel, x, s, at))
    size = (attraction.abs() + repulsion.abs()).mean(1)
    oracle.assert_dense(target(se.witness, x, s, kernel, at=at), (attraction + repulsion).mean(1), size)


def library(name):
    """`.ci/samplers` installs them all, and skips none."""
    return __import__(name) if os.environ.get("STEIN_EXT_ALL_SAMPLERS") else pytest.importorskip(name)


def import_pyro():
    if not hasattr(torch.jit, "script"):
        pytest.skip("Pyro needs torch.jit.script, which this torch no longer has")
    return pytest.importorskip("pyro")
