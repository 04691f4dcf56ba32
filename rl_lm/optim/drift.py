"""Reports how well ISO holds the spectrum."""

import functools

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding

from rl_lm.optim.iso import IsoState
from rl_lm.optim.roles import path_name
from rl_lm.optim.spreading import matrix_sharding, spread
from rl_lm.optim.svd import svd_on_host
from rl_lm.types import PyTree


def spectrum_drift(params: PyTree, opt_state: optax.OptState) -> jax.Array:
  """Measures max |sigma(W) - sigma(W0)| / max sigma(W0), at the worst of the ISO matrices.

  It takes the singular values of every one of them, which costs several optimizer steps. Weights
  on a mesh are dealt out to its devices.

  Raises:
    ValueError: If `opt_state` holds no ISO state.
  """
  states = _iso_states(opt_state)
  if not states:
    raise ValueError("spectrum_drift needs the state of an optimizer made with isospectral.")
  # By path, since a state inside `optax.partition` covers only a part of the tree.
  weights = {path_name(path): w for path, w in jax.tree.leaves_with_path(params)}
  drifts = []
  for state in states:
    spectra = jax.tree.leaves_with_path(state.spectrum)
    for (path, spectrum), u in zip(spectra, jax.tree.leaves(state.frames)[::2], strict=True):
      weight = weights[path_name(path)]
      where = matrix_sharding(getattr(weight, "sharding", None), weight.ndim)
      drifts.append(_drift(weight, spectrum, u.shape[-2], where))
  return jnp.max(jnp.stack(drifts))


def iso_metrics(opt_state: optax.OptState) -> dict[str, jax.Array]:
  """Returns scalars that the last step left in the state, or {} if it holds no ISO state.

  - `iso_drift_estimate`: what the retractions' error adds to `spectrum_drift`, rounding apart.
  - `iso_iterations`: mean Newton-Schulz iterations per frame; 1 is the cheapest.
  - `iso_svd_fallbacks`: retractions so far whose step was so large that they needed an SVD.
  """
  states = _iso_states(opt_state)
  if not states:
    return {}
  return {
    "iso_drift_estimate": jnp.stack([state.drift for state in states]).max(),
    "iso_iterations": jnp.stack([state.iterations for state in states]).mean(),
    "iso_svd_fallbacks": jnp.stack([state.fallbacks for state in states]).sum(),
  }


def _iso_states(opt_state: optax.OptState) -> list[IsoState]:
  nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, IsoState))
  return [node for node in nodes if isinstance(node, IsoState)]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _drift(
  weight: jax.Array, spectrum: jax.Array, rows: int, where: NamedSharding | None
) -> jax.Array:
  spectrum = spectrum.reshape(-1, spectrum.shape[-1])
  current = spread(_singular_values, where, weight.reshape(len(spectrum), rows, -1))
  top = jnp.maximum(spectrum[:, :1], jnp.finfo(spectrum.dtype).tiny)  # A matrix may be all zeros.
  return jnp.max(jnp.abs(current - spectrum) / top)


def _singular_values(stack: jax.Array) -> jax.Array:
  on_device = functools.partial(jax.lax.map, jnp.linalg.svdvals)
  return jax.lax.platform_dependent(stack, tpu=lambda x: svd_on_host(x)[1], default=on_device)
