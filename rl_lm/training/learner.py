"""One optimizer step on a minibatch of episodes."""

import functools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import logging
from jax.sharding import Mesh

from rl_lm import hosts
from rl_lm.data.packing import pack
from rl_lm.mesh import shard_rows, weight_shardings
from rl_lm.model import lora
from rl_lm.model.decoder import Decoder
from rl_lm.model.fused_attention import attention_for
from rl_lm.model.token_stats import batch_stats
from rl_lm.objectives import episode_weights
from rl_lm.programs import shared_if_built
from rl_lm.training.contracts import loss_and_tallies
from rl_lm.training.mismatch import bound_tallies, divergences
from rl_lm.training.run import Run
from rl_lm.training.updates import abstract_heads, heads_update, model_update, new_heads
from rl_lm.types import Batch, Episode, Objective, PyTree, Tally

# Adam squares a gradient, and ISO first multiplies it by singular values. Neither may overflow.
_LARGEST_NORM = 1e12

# A microbatch's metrics, and its `divergences`.
_Results: TypeAlias = tuple[Mapping[str, Tally], jax.Array | None]


_norm = jax.jit(optax.tree.norm)


class Learner:
  """Trains one of the run's models, adding up the gradients of microbatches before each step.

  Args:
    run: Holds the weights and the optimizer's state, which each update replaces.
    objective: What to minimise.
    optimizer: How.
    temperature: At which log-probs are taken.
    max_new_tokens: The length that the constant reductions divide by.
    model: The name of the one to train. The objective's heads, if any, are trained with it.
  """

  def __init__(
    self,
    run: Run,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    temperature: float = 1.0,
    max_new_tokens: int = 1,
    model: str = "policy",
  ) -> None:
    self.run, self.objective, self.model = run, objective, model
    self._max_new_tokens, where = max_new_tokens, (run.decoder, run.mesh)
    self.accumulate = shared_if_built(_Gradient, objective, *where, temperature).accumulate
    self.updates = {model: shared_if_built(model_update, optimizer, *where)}
    if objective.heads:
      self.updates["heads"] = shared_if_built(heads_update, objective, *where)
    self.abstract_state = self.updates[model].abstract_state
    self.init_state = self.updates[model].init

  def start(self) -> None:
    """Makes new heads, if the objective has any, and the optimizers' first states."""
    run, heads = self.run, self.objective.heads
    run.params.pop("heads", None)
    run.optimizer_states.clear()
    if heads:
      run.params["heads"] = new_heads(heads, run.decoder, run.mesh, run.seed)
    for name, update in self.updates.items():
      run.optimizer_states[name] = update.init(lora.split(run.params[name])[0])

  def sampler_head(self) -> jax.Array | None:
    """Returns a copy of the output head, if the objective must rebuild the sampler's logits."""
    if not self.objective.needs_sampler_distribution:
      return None
    return jnp.copy(self.run.sampler_decoder.head(self.run.params["policy"]))

  def gradient(
    self, episodes: Sequence[Episode], sampler_head: jax.Array | None = None
  ) -> tuple[PyTree, list[Mapping[str, Tally]]]:
    """Returns the minibatch's gradient, and each microbatch's metrics and share of the loss.

    The first also has the estimates of the error bounds, which are of the minibatch as a whole.
    The heads' part of the gradient is under `heads`.
    """
    run = self.run
    run.check_fit(episodes)
    lengths = np.array([episode.chosen.sum() for episode in episodes], int)
    # Denominators are fixed before anything is skipped, so skipping changes no result.
    weights = episode_weights(self.objective.reduction, lengths, self._max_new_tokens)
    needed = [i for i, episode in enumerate(episodes) if self._has_gradient(episode)]
    coefficients = {name: np.float32(value) for name, value in run.coefficients.items()}
    episodes = [episodes[i] for i in needed]
    gradient = self.joined({name: update.zeros() for name, update in self.updates.items()})
    params, together, results, places = self.joined(run.params), self.objective.together, [], []
    packed = pack(episodes, weights[needed], run.row_tokens, run.rows, together, run.encoders)
    for batch, place in packed:
      gradient, result = self.accumulate(
        gradient, params, shard_rows(run.mesh, batch), coefficients, sampler_head
      )
      results.append(result)
      places.append(place)
    if not results:
      return gradient, []
    (first, *rest), measured = zip(*hosts.fetch(results), strict=True)
    return gradient, [first | bound_tallies(episodes, measured, places), *rest]

  def update(
    self, episodes: Sequence[Episode], sampler_head: jax.Array | None = None
  ) -> list[Mapping[str, Tally]]:
    """Takes one step, unless it is not finite."""
    gradient, tallies = self.gradient(episodes, sampler_head)
    norm = float(_norm(gradient))
    gradients = {"heads": gradient.pop("heads", None), self.model: gradient}
    if norm < _LARGEST_NORM and all(self._apply(name, gradients[name]) for name in self.updates):
      own = {"loss": Tally(0, 1), "grad_norm": Tally(norm, 1), "skipped_updates": Tally(0, 1)}
      return [*tallies, own]
    logging.warning(
      "Step %d: an update is not finite (gradient norm %g), so it was not applied.",
      *(self.run.step + 1, norm),
    )
    return [{"skipped_updates": Tally(1, 1)}]

  def joined(self, trees: Mapping[str, PyTree]) -> PyTree:
    """Returns the model's tree with the heads' inside it, as `accumulate` takes them."""
    return trees[self.model] | ({"heads": trees["heads"]} if self.objective.heads else {})

  def _apply(self, name: str, gradient: PyTree) -> jax.Array:
    """Returns whether the result was finite, and so was kept."""
    params, states = self.run.params, self.run.optimizer_states
    trained, frozen = lora.split(params[name])
    trained, states[name], applied = self.updates[name].apply(trained, states[name], gradient)
    params[name] = lora.join(trained, frozen)
    return applied

  def _has_gradient(self, episode: Episode) -> bool:
    return self.objective.needs_zero_advantages or bool(episode.columns["advantage"].any())


