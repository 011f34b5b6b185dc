"""The discrepancies on JAX arrays and pytrees, under `jit`, `grad`, `vmap` and `scan`.

A sample is an `(n,)` or `(n, d)` array, or a pytree whose leaves each have n rows. A score has the same form, or is a
JAX function of one point or of all. The kernels run on the host.
"""

import importlib.util

from stein_ext._util.arguments import describe_shared

if importlib.util.find_spec("jax") is None:
    raise ImportError("stein_ext.jax needs JAX: install it, or stein-ext's `jax` extra")

from stein_ext.jax.functions import ksd, ksd_squared, mmd_squared, stein_matvec, thin, witness

__all__ = ["ksd", "ksd_squared", "mmd_squared", "stein_matvec", "thin", "witness"]
describe_shared(
    [ksd, ksd_squared, mmd_squared, stein_matvec, thin, witness],
    x="The sample: an `(n,)` or `(n, d)` array, or a pytree whose leaves each have n rows.",
    score="∇ log p: its values, in the form of `x`; or a JAX function of one point, or of all of them.",
    y="Other points, in the form of `x`.",
    score_y="The score at `y`. The default is `score`, if that is a function.",
)
