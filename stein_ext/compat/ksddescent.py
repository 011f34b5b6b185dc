"""Stands in for `ksddescent`'s `ksdd_gradient`, `ksdd_lbfgs` and `svgd`.

`bw` is the Gaussian kernel's variance, and g in the IMQ kernel (1 + g |x - y|²)^-beta. The linear kernel is xᵀy.
With `store`, each returns the final positions, the iterates, and the seconds at which each was reached.
"""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.inputs import as_count, as_points, as_positive, check_choice
from stein_ext.discrepancies import witness
from stein_ext.draws.form import Form
from stein_ext.draws.functions import Scorer
from stein_ext.kernels import IMQ, RBF, Kernel, Linear
from stein_ext.particles.descent import loss_and_gradient, minimise

Score = Callable[[Any], Any]


class _History:
    def __init__(self, store: Any) -> None:
        self._store, self._start = store, time.perf_counter()
        self._iterates: list[Any] = []
        self._times: list[float] = []

    def add(self, x: Any) -> None:
        if self._store:
            self._iterates.append(x)
            self._times.append(self.seconds())

    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def result(self, x: Any) -> Any:
        return (x, self._iterates, self._times) if self._store else x


def _kernel(name: str, bw: float, beta: float) -> Kernel:
    check_choice(name, "kernel", ("gaussian", "imq", "linear"))
    if name == "linear":
        return Linear(1.0, c=0.0, centre=0.0)
    length = math.sqrt(as_positive(bw, "bw"))
    return RBF(length) if name == "gaussian" else IMQ(1 / length, beta=-as_positive(beta, "beta"))


def ksdd_gradient(
    x0: Tensor,
    score: Score,
    step: float,
    kernel: str = "gaussian",
    max_iter: int = 1000,
    bw: float = 1,
    store: bool = False,
    verbose: bool = False,
    clamp: tuple[float, float] | None = None,
    beta: float = 0.2,
) -> Any:
    """Gradient descent on the V-statistic. Like the original, it takes `max_iter + 1` steps.

    `x0` is `(n, d)`, and `score` a torch function. `step` is the step size, and `clamp` a pair of bounds. `kernel` is
    `"gaussian"`, `"imq"` with the exponent -`beta`, or `"linear"`, and `bw` sets its width. `verbose` prints the loss.
    With `store`, the iterates and their times are returned too.

    >>> from stein_ext.compat import ksddescent
    >>> start = torch.tensor([[-1.0], [1.0]])
    >>> ksddescent.ksdd_gradient(start, lambda x: 0.5 - x, 0.1, max_iter=200).mean().round(decimals=1)
    tensor(0.5000)
    """
    x, base, history = as_points(x0, "x0").detach().clone(), _kernel(kernel, bw, beta), _History(store)
    for iteration in range(as_count(max_iter, "max_iter", 0) + 1):
        history.add(x)
        loss, gradient = loss_and_gradient(x, Scorer(score, Form()), base, "auto")
        if verbose and iteration % 100 == 0:
            print(iteration, loss)
        x = x - step * gradient
        x = x if clamp is None else x.clamp(*clamp)
    return history.result(x)


def ksdd_lbfgs(
    x0: Tensor,
    score: Score,
    kernel: str = "gaussian",
    bw: float = 1.0,
    max_iter: int = 10000,
    tol: float = 1e-12,
    beta: float = 0.5,
    store: bool = False,
    verbose: bool = False,
) -> Any:
    """L-BFGS on the sum of the Gram matrix, in float32. `tol` is SciPy's `factr`.

    `x0`, `score`, `kernel`, `bw`, `max_iter`, `beta`, `store` and `verbose` are as in `ksdd_gradient`.

    >>> from stein_ext.compat import ksddescent
    >>> start = torch.tensor([[-1.0], [1.0]])
    >>> ksddescent.ksdd_lbfgs(start, lambda x: 0.5 - x).mean().round(decimals=1)
    tensor(0.5000)
    """
    start, base, history = as_points(x0, "x0").detach().float(), _kernel(kernel, bw, beta), _History(store)
    pairs = len(start) ** 2

    def objective(x: Tensor) -> tuple[float, Tensor]:
        loss, gradient = loss_and_gradient(x, Scorer(score, Form()), base, "auto")
        return pairs * loss, pairs * gradient.double()

    def record(flat: np.ndarray) -> None:
        history.add(start.new_tensor(flat).view(start.shape))

    x, report = minimise(objective, start, maxiter=max_iter, factr=tol, pgtol=1e-10, callback=record)
    if verbose:
        print(f"{report['nit']} iterations in {history.seconds():.2f} s, loss {report['loss']:.2e}")
    return history.result(x)


def svgd(
    x0: Tensor | np.ndarray,
    score: Score,
    step: float,
    max_iter: int = 1000,
    bw: float = 1,
    tol: float = 1e-5,
    verbose: bool = False,
    store: bool = False,
    backend: str = "auto",
) -> Any:
    """Plain SVGD steps, until the direction's norm is below `tol`. `backend` names the array library of `x0`.

    `score`, `step`, `max_iter`, `bw`, `verbose` and `store` are as in `ksdd_gradient`.

    >>> from stein_ext.compat import ksddescent
    >>> start = torch.tensor([[-1.0], [1.0]])
    >>> ksddescent.svgd(start, lambda x: 0.5 - x, 0.1).mean().round(decimals=1)
    tensor(0.5000)
    """
    if not isinstance(x0, Tensor | np.ndarray):
        raise TypeError(f"x0 must be a tensor or a NumPy array, not a {type(x0).__name__}")
    check_choice(backend, "backend", ("auto", "numpy", "torch"))
    kinds: dict[str, Any] = {"auto": Tensor | np.ndarray, "numpy": np.ndarray, "torch": Tensor}
    if not isinstance(x0, kinds[backend]):
        raise TypeError(f"x0 is a {type(x0).__name__}, which backend={backend!r} does not take")
    x, base, history = as_points(x0, "x0").detach().clone(), _kernel("gaussian", bw, 0), _History(store)

    def outward(x: Tensor) -> Any:
        return x.clone() if isinstance(x0, Tensor) else x.numpy().copy()

    for iteration in range(as_count(max_iter, "max_iter", 0)):
        history.add(outward(x))
        scores = score(outward(x))
        with torch.no_grad():
            direction = witness(x, scores, base, progress=False)
        if (squared_norm := float(direction.square().sum())) < tol**2:
            break
        if verbose and iteration % 100 == 0:
            print(iteration, squared_norm)
        x = x + step * direction
    return history.result(outward(x))
