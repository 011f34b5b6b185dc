"""Stands in for `kgof.goftest.KernelSteinTest`."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util.inputs import as_count, as_level, as_points, as_positive
from stein_ext._util.packing import pack_signs
from stein_ext._util.ranges import cut
from stein_ext._util.run import BackendName, Run
from stein_ext.discrepancies import ksd_squared, stein_gram, stein_matvec
from stein_ext.draws.form import Form
from stein_ext.kernels import IMQ, RBF, Kernel, Sum

_VALUES_AT_ONCE = 2**24
_GLOBAL_GENERATOR = threading.RLock()


def bootstrapper_rademacher(n: int) -> np.ndarray:
    """n signs from NumPy's global generator: the same as kgof's, given the same seed."""
    return np.where(np.random.randint(2, size=n), 1.0, -1.0)


@contextmanager
def _seeded(bootstrapper: Callable[[int], np.ndarray], seed: int) -> Iterator[Callable[[int], np.ndarray]]:
    """kgof's bootstrappers, on a generator of their own. A user's can only draw from NumPy's global one."""
    own, package = np.random.RandomState(seed), getattr(bootstrapper, "__module__", None)
    name = getattr(bootstrapper, "__name__", None) if package in (__name__, "kgof.goftest") else None
    if name == "bootstrapper_rademacher":
        yield lambda n: np.where(own.randint(2, size=n), 1.0, -1.0)
    elif name == "bootstrapper_multinomial":
        yield lambda n: own.multinomial(n, np.full(n, 1 / n)) - 1 / n
    else:
        with _GLOBAL_GENERATOR:
            state = np.random.get_state()
            np.random.seed(seed)
            try:
                yield bootstrapper
            finally:
                np.random.set_state(state)


def _as_kernel(k: Any) -> Kernel:
    if isinstance(k, Kernel):
        return k
    if hasattr(k, "sigma2"):
        return RBF(math.sqrt(as_positive(k.sigma2, "k.sigma2")))
    if hasattr(k, "sigma2s") and hasattr(k, "wts"):
        terms = zip(np.ravel(k.wts), np.ravel(k.sigma2s), strict=True)
        return Sum(*(weight * RBF(math.sqrt(as_positive(each, "k.sigma2s"))) for weight, each in terms if weight))
    if hasattr(k, "sigma2s"):
        return RBF(1.0, preconditioner=np.ravel(k.sigma2s))
    if hasattr(k, "b") and hasattr(k, "c"):
        return IMQ(1.0, c=k.c, beta=k.b)
    raise TypeError(f"k must be like kgof's KDiagGauss, KMixGauss, KGauss or KIMQ, not {type(k).__name__}")


class KernelSteinTest:
    """The test on n times the V-statistic. `p` has `grad_log(X)`, and the data object has `data()`.

    `k` is one of kgof's kernels, or ours. `bootstrapper` maps n to the weights of one of the `n_simulate` draws, from
    `seed`. `alpha` is the level, and `backend` is as in `se.ksd_test`.

    >>> from types import SimpleNamespace
    >>> from stein_ext.compat.kgof import KernelSteinTest
    >>> p, data = SimpleNamespace(grad_log=lambda x: 2 - x), SimpleNamespace(data=torch.randn(200, 2).numpy)
    >>> bool(KernelSteinTest(p, RBF(1.0)).perform_test(data)["h0_rejected"])
    True
    """

    def __init__(
        self,
        p: Any,
        k: Any,
        bootstrapper: Callable[[int], np.ndarray] = bootstrapper_rademacher,
        alpha: float = 0.01,
        n_simulate: int = 500,
        seed: int = 11,
        *,
        backend: BackendName = "auto",
    ) -> None:
        Run.of(backend)
        _as_kernel(k)
        self.p, self.k, self.bootstrapper, self.seed, self.backend = p, k, bootstrapper, seed, backend
        self.alpha, self.n_simulate = as_level(alpha), as_count(n_simulate, "n_simulate")

    def compute_stat(self, dat: Any, return_ustat_gram: bool = False) -> Any:
        """n · V, and on request the Gram matrix too."""
        x, scores, kernel = problem = self._problem(dat)
        statistic = np.float64(len(x) * ksd_squared(*problem, statistic="v", backend=self.backend).item())
        return (
            (statistic, stein_gram(x, scores, kernel, backend=self.backend).numpy()) if return_ustat_gram else statistic
        )

    def perform_test(
        self, dat: Any, return_simulated_stats: bool = False, return_ustat_gram: bool = False
    ) -> dict[str, Any]:
        """kgof's dictionary. Its p-value is the share of the draws above the statistic, and may be 0."""
        start = time.perf_counter()
        problem = self._problem(dat)
        n, values = len(problem[0]), []
        with _seeded(self.bootstrapper, self.seed) as bootstrapper:
            # Draw 0 is all ones: the statistic, by the same arithmetic as the draws.
            for draws in cut(1 + self.n_simulate, max(16, _VALUES_AT_ONCE // n)):
                weights = np.stack([bootstrapper(n) if draw else np.ones(n) for draw in draws], 1)
                values.append(self._forms(*problem, torch.from_numpy(weights).double()).numpy() / n)
        statistic, simulated = values[0][0], np.concatenate(values)[1:]
        pvalue = np.mean(simulated > statistic)
        results = {"alpha": self.alpha, "pvalue": pvalue, "test_stat": statistic, "h0_rejected": pvalue < self.alpha}
        results |= {"n_simulate": self.n_simulate, "time_secs": time.perf_counter() - start}
        if return_simulated_stats:
            results["sim_stats"] = simulated
        if return_ustat_gram:
            results["H"] = stein_gram(*problem, backend=self.backend).numpy()
        return results

    def _problem(self, dat: Any) -> tuple[Tensor, Tensor, Kernel]:
        points = dat.data()
        x = as_points(points, "dat.data()").double()
        scores = Form().rows_like(x, self.p.grad_log(points), "p.grad_log")
        return x, scores, _as_kernel(self.k).resolved(x, backend=self.backend)

    def _forms(self, x: Tensor, scores: Tensor, kernel: Kernel, weights: Tensor) -> Tensor:
        """wᵀUw for each column w."""
        if not (weights.abs() == 1).all():
            return (weights * stein_matvec(x, scores, weights, kernel, backend=self.backend)).sum(0)
        pairs = Pairs(x, scores, kernel, Run(self.backend, None))
        return pairs.forms(pack_signs(weights != weights[0])) + pairs.diagonal().sum()
