"""Any kernel's Stein kernel and witness, by differentiating its matrix-valued base kernel K in float64."""

import oracle
import torch

import stein_ext as se
from stein_ext.kernels import Multiple, Sum


def base(kernel, x, y):
    """(..., d, d), for a resolved kernel and points of one shape."""
    d = x.shape[-1]
    if isinstance(kernel, Sum):
        return sum(base(term, x, y) for term in kernel.kernels)
    if isinstance(kernel, Multiple):
        return kernel.factor * base(kernel.kernel, x, y)
    if isinstance(kernel, se.Tilted):
        first, second = (kernel.weight(points.reshape(-1, d)).view(*x.shape[:-1], 1, 1) for points in (x, y))
        return first * second * base(kernel.kernel, x, y)
    if isinstance(kernel, se.Whitened):
        covariance = kernel.covariance.double().cpu()
        root = torch.linalg.cholesky(covariance.diag() if covariance.ndim == 1 else covariance)
        return root @ base(kernel.kernel, x @ root.inverse().T, y @ root.inverse().T) @ root.T
    if isinstance(kernel, se.Linear):
        centre = kernel.centre.cpu()
        k = kernel.c**2 + ((x - centre) * (y - centre)).sum(-1) / kernel.bandwidth**2
    else:
        r = ((x - y) @ oracle.precision(kernel, d) * (x - y)).sum(-1)
        k = kernel.profile(r) if isinstance(kernel, se.Radial) else oracle.profile(kernel, r)
    return k[..., None, None] * torch.eye(d, dtype=torch.float64)


def _grad(output, leaf):
    return torch.autograd.grad(output.sum(), leaf, create_graph=True, materialize_grads=True)[0]


def _pairs(x, y):
    broadcast = torch.broadcast_tensors(x.double()[:, None], y.double()[None])
    return (values.clone() if values.requires_grad else values.clone().requires_grad_() for values in broadcast)


def _divergence(field, points):
    """Over the last dimension of `field`."""
    return sum(_grad(field[..., a], points)[..., a] for a in range(points.shape[-1]))


def _row_divergences(matrix, points):
    return torch.stack([_divergence(matrix[..., a, :], points) for a in range(points.shape[-1])], -1)


def summands(kernel, x, s, y=None, t=None):
    """The four summands of u, stacked and differentiable."""
    (xs, ys), s, t = _pairs(x, x if y is None else y), s.double()[:, None], (s if t is None else t).double()[None]
    matrix = base(kernel, xs, ys)
    in_y, in_x = _row_divergences(matrix, ys), _row_divergences(matrix.mT, xs)
    scores = (s[..., None] * matrix * t[..., None, :]).sum((-1, -2))
    return torch.stack([scores, (s * in_y).sum(-1), (t * in_x).sum(-1), _divergence(in_y, xs)])


def gram(kernel, x, s, y=None, t=None):
    return summands(kernel, x, s, y, t).sum(0)


def witness_terms(kernel, x, s, at):
    """The two (m, n, d) terms of the witness."""
    places, xs = _pairs(at, x)
    matrix = base(kernel, places, xs)
    return (matrix * s.double()[None, :, None]).sum(-1), _row_divergences(matrix, xs)
