"""Consistency in evaluations, where the judge may be another, and its outages cost no sample."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence

from absl import logging
from ml_collections import ConfigDict

from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.recipes.clarity.rewards import Consistency, case_of
from rl_lm.recipes.teachers import is_set, unload
from rl_lm.rewards import RewardSpec
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.seams import Collector, Handle, declares
from rl_lm.training.failures import describe_failures
from rl_lm.types import Episode, Example, Group, Outcome, Reward, Score

SECTION = "eval_judge"


@declares(only_evaluates=True)
def judge_consistency(
  collect: Collector, *, config: ConfigDict, reward_named: Callable[[RewardSpec], Reward]
) -> Collector:
  """Grades by `choice_set` alone, and adds the judge's findings to the scores' parts.

  The judge is that of the section `eval_judge` if that is set, and else the one of training.
  """
  if not isinstance(collect, GroupCollector):
    raise UserError("judge_consistency must come first in eval.collector.")
  options = options_of(config, SECTION)
  own = is_set(options, ask="set")
  shared = [f for f in getattr(collect.reward, "functions", ()) if isinstance(f, Consistency)]
  if own:
    consistency = Consistency(section=SECTION, **options)
  else:
    consistency = shared[0] if shared else Consistency(config)
  consistency.check_ready()
  graded = dataclasses.replace(collect, reward=reward_named("choice_set"))
  judge = reward_named(consistency)

  def collect_and_judge(examples: Sequence[Example], run: Handle) -> list[Group]:
    groups = graded(examples, run)
    judged = run.score(judge, groups, len(groups))
    if own:
      unload(consistency.judge)
    if report := describe_failures(judged):
      logging.warning("These count as outages, and not as inconsistent: %s", report)
    return [
      [_with_findings(episode, found.score) for episode, found in zip(*pair, strict=True)]
      for pair in zip(groups, judged, strict=True)
    ]

  return collect_and_judge


def _with_findings(episode: Episode, found: Score) -> Episode:
  parts = {name: found.parts[name] for name in ("consistent", "unreadable") if name in found.parts}
  score = dataclasses.replace(episode.score, parts={**episode.score.parts, **parts})
  return dataclasses.replace(episode, score=score)


def consistency_rates(groups: Sequence[Group], run: Handle) -> dict[str, float | None]:
  """Returns the shares of responses that are consistent, also correct, and structured.

  Those that met an outage are taken to be like those that the judge did read. Merely leaving them
  out would give more weight to the malformed ones, which are inconsistent without its help.
  """
  episodes = [episode for group in groups for episode in group]
  asked = [episode for episode in episodes if case_of(episode)]
  correct = [episode for episode in asked if episode.score.outcome == Outcome.CORRECT]
  rates: dict[str, float | None] = {}
  for name, among, part in (
    ("consistency", asked, "consistent"),
    ("correct_and_consistent", correct, "consistent"),
    ("structured", episodes, "structured"),
    ("unreadable", asked, "unreadable"),
  ):
    known = [episode.score.parts[part] for episode in among if part in episode.score.parts]
    share = len(among) / len(episodes)
    rates[name] = None if among and not known else share * statistics.fmean(known or [0])
  outages = sum("consistent" not in episode.score.parts for episode in asked)
  return rates | {"judge_outages": outages / len(episodes)}
