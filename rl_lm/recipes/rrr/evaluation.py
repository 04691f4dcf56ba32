"""Scores evaluations on every measure, by a judge that need not be the one of training."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Sequence

from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.config import options_of
from rl_lm.recipes.rrr.judge import OPTIONS, StoryJudge
from rl_lm.recipes.rrr.reward import FLOOR, MEASURES, StoryReward, copied, judge_in
from rl_lm.recipes.rrr.sentences import words_of
from rl_lm.rewards import RewardSpec
from rl_lm.rewards.judges import judge_section
from rl_lm.rollout.seams import Collector, Handle
from rl_lm.training.failures import describe_failures
from rl_lm.types import Episode, Example, Group, Outcome, Reward, Score

SECTION = "eval_judge"
_SCORES = [name for measure in MEASURES.values() for name in measure.scores]


def judge_stories(
  collect: Collector, *, config: ConfigDict, reward_named: Callable[[RewardSpec], Reward]
) -> Collector:
  """Adds the parts `judged/NAME` to each score, whose total stays the training reward.

  They are from the judge of the section `eval_judge` if that is set, and else that of training.
  """
  options, unset = options_of(config, SECTION), judge_section(**OPTIONS)
  own = any(value != unset.get(name) for name, value in options.items())
  judge = (
    StoryJudge(section=SECTION, **options) if own else judge_in(getattr(collect, "reward", None))
  )
  settings = options_of(config, "story_reward") | {"measures": ",".join(MEASURES), "judge": judge}
  stories = StoryReward(config, **settings)
  stories.check_ready()
  reward = reward_named(stories)

  def collect_and_judge(examples: Sequence[Example], run: Handle) -> list[Group]:
    stories.check_examples(examples)
    groups = collect(examples, run)
    judged = run.score(reward, groups, len(groups))
    if (report := describe_failures(judged)) and hosts.is_first():
      logging.warning("These count as judge_failures, and not as bad stories: %s", report)
    if own and hasattr(stories.judge.model, "unload"):
      stories.judge.model.unload()
    return [
      [_with_findings(episode, found.score) for episode, found in zip(*pair, strict=True)]
      for pair in zip(groups, judged, strict=True)
    ]

  return collect_and_judge


vars(judge_stories).update(only_evaluates=True)


def _with_findings(episode: Episode, found: Score) -> Episode:
  parts = {f"judged/{name}": found.parts[name] for name in _SCORES if name in found.parts}
  parts["judged/floored"] = float(found.outcome == Outcome.MALFORMED)
  score = dataclasses.replace(episode.score, parts={**episode.score.parts, **parts})
  return dataclasses.replace(episode, score=score)


def story_figures(groups: Sequence[Group], run: Handle) -> dict[str, float | None]:
  """Returns the share of copies, that of distinct word pairs, and the means of `judge_stories`.

  Stories that the judge failed on are taken to be like those that it read. Merely leaving them out
  would give more weight to the floored ones, which are scored without its help.
  """
  episodes = [episode for group in groups for episode in group]
  pairs = [pair for episode in episodes for pair in itertools.pairwise(words_of(episode.text))]
  figures: dict[str, float | None] = {
    "copied": statistics.fmean(map(copied, episodes)),
    "distinct_2": len(set(pairs)) / len(pairs) if pairs else None,
  }
  if "judged/floored" not in episodes[0].score.parts:
    return figures
  asked = [e.score.parts for e in episodes if not e.score.parts["judged/floored"]]
  read = [parts for parts in asked if "judged/narrativity" in parts]
  for name in _SCORES:
    above = statistics.fmean([parts[f"judged/{name}"] - FLOOR for parts in read] or [0])
    figures[name] = None if asked and not read else FLOOR + above * len(asked) / len(episodes)
  return figures | {"judge_failures": (len(asked) - len(read)) / len(episodes)}
