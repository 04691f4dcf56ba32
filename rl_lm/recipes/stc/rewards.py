"""Grades a response outside its critiques, and scores the critiques against that grade."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ml_collections import ConfigDict

from rl_lm.recipes.stc.markup import Markup
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.seams import Collector
from rl_lm.rollout.wrappers import is_mixed
from rl_lm.types import Group, Reward, Score

FORMAT, CONSISTENCY = "critique_format", "critique_consistency"


class OutsideCritiques:
  """A `Reward` that shows another the reasoning alone, and keeps its total as R_reason.

  R_format and R_crit are only parts of the score, since they must not be summed into one number.
  """

  def __init__(self, reward: Reward, config: ConfigDict | None = None) -> None:
    self._reward, self._markup = reward, Markup.of(config)
    self._correct_at = config.eval.correct_at if config else 1.0

  def __getattr__(self, name: str) -> Any:
    """The loop asks a reward for its `name` and its `functions`."""
    if name.startswith("_"):
      raise AttributeError(name)
    return getattr(self._reward, name)

  def __call__(self, episodes: Group) -> list[Score]:
    return self.begin(episodes)()

  def begin(self, episodes: Group) -> Callable[[], list[Score]]:
    """Lets a reward that waits for a server go on in the background."""
    bare = [dataclasses.replace(e, text=self._markup.reasoning(e.text)) for e in episodes]
    if hasattr(self._reward, "begin"):
      finish = self._reward.begin(bare)
      return lambda: self._with_parts(episodes, finish())
    return lambda: self._with_parts(episodes, self._reward(bare))

  def _with_parts(self, episodes: Group, scores: Sequence[Score]) -> list[Score]:
    return [self._scored(e.text, score) for e, score in zip(episodes, scores, strict=True)]

  def _scored(self, text: str, score: Score) -> Score:
    if score.total is None:
      return score
    verdicts = [step.verdict for step in self._markup.steps(text)] or [None]
    parts = {
      FORMAT: sum(verdict is not None for verdict in verdicts) / len(verdicts),
      CONSISTENCY: float(verdicts[-1] == score.is_correct(self._correct_at)),
    }
    return dataclasses.replace(score, parts={**score.parts, **parts})


def outside_critiques(collect: Collector, *, config: ConfigDict | None = None) -> GroupCollector:
  """Returns the default collector, with `OutsideCritiques` round its reward."""
  if not isinstance(collect, GroupCollector):
    raise ValueError("the collector that reads critiques must be the first in the list.")
  if collect.environment:
    raise ValueError("critiques are read from a single turn. Unset rollout.environment.")
  reward = OutsideCritiques(collect.reward, config) if collect.reward else None
  collect = dataclasses.replace(collect, reward=reward)
  if config and config.advantage.name == "stc_advantage":
    vars(collect)["keeps"] = _teaches_something  # For `dynamic_sampling`.
  return collect


def _teaches_something(group: Group) -> bool:
  """Equal answers still train the critic, if their last verdicts differ."""
  return is_mixed(group) or len({e.score.parts.get(CONSISTENCY) for e in group} - {None}) > 1
