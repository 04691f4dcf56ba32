"""The objective of supervised fine-tuning."""

from collections.abc import Hashable, Mapping

import jax

from rl_lm.objectives._names import check_name
from rl_lm.objectives.reductions import REDUCTIONS
from rl_lm.objectives.segments import tally, weighted_total
from rl_lm.types import Batch, Objective, Tally, TokenStats


def supervised_objective(
  *, reduction: str = "token_mean", axis_name: Hashable | None = None
) -> Objective:
  """Returns the negative log-likelihood, -sum(weight * logprob), with its token mean as `nll`.

  Args:
    reduction: A name in `REDUCTIONS`.
    axis_name: A `pmap` or `shard_map` axis to sum the loss and the metric over.
  """
  check_name("reduction", reduction, REDUCTIONS)

  def loss(
    stats: TokenStats, batch: Batch, coefficients: Mapping[str, jax.Array]
  ) -> tuple[jax.Array, Mapping[str, Tally]]:
    del coefficients
    result = weighted_total(-stats.logprob, batch), {"nll": tally(-stats.logprob, batch.mask)}
    return result if axis_name is None else jax.lax.psum(result, axis_name)

  return Objective(loss, reduction=reduction, needs_old=False)
