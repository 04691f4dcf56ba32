"""The annotators that the core itself uses."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rl_lm.rollout.seams import Annotator, Handle
from rl_lm.types import Advantage, Episode, Objective, needs_reference


def needed_annotators(
  config: ConfigDict, objective: Objective, advantage: Advantage | None = None
) -> list[Annotator]:
  """Returns those whose columns the objective and the advantage read."""
  annotators: list[Annotator] = []
  if reads_heads := objective.heads and objective.heads.needs_old:
    annotators.append(OldOutputs(objective))
  if objective.needs_old and config.rollout.max_staleness and not objective.corrects_sampler:
    annotators.append(sampler_as_old)
  elif objective.needs_old and config.rl.minibatches * config.rl.epochs > 1 and not reads_heads:
    annotators.append(old_logprobs)
  if needs_reference(objective, advantage):
    annotators.append(reference_logprobs)
  return annotators


def old_logprobs(episodes: Sequence[Episode], run: Handle) -> dict[str, list[np.ndarray]]:
  """Adds the learner's log-probs from before it updates on this batch."""
  return {"old_logprob": run.logprobs(episodes)}


@dataclasses.dataclass(frozen=True)
class OldOutputs:
  """Adds those log-probs and, from the same pass, what the heads say, such as `old_value`."""

  objective: Objective

  def __call__(self, episodes: Sequence[Episode], run: Handle) -> dict[str, list[np.ndarray]]:
    return {f"old_{name}": x for name, x in run.outputs(episodes, self.objective).items()}


def sampler_as_old(episodes: Sequence[Episode], run: Handle) -> dict[str, list[np.ndarray]]:
  """For stale batches, whose weights are gone. Today's would make the ratio 1 and hide the lag."""
  return {"old_logprob": [episode.columns["sampler_logprob"] for episode in episodes]}


def reference_logprobs(episodes: Sequence[Episode], run: Handle) -> dict[str, list[np.ndarray]]:
  """Adds the reference model's log-probs."""
  return {"reference_logprob": run.logprobs(episodes, "reference")}
