"""Choose the step size of a BlackJAX sampler by the KSD. It needs JAX and BlackJAX.

Langevin dynamics without a Metropolis step is biased at long steps, and slow at short ones. The effective sample size
sees only the second fault, and the KSD sees both.
"""

import blackjax
import jax
import jax.numpy as jnp

import stein_ext as se
import stein_ext.jax as sj


def log_density(point: dict[str, jax.Array]) -> jax.Array:
    """A banana."""
    return -(point["a"] ** 2) / 2 - 2 * (point["b"] - point["a"] ** 2 / 2) ** 2


score = jax.grad(log_density)
sampler = blackjax.sgld(lambda point, _: score(point))
kernel = se.IMQ(1.0)  # fixed, so that the runs can be compared


def discrepancy(step_size: jax.Array, key: jax.Array) -> jax.Array:
    def step(point: dict[str, jax.Array], key: jax.Array) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
        return (sampler.step(key, point, None, step_size),) * 2

    _, chain = jax.lax.scan(step, {"a": jnp.zeros(()), "b": jnp.zeros(())}, jax.random.split(key, 5000))
    return sj.ksd(chain, score, kernel, check_finite=False)  # a chain that diverges gets a NaN


step_sizes = jnp.geomspace(1e-4, 0.2, 8)
values = jax.jit(jax.vmap(discrepancy, (0, None)))(step_sizes, jax.random.key(0))
for step_size, value in zip(step_sizes, values, strict=True):
    print(f"step size {step_size:.4f}  " + (f"KSD {value:.3f}" if jnp.isfinite(value) else "diverged"))
print(f"the best is {step_sizes[jnp.nanargmin(values)]:.4f}")
