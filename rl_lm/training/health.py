"""A hook that warns when the run is not learning."""

import collections
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from absl import logging
from ml_collections import ConfigDict

from rl_lm.rollout.seams import Handle

_STEPS = 5


class _Symptom(NamedTuple):
  metric: str  # A step without it says nothing either way.
  shows: Callable[[Mapping[str, float]], bool]
  what: str
  advice: str


_SYMPTOMS = (
  _Symptom(
    "flat_groups",
    lambda m: m["flat_groups"] == 1,
    "all groups are flat (equal rewards, so no advantage)",
    "See in samples.jsonl whether the prompts are too hard or too easy, or the reward misreads "
    "the answers. A warm start or a larger rollout.group_size may help.",
  ),
  _Symptom(
    "with_advantage",
    lambda m: m["with_advantage"] == 0 and m.get("grad_norm") == 0 and m.get("flat_groups") != 1,
    "no episode has an advantage, so the gradient is 0",
    "Check that advantage.name and its options suit the rewards in samples.jsonl.",
  ),
  _Symptom(
    "sampling/filled",
    lambda m: m["sampling/filled"] == 0,
    "dynamic sampling has kept no group, so there was no update",
    "See in samples.jsonl whether the prompts are too hard or too easy.",
  ),
  _Symptom(
    "truncated",
    lambda m: m["truncated"] == 1,
    "every response is truncated",
    "Raise rollout.max_new_tokens, or set rollout.stop_strings.",
  ),
  _Symptom(
    "acceptance",
    lambda m: m["acceptance"] == 0,
    "every episode is masked by the trust region",
    "Raise trust_region's thresholds, or lower the mismatch with model.dtype=float32.",
  ),
  _Symptom(
    "failed_rewards",
    lambda m: math.isnan(m["reward"]),
    "every episode is masked because its reward failed",
    "samples.jsonl has the errors.",
  ),
  _Symptom(
    "skipped_updates",
    lambda m: m["skipped_updates"] == 1,
    "every update is skipped because its gradient is not finite",
    "Check the objective, the size of the rewards and optimizer.learning_rate.",
  ),
  _Symptom(
    "outcome/abstain",
    lambda m: m["outcome/abstain"] >= 0.98,
    "abstention has collapsed to always abstaining",
    "Lower reward.error_penalty, or add prompts that the model can answer.",
  ),
  _Symptom(
    "reward/ternary",
    lambda m: m.get("outcome/abstain") == 0 and m["reward/ternary"] < 0,
    "abstention has collapsed to never abstaining, though that would earn more",
    "RL strengthens only what is sampled: show it in a warm start, by supervised.abstain_rates.",
  ),
)


class WarnIfNotLearning:
  """Warns of a symptom when it has lasted 5 steps, or all of a shorter run, then at 50, 500..."""

  def __init__(self, config: ConfigDict) -> None:
    self._due = {min(_STEPS, config.rl.steps) * 10**power for power in range(6)}
    meant = "truncated" if config.rollout.ignore_eos else None
    self._symptoms = [symptom for symptom in _SYMPTOMS if symptom.metric != meant]
    self._streaks: dict[str, int] = collections.Counter()

  def __call__(self, run: Handle, metrics: Mapping[str, float]) -> None:
    for metric, shows, what, advice in self._symptoms:
      if metric in metrics:
        self._streaks[metric] = streak = self._streaks[metric] + 1 if shows(metrics) else 0
        if streak in self._due:
          logging.warning(
            "Step %d: the run may not be learning. For %d step(s) in a row, %s. %s",
            *(run.step, streak, what, advice),
          )
