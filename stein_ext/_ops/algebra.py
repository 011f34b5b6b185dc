"""Float64 linear algebra whose bits, on the native CPU kernels, depend on neither the threads nor a row's place."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from stein_ext._backends.planning import plan
from stein_ext._backends.problem import Call
from stein_ext._ops.library import Gradients, define
from stein_ext._util.checks import check_tensor
from stein_ext._util.metric import Metric

_SMALL = 32  # LAPACK uses one thread up to here


def _product_gradients(wanted: set[str], upstream: Tensor, a: Tensor, b: Tensor, backend: str) -> Gradients:
    gradients = {"a": product(upstream, b.mT, backend)} if "a" in wanted else {}
    return gradients | ({"b": product(a.mT, upstream, backend)} if "b" in wanted else {})


@define(
    "_product(Tensor a, Tensor b, str backend='auto')",
    fake=lambda a, b, _: a.new_empty(*a.shape[:2], b.shape[2]),
    backward=_product_gradients,
    tangents={
        "a": lambda tangent, _, b, backend: product(tangent, b, backend),
        "b": lambda tangent, a, _, backend: product(a, tangent, backend),
    },
)
def product(a: Tensor, b: Tensor, backend: str) -> Tensor:
    """(batch, n, m), from (batch, n, depth) and (batch, depth, m)."""
    check_tensor(a, "a", ("batch", "n", "depth"))
    check_tensor(b, "b", (len(a), a.shape[2], "m"), a)
    if a.dtype != torch.float64:
        raise TypeError(f"a must have the dtype float64, not {a.dtype}")
    return plan(Call("float64 product", a, backend)).product(a, b)


def factors(matrix: np.ndarray, times: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """L and L⁻¹, where matrix = LLᵀ. It has a unit diagonal, or is a Schur complement of such a one."""
    if len(matrix) <= _SMALL:
        root = np.linalg.cholesky(matrix)
        return root, np.tril(np.linalg.inv(root))
    half, root, inverse = len(matrix) // 2, np.zeros(matrix.shape), np.zeros(matrix.shape)
    first, second = np.s_[:half, :half], np.s_[half:, half:]
    root[first], inverse[first] = factors(matrix[first], times)
    root[half:, :half] = corner = times(matrix[half:, :half], inverse[first].T)
    root[second], inverse[second] = factors(matrix[second] - times(corner, corner.T), times)
    inverse[half:, :half] = -times(inverse[second], times(corner, inverse[first]))
    return root, inverse


def eigenvalues(symmetric: np.ndarray) -> np.ndarray:
    """Ascending. In torch, since NumPy's BLAS threads would go on spinning, and take cores from the kernels."""
    return torch.linalg.eigvalsh(torch.from_numpy(symmetric)).numpy()


def host_product(backend: str) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """`product` for two NumPy matrices."""
    kernels = plan(Call("float64 product", torch.empty(1, 1, 1, device="cpu"), backend))
    return lambda a, b: kernels.product(torch.from_numpy(a)[None], torch.from_numpy(b)[None])[0].numpy()


def _cholesky_gradients(wanted: set[str], upstream: Tensor, covariance: Tensor, *options: str) -> Gradients:
    root, inverse = cholesky(covariance, *options).unbind(1)
    lower = (root.mT @ (upstream[:, 0] - inverse.mT @ upstream[:, 1] @ inverse.mT)).tril()
    return {"covariance": inverse.mT @ (lower + lower.tril(-1).mT) @ inverse / 2}


@define(
    "_cholesky(Tensor covariance, str backend='auto', str name='covariance')",
    fake=lambda covariance, *_: covariance.new_empty(len(covariance), 2, *covariance.shape[1:]),
    backward=_cholesky_gradients,
)
def cholesky(covariance: Tensor, backend: str, name: str) -> Tensor:
    """(batch, 2, d, d): L and L⁻¹, where covariance = LLᵀ."""
    times, results = host_product(backend), []
    for matrix in covariance.detach().cpu().numpy():
        spread = np.sqrt(np.diagonal(matrix))
        correlations = matrix / spread / spread[:, None]
        if np.abs(correlations - correlations.T).max() > 1e-5:
            raise ValueError(f"{name} must be symmetric positive definite, but is not symmetric")
        try:
            root, inverse = factors((correlations + correlations.T) / 2, times)
        except np.linalg.LinAlgError:
            root = np.zeros(matrix.shape)
        if not np.diagonal(root).min() > 1e-7:
            pivots, failed = torch.linalg.cholesky_ex(torch.from_numpy(correlations))
            size = int(failed) or 1 + int(pivots.diagonal().argmin())
            raise ValueError(
                f"{name} must be positive definite, but its leading {size} × {size} block is singular or has a "
                "negative eigenvalue"
            )
        results.append((root * spread[:, None], inverse / spread))
    return torch.from_numpy(np.array(results)).to(covariance.device)


def factorise(preconditioner: Tensor, device: torch.device, backend: str) -> Metric:
    """Checks it too. The result is differentiable."""
    matrix, shape = preconditioner.to("cpu", torch.float64), tuple(preconditioner.shape)
    if not shape or 0 in shape or shape not in (shape[:1], shape[:1] * 2):
        raise ValueError(f"preconditioner must have shape (d, d) or (d,), not {shape}")
    values = matrix.detach().numpy()
    diagonal = values if matrix.ndim == 1 else np.diagonal(values)
    if not np.isfinite(values).all():
        raise ValueError("preconditioner must be finite, but has a NaN or an infinite entry")
    if diagonal.min() <= 0:
        raise ValueError(f"preconditioner must be positive definite, but has {diagonal.min()} on its diagonal")
    if diagonal.min() < 1e-60 or diagonal.max() > 1e60:
        raise ValueError("preconditioner must have its diagonal between 1e-60 and 1e+60")
    if matrix.ndim == 1:
        return Metric.of(1 / matrix, matrix.rsqrt(), device)
    whitener = cholesky(matrix[None], backend, "preconditioner")[:, 1]
    return Metric.of(product(whitener.mT, whitener, backend)[0], whitener[0], device)
