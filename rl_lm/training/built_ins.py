"""The annotators and the hook that the core itself uses."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from rl_lm.optim import spectrum_drift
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


@dataclasses.dataclass(frozen=True)
class MeasureSpectrum:
  """Under ISO, logs how far the singular values have really moved, now and then and at the end."""

  every: int
  last_step: int

  def __call__(self, run: Handle, metrics: Mapping[str, float]) -> dict[str, float] | None:
    due = run.step % self.every == 0 or run.step == self.last_step
    if not due or "iso_drift_estimate" not in metrics:
      return None
    drift = spectrum_drift(run.params["policy"], run.optimizer_states["policy"])
    return {"spectrum_drift": float(drift)}
