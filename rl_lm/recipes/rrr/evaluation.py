"""Scores evaluations on every measure, by a judge that need not be the one of training."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Sequence

from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.recipes.rrr.judge import OPTIONS, StoryJudge
from rl_lm.recipes.rrr.reward import FLOOR, MEASURES, StoryReward, copying, judge_in
from rl_lm.recipes.rrr.sentences import words_of
from rl_lm.recipes.teachers import is_set, unload
from rl_lm.rewards import RewardSpec
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.seams import Collector, Handle, declares
from rl_lm.types import Example, Group, Outcome, Reward

SECTION = "eval_judge"
_SAME_JUDGE = (
  "The judge of training also scores the evaluation, so a policy that fools it will look good. "
  f"Name another in {SECTION}.model."
)
_SCORES = [name for measure in MEASURES.values() for name in measure.scores]


@declares(only_evaluates=True)
def judge_stories(
  collect: Collector, *, config: ConfigDict, reward_named: Callable[[RewardSpec], Reward]
) -> Collector:
  """Grades by the sum of both measures, in place of the training reward.

  The judge is that of the section `eval_judge` if that is set, and else the one of training.
  """
  if not isinstance(collect, GroupCollector):
    raise UserError("judge_stories must come first in eval.collector.")
  options = options_of(config, SECTION)
  own = is_set(options, **OPTIONS)
  judge = StoryJudge(section=SECTION, **options) if own else judge_in(collect.reward)
  settings = options_of(config, "story_reward")
  settings.update(measures=",".join(MEASURES), judge=judge)
  stories = StoryReward(config, **settings)
  graded = dataclasses.replace(collect, reward=reward_named(stories))
  if config.data.eval or config.data.validation:
    stories.check_ready()

  def collect_and_judge(examples: Sequence[Example], run: Handle) -> list[Group]:
    stories.check_examples(examples)
    if not own and run.step and hosts.is_first():
      logging.log_first_n(logging.WARNING, _SAME_JUDGE, 1)
    groups: list[Group] = [list(group) for group in graded(examples, run)]
    if own:
      unload(stories.judge.model)
    return groups

  return collect_and_judge


def story_figures(groups: Sequence[Group], run: Handle) -> dict[str, float | None]:
  """Returns the means of the judge's scores and of `copying`, and the share of distinct word pairs.

  Stories that the judge failed on are taken to be like those that it read. Merely leaving them out
  would give more weight to the floored ones, which are scored without its help.
  """
  episodes = [episode for group in groups for episode in group]
  asked = [episode.score for episode in episodes if episode.score.outcome != Outcome.MALFORMED]
  figures: dict[str, float | None] = {}
  for name in _SCORES:
    above = [score.parts[name] - FLOOR for score in asked if name in score.parts]
    share = len(asked) / len(episodes)
    figures[name] = None if asked and not above else FLOOR + share * statistics.fmean(above or [0])
  copies = list(map(copying, episodes))
  figures |= {name: statistics.fmean(copy[name] for copy in copies) for name in copies[0]}
  pairs = [pair for episode in episodes for pair in itertools.pairwise(words_of(episode.text))]
  return figures | {
    "distinct_2": len(set(pairs)) / len(pairs) if pairs else None,
    "judge_failures": sum(score.total is None for score in asked) / len(episodes),
  }
