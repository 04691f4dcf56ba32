"""Builds small packed batches by hand, with NaN in every place that is not trained."""

import jax
import numpy as np

from rl_lm import objectives
from rl_lm.types import NO_ID, Batch, Layout, TokenStats

# One shape for nearly all tests, so that they share compiled operations.
SHAPE = (4, 12)


def pack(episodes, reduction="token_mean", shape=SHAPE, filler=np.nan, limit=5):
  """Returns the stats and batch of episodes that are given as dicts of per-token values.

  Each has a `logprob`; other values may be scalars. Episodes go round the rows, and those in one
  row follow a one-token prefix with nothing between them.
  """
  episodes = [
    {"mask": True, "advantage": 1.0, "entropy": 0.0, "sampler_logprob": e["logprob"]} | e
    for e in episodes
  ]
  lengths = [np.broadcast_to(e["mask"], len(e["logprob"])).sum() for e in episodes]
  weights = objectives.episode_weights(reduction, np.array(lengths), limit)
  fields = {name: np.full(shape, filler, np.float32) for name in [*episodes[0], "weight"]}
  ids, mask, ends = np.full(shape, NO_ID, np.int32), np.zeros(shape, bool), [1] * shape[0]
  for index, (episode, weight) in enumerate(zip(episodes, weights, strict=True)):
    row = index % shape[0]
    place = row, slice(ends[row], ends[row] + len(episode["logprob"]))
    ends[row] = place[1].stop
    # Large, falling ids, as a device may hold any part of the global range.
    ids[place], mask[place] = ids.size - 1 - index, episode["mask"]
    for name, values in (episode | {"weight": weight}).items():
      fields[name][place] = np.where(mask[place], values, filler)

  stats = TokenStats(*(fields.pop(name, None) for name in TokenStats._fields))
  zeros = np.zeros(shape, np.int32)
  columns = {name: values for name, values in fields.items() if name not in Batch._fields}
  layout = Layout(ids, zeros, zeros)
  return stats, Batch(zeros, zeros, layout, mask, fields["weight"], fields["advantage"], columns)


def by_episode(values, batch):
  """Returns each episode's values at its trained tokens, in the order given to `pack`."""
  ids = batch.layout.episode
  return [np.asarray(values)[(ids == i) & batch.mask] for i in np.unique(ids[ids != NO_ID])[::-1]]


def differentiate(objective):
  """Returns (stats, batch) -> (loss, metrics, gradient with respect to the stats)."""

  def run(stats, batch, coefficients=objective.coefficients):
    loss_and_gradient = jax.value_and_grad(objective.loss, has_aux=True)
    (loss, metrics), gradient = loss_and_gradient(stats, batch, coefficients)
    return loss, metrics, gradient

  return run


def means(metrics):
  return {name: float(t.total) / float(t.samples) for name, t in metrics.items() if t.samples}
