"""Matrix products at the precision that their type promises."""

from typing import Any

import jax
import jax.numpy as jnp

# Marks the activations that the backward pass keeps.
KEPT = "kept"


def precision_of(dtype: Any) -> jax.lax.Precision | None:
  """Keeps accelerators from multiplying float32 in fewer bits."""
  return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def contract(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
  """An einsum with operands in `b`'s type and a float32 result."""
  a, precision = a.astype(b.dtype), precision_of(b.dtype)
  return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


@jax.jit
def project_few(matrix: jax.Array, x: jax.Array) -> jax.Array:
  """Multiplies a few rows [N, in] by a matrix [out, in], giving float32 [N, out]."""
  # On the left, a CPU reads the matrix as it lies. The barrier keeps XLA from swapping back.
  return jax.lax.optimization_barrier(contract("oi,ni->on", matrix, x.astype(matrix.dtype))).T
