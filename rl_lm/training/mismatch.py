"""Measures how far the learner is from the sampler, and the error that this may cause."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from rl_lm.objectives import estimate_bounds
from rl_lm.types import Batch, Episode, Tally, TokenStats


def divergences(stats: TokenStats, batch: Batch) -> jax.Array | None:
  """Stacks the arguments of `estimate_bounds` that are known, shape [R, L, 1 or 3]."""
  if "sampler_logprob" not in batch.columns:
    return None
  known = stats.logprob - batch.columns["sampler_logprob"], stats.sampler_kl, stats.sampler_tv
  return jnp.stack([x for x in known if x is not None], axis=-1)


def bound_tallies(
  episodes: Sequence[Episode],
  measured: Sequence[np.ndarray | None],
  places: Sequence[Mapping[int, tuple[int, slice]]],
) -> dict[str, Tally]:
  """Puts the episodes back in their order, so that the packing has no say in the result."""
  found = {
    index: values[place][episodes[index].chosen].T
    for values, own in zip(measured, places, strict=True)
    for index, place in own.items()
    if values is not None and not episodes[index].off_policy
  }
  columns = zip(*(found[index] for index in sorted(found)), strict=True)
  return {name: Tally(x, 1) for name, x in estimate_bounds(*columns).items()} if found else {}
