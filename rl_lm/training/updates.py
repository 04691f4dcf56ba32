"""The programs that turn a gradient into new weights, for a model or for an objective's heads."""

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from rl_lm.mesh import abstract_weights
from rl_lm.model import lora
from rl_lm.model.decoder import Decoder
from rl_lm.optim.optimizers import BoundedOptimizer
from rl_lm.optim.spreading import sharded_as
from rl_lm.rollout.seeds import Stream
from rl_lm.types import Heads, Objective, PyTree


@jax.jit
def all_finite(tree: PyTree) -> jax.Array:
  """Returns whether no leaf holds NaN or an infinity."""
  return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


class Update:
  """An optimizer's programs for the described weights. Runs may share them."""

  def __init__(self, optimizer: optax.GradientTransformation, abstract: PyTree, mesh: Mesh) -> None:
    self.abstract = abstract
    self.abstract_state = abstract_weights(mesh, jax.eval_shape(optimizer.init, abstract))
    weights, state = jax.tree.map(lambda x: x.sharding, (abstract, self.abstract_state))
    self._optimizer, self._shardings = optimizer, weights
    self.init = jax.jit(self._init, out_shardings=state)
    self.zeros = jax.jit(lambda: optax.tree.zeros_like(abstract), out_shardings=weights)
    self.apply = jax.jit(self._step, donate_argnums=(0, 1), out_shardings=(weights, state, None))

  def _init(self, params: PyTree) -> PyTree:
    with sharded_as(self._shardings):
      return self._optimizer.init(params)

  def _step(self, params: PyTree, state: PyTree, gradient: PyTree) -> tuple[PyTree, PyTree, PyTree]:
    with sharded_as(self._shardings):
      updates, new_state = self._optimizer.update(gradient, state, params)
    new = optax.apply_updates(params, updates), new_state
    if isinstance(self._optimizer, BoundedOptimizer):
      return *new, True
    # This holds the old state beside the new, so only an optimizer that we don't know pays for it.
    # Its state may hold an infinity on purpose, as a best loss so far.
    sound = [~jnp.isnan(x).any() for x in jax.tree.leaves(new_state)]
    applied = jnp.stack([all_finite(new[0]), *sound]).all()
    params, state = optax.tree.where(applied, new, (params, state))
    return params, state, applied


def model_update(optimizer: optax.GradientTransformation, decoder: Decoder, mesh: Mesh) -> Update:
  """Returns the update of the decoder's trained weights."""
  return Update(optimizer, lora.split(abstract_weights(mesh, decoder.abstract_params()))[0], mesh)


def heads_update(objective: Objective, decoder: Decoder, mesh: Mesh) -> Update:
  """Returns the update of the objective's heads."""
  assert objective.heads is not None
  return Update(objective.heads.optimizer, abstract_heads(objective.heads, decoder, mesh), mesh)


def abstract_heads(heads: Heads, decoder: Decoder, mesh: Mesh) -> PyTree:
  """Describes the heads' weights. A matrix under the name `lm_head` is sharded like that one."""
  return abstract_weights(mesh, jax.eval_shape(lambda: _init(heads, decoder, 0)))


def new_heads(heads: Heads, decoder: Decoder, mesh: Mesh, seed: int) -> PyTree:
  """Returns fresh weights for the heads, born sharded."""
  shardings = jax.tree.map(lambda x: x.sharding, abstract_heads(heads, decoder, mesh))
  return jax.jit(lambda: _init(heads, decoder, seed), out_shardings=shardings)()


def _init(heads: Heads, decoder: Decoder, seed: int) -> PyTree:
  key = jax.random.fold_in(jax.random.key(seed), int(Stream.HEADS))
  return heads.init(key, decoder.arch.width, decoder.arch.vocab_size)
