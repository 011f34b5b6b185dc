"""Choosing the rows that best represent the model."""

from typing import Any

from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util.checks import is_concrete
from stein_ext._util.inputs import BackendName, as_count, check_run_options
from stein_ext.kernels import Kernel
from stein_ext.kernels.default import kernel_for
from stein_ext.models import take_chains


def thin(
    x: Any,
    score: Any,
    m: int,
    kernel: Kernel | None = None,
    *,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """Greedy Stein thinning: `m` row indices, each lowering the KSD of those chosen as far as one can.

    It takes O(nm) time. A row may be chosen again, and a tie goes to the first index. Chains, as `(chains, n, d)` or a
    list, are put end to end, and the indices count through them.
    The default kernel is `IMQ()`, which is whitened if the sample is badly scaled.

    >>> thin([-3.0, -1.0, 0.0, 1.0], lambda x: -x, 3, IMQ(1.0))
    tensor([2, 1, 3])
    """
    check_run_options(backend, progress)
    m, (x, scores, _) = as_count(m, "m"), take_chains(x, score, backend)
    x, scores = x.detach(), scores.detach()
    if is_concrete(x) and is_concrete(scores):  # under torch.compile or vmap, the default is plain IMQ
        kernel = kernel_for(kernel, x, scores, backend)
    return Pairs(x, scores, kernel, backend, progress).thin(m)
