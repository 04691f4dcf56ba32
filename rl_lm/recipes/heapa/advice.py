"""Warnings of settings under which HeaPA runs, but does no good."""

import math
from collections.abc import Iterable, Sequence

from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.recipes.heapa.options import Options
from rl_lm.recipes.heapa.variants import variant_of
from rl_lm.types import Episode, Example

_ENOUGH_VARIANTS, _ENOUGH_AUDITS = 32, 4


def warn(text: str) -> None:
  """Logs a warning on the first host."""
  if hosts.is_first():
    logging.warning("heapa: %s", text)


class Advice:
  """Gives each warning once, and those that the config shows at once. It changes no result."""

  def __init__(self, config: ConfigDict, options: Options, examples: Sequence[Example]) -> None:
    self._range, self._variants = options.reward_range, 0
    self._audits: list[bool] = []
    self._given: set[str] = set()
    first_pass = math.ceil(len(examples) / config.rollout.prompts_per_step)
    if 0 < config.rl.steps <= first_pass and "dynamic_sampling" not in config.rollout.collector:
      warn(
        f"Each of the {len(examples)} prompts is drawn once before any variant or any scored "
        f"prompt is. That takes {first_pass} steps, and rl.steps is {config.rl.steps}. Raise it or "
        "rollout.prompts_per_step, or use fewer prompts."
      )
    kept = variant_of(examples[0], 0, "", "", options.keep_columns).fields
    lost = [name for name in examples[0].fields if name not in kept]
    if options.variants and lost and ":" in config.reward.name:
      warn(
        f"Variants will lack the columns {', '.join(lost)}. If your reward reads one that also "
        "holds for a variant, name it in heapa.keep_columns."
      )

  def see_rewards(self, episodes: Iterable[Episode]) -> None:
    """Notes a batch's rewards, without their length terms."""
    low, high = self._range
    if odd := [x for e in episodes if (x := e.score.merit) is not None and not low <= x <= high]:
      self._once("range", f"A reward of {odd[0]:g} lies outside heapa.reward_range={self._range}.")

  def see_variants(self, lines: Sequence[str], accepted: int) -> None:
    """Notes a batch's lines of the log, and how many variants the run has accepted."""
    self._variants += len(lines)
    if self._variants >= _ENOUGH_VARIANTS and not accepted:
      self._once("variants", f"No variant has been accepted yet. The last was: {lines[-1]}")

  def see_audit(self, right: bool) -> None:
    """Notes whether the teacher's answer to a training prompt was right."""
    self._audits.append(right)
    if len(self._audits) >= _ENOUGH_AUDITS and 3 * self._audits.count(False) > len(self._audits):
      self._once(
        "teacher",
        f"The teacher solved {sum(self._audits)} of the {len(self._audits)} training prompts that "
        "it answered, and its answers to variants become gold. Name a stronger teacher.model.",
      )

  def _once(self, topic: str, text: str) -> None:
    if topic not in self._given:
      self._given.add(topic)
      warn(text)
