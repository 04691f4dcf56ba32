"""ISO's opposite, as a control: trains each kernel's singular values, and nothing else."""

import jax
import jax.numpy as jnp
import optax

from rl_lm.optim.roles import Role, describe
from rl_lm.types import PyTree


def spectrum_only(rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
  """Returns clipped Adam on S in W = U S V^T, for kernels of shape [..., in, out]."""
  inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))

  def init(params: PyTree) -> PyTree:
    leaves = zip(jax.tree.leaves(params), jax.tree.leaves(describe(params)), strict=True)
    factors = {
      i: jnp.linalg.svd(weight, full_matrices=False)
      for i, (weight, about) in enumerate(leaves)
      if about.role is Role.KERNEL
    }
    frames = {i: (u, vt) for i, (u, _, vt) in factors.items()}
    return frames, inner.init({i: spectrum for i, (_, spectrum, _) in factors.items()})

  def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
    (frames, moments), (leaves, tree) = state, jax.tree.flatten(grads)
    slopes = {i: jnp.sum((u.mT @ leaves[i]) * vt, -1) for i, (u, vt) in frames.items()}
    steps, moments = inner.update(slopes, moments)
    moves = {i: (u * steps[i][..., None, :]) @ vt for i, (u, vt) in frames.items()}  # type: ignore[index, call-overload]
    updates = [moves.get(i, jnp.zeros_like(leaf)) for i, leaf in enumerate(leaves)]
    return jax.tree.unflatten(tree, updates), (frames, moments)

  return optax.GradientTransformation(init, update)
