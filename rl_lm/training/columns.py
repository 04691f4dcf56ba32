"""Adds per-token columns to a batch's episodes, and checks that the hosts have the same."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl_lm import hosts
from rl_lm.rollout.seams import Annotator
from rl_lm.training.run import Run
from rl_lm.types import Advantage, Group


def annotated(groups: Sequence[Group], annotator: Annotator, run: Run) -> list[Group]:
  """Adds the annotator's columns."""
  columns = annotator([episode for group in groups for episode in group], run)
  values = {name: iter(column) for name, column in columns.items()}
  return [
    [episode.with_columns(**{name: next(v) for name, v in values.items()}) for episode in group]
    for group in groups
  ]


def with_advantages(groups: Sequence[Group], advantage: Advantage) -> list[Group]:
  """Adds the column `advantage`, and any others that come with it."""

  def columns(result: Any) -> dict[str, np.ndarray]:
    named = result if isinstance(result, Mapping) else {"advantage": result}
    return {name: np.asarray(values, np.float32) for name, values in named.items()}

  return [
    [episode.with_columns(**columns(result)) for episode, result in zip(*pair, strict=True)]
    for pair in zip(groups, advantage(groups), strict=True)
  ]


def check_hosts_agree(groups: Sequence[Group], run: Run) -> None:
  """Each host gives its devices their part of the batch, so a difference would pass unseen."""

  def digest() -> bytes:
    found = hashlib.sha256(repr(run.coefficients).encode())
    for episode in (episode for group in groups for episode in group):
      for values in (np.array(episode.context), episode.tokens, *episode.columns.values()):
        found.update(values.tobytes())
    return found.digest()

  hosts.check_same(
    f"the batch of step {run.step + 1}. Only rewards and environments may depend on the host, the "
    "clock or unseeded random numbers. Seed the others from run.seed and run.step.",
    digest,
  )