class _Gradient:
  """The program that adds a microbatch's gradient to a sum. Runs may share it."""

  def __init__(
    self, objective: Objective, decoder: Decoder, mesh: Mesh, temperature: float
  ) -> None:
    self._objective, self._temperature = objective, temperature
    self._batch_stats = functools.partial(batch_stats, decoder, attention_for(decoder, mesh))
    trained = lora.split(decoder.abstract_params())[0]
    if objective.heads:
      trained = trained | {"heads": abstract_heads(objective.heads, decoder, mesh)}
    weights = weight_shardings(mesh, trained)
    self.accumulate = jax.jit(self._add_gradient, donate_argnums=0, out_shardings=(weights, None))

  def _add_gradient(
    self,
    total: PyTree,
    params: PyTree,
    batch: Batch,
    coefficients: Mapping[str, jax.Array],
    sampler_head: jax.Array | None,
  ) -> tuple[PyTree, _Results]:
    heads = self._objective.heads
    trained, frozen = lora.split(params)
    trained = trained | ({"heads": params["heads"]} if heads else {})

    def loss_of(trained: PyTree) -> tuple[PyTree, _Results]:
      params = lora.join(trained, frozen)
      stats, out = self._batch_stats(params, batch, self._temperature, sampler_head, heads)
      loss, metrics = loss_and_tallies(self._objective, stats, batch, coefficients)
      # A share of the loss counts no sample: the minibatch as a whole counts one.
      metrics = {**metrics, "loss": Tally(loss, 0)}
      return (loss, out.layer_weights), (metrics, divergences(stats, batch))

    _, backward, results = jax.vjp(loss_of, trained, has_aux=True)
    # The layers' gradients are added into their running sum in place.
    (gradient,) = backward((jnp.ones(()), total["layers"]))
    others = {
      name: optax.tree.add(total[name], gradient[name]) for name in total if name != "layers"
    }
    return gradient | others, results
