"""The annotators that the core itself uses."""

from collections.abc import Sequence

import numpy as np

from rl_lm.rollout.seams import Handle
from rl_lm.types import Episode


def old_logprobs(episodes: Sequence[Episode], run: Handle) -> dict[str, list[np.ndarray]]:
  """Adds the learner's log-probs from before it updates on this batch."""
  return {"old_logprob": run.logprobs(episodes)}


def sampler_as_old(episodes: Sequence[Episode], run: Handle) -> dict[str, list[np.ndarray]]:
  """For stale batches, whose weights are gone. Today's would make the ratio 1 and hide the lag."""
  return {"old_logprob": [episode.columns["sampler_logprob"] for episode in episodes]}


def reference_logprobs(episodes: Sequence[Episode], run: Handle) -> dict[str, list[np.ndarray]]:
  """Adds the reference model's log-probs."""
  return {"reference_logprob": run.logprobs(episodes, "reference")}
