"""The Stein kernel from its definition, in float64. It shares no code with the package."""

import scipy.signal
import torch

import stein_ext as se

TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-10}


def profile(kernel, r):
    if isinstance(kernel, se.RBF):
        return torch.exp(-r / 2)
    if isinstance(kernel, se.IMQ):
        return (kernel.c**2 + r) ** kernel.beta
    if not isinstance(kernel, se.Matern52):
        raise TypeError(f"the oracle has no profile for {kernel}")
    # Autograd cannot pass through the square root at 0, so a series stands in there.
    near = r < 1e-6
    z, q = (5 * torch.where(near, 1.0, r)).sqrt(), 5 * torch.where(near, r, 0.0)
    series = 1 - q / 6 + q**2 / 24 - (q + 1e-200) ** 2.5 / 45 + q**3 / 144
    return torch.where(near, series, (1 + z + z * z / 3) * torch.exp(-z))


def precision(kernel, d):
    matrix = torch.ones(d) if kernel.preconditioner is None else kernel.preconditioner
    matrix = matrix.double().cpu()
    return (torch.diag(1 / matrix) if matrix.ndim == 1 else torch.linalg.inv(matrix)) / kernel.bandwidth**2


def _grad(output, leaf):
    return torch.autograd.grad(output.sum(), leaf, create_graph=True)[0]


def terms(kernel, x, s, y=None, t=None):
    """k and the four summands of u, by differentiating k(x, y) itself."""
    x, s, y, t = (value.double() for value in (x, s, x if y is None else y, s if t is None else t))
    xs, ys = (value.clone().requires_grad_() for value in torch.broadcast_tensors(x[:, None], y[None]))
    k = profile(kernel, ((xs - ys) @ precision(kernel, x.shape[1]) * (xs - ys)).sum(-1))
    grad_x, grad_y = _grad(k, xs), _grad(k, ys)
    trace = sum(_grad(grad_x[..., a], ys)[..., a].detach() for a in range(x.shape[1]))
    return torch.stack([k, s @ t.T * k, (s[:, None] * grad_y).sum(-1), (t * grad_x).sum(-1), trace]).detach()


def radial_gram(kernel, x, s, y=None, t=None):
    """u by the chain rule, with autograd for the profile alone: O(d) a pair, and differentiable."""
    x, s, y, t = (value.double() for value in (x, s, x if y is None else y, s if t is None else t))
    inverse = precision(kernel, x.shape[1])
    dense = kernel.preconditioner is not None and kernel.preconditioner.ndim == 2
    delta = x[:, None] - y[None]
    m = delta @ inverse if dense else delta * inverse.diagonal()
    r = (delta * m).sum(-1)
    tracked = r.requires_grad
    r = r if tracked else r.requires_grad_()
    k = profile(kernel, r)
    first = _grad(k, r)
    cross = ((s[:, None] - t) * m).sum(-1) + inverse.trace()
    u = k * (s @ t.T) - 2 * first * cross - 4 * _grad(first, r) * (m * m).sum(-1)
    return u if tracked or s.requires_grad else u.detach()


def gram(kernel, x, s, y=None, t=None):
    small = x.shape[1] <= 4 and len(x) <= 150
    return terms(kernel, x, s, y, t)[1:].sum(0) if small else radial_gram(kernel, x, s, y, t)


def assert_sum(got, u, weights, dtype):
    """The promise for a sum of `weights * u`."""
    error = abs(float(got) - float((weights * u).sum()))
    allowed = TOLERANCE[dtype] * float((weights * u).abs().sum()) + 1e-30 * float(u.diagonal().mean())
    assert error <= allowed


def assert_dense(got, expected, size=None):
    """The promise for a dense output."""
    assert got.shape == expected.shape
    size = expected.abs() if size is None else size
    assert (got - expected).abs().mean() <= TOLERANCE[got.dtype] * size.mean()


def assert_statistics(target, kernel, x, s, u=None):
    u, n = gram(kernel, x, s) if u is None else u, len(x)
    off_diagonal = 1 - torch.eye(n, dtype=torch.float64)
    assert_sum(target(se.ksd_squared, x, s, kernel, statistic="v"), u, 1 / n**2, x.dtype)
    assert_sum(target(se.ksd_squared, x, s, kernel), u, off_diagonal / (n * (n - 1)), x.dtype)


def sample(n, d, dtype=torch.float64):
    """Points, and the scores of a model that does not quite fit them."""
    x = torch.randn(n, d, dtype=torch.float64)
    return x.to(dtype), (0.3 - x + 0.5 * torch.sin(3 * x.roll(1, 1))).to(dtype)


KERNELS = {"rbf": se.RBF, "imq": se.IMQ, "matern": se.Matern52}
KERNELS["imq_general"] = lambda *arguments, **options: se.IMQ(*arguments, c=1.7, beta=-0.3, **options)


def preconditioner(kind, d):
    if kind == "plain":
        return None
    if kind == "diagonal":
        return torch.rand(d, dtype=torch.float64) * 3 + 0.2
    root = torch.randn(d, d, dtype=torch.float64)
    return root @ root.T / d + 0.3 * torch.eye(d, dtype=torch.float64)


def unpack(multipliers, n):
    """(n, draws) multipliers from their packed form."""
    if multipliers.dtype == torch.int8:
        return multipliers.permute(0, 2, 1).flatten(0, 1)[:n].double()
    return torch.stack([1.0 - 2 * (multipliers[row // 32] >> row % 32 & 1) for row in range(n)]).double()


def witness_terms(kernel, x, s, at):
    """The two (m, n, d) terms of the witness, differentiable, with autograd for the base kernel's gradient."""
    xs = x.double()[None].expand(len(at), -1, -1)
    xs = xs.clone() if xs.requires_grad else xs.clone().requires_grad_()
    delta = xs - at.double()[:, None]
    k = profile(kernel, (delta @ precision(kernel, x.shape[1]) * delta).sum(-1))
    return k[..., None] * s.double(), _grad(k, xs)


def ar1(n, d, rho, chains=()):
    """Chains whose stationary law is N(0, I)."""
    x = torch.randn(*chains, n, d, dtype=torch.float64)
    x[..., 1:, :] *= (1 - rho**2) ** 0.5
    return torch.from_numpy(scipy.signal.lfilter([1], [1, -rho], x.numpy(), axis=-2))
