"""The reward `story_reward`. It never reads a reference ending."""

import difflib
from collections.abc import Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from rl_lm.config import options_of
from rl_lm.errors import UserError, choose
from rl_lm.options import check_at_least
from rl_lm.recipes.rrr.judge import Finding, Story, StoryJudge
from rl_lm.recipes.rrr.sentences import ending_of, sentences_of, words_of
from rl_lm.recipes.rrr.wording import CRITERIA
from rl_lm.recipes.teachers import check_ready
from rl_lm.rewards.judges import Judge
from rl_lm.types import Episode, Example, Group, Outcome, Reward, Score

FLOOR = 1.0


class Measure(NamedTuple):
  """The method of `StoryJudge` that finds it, its best value, and all the scores that gives."""

  method: str
  best: int
  scores: tuple[str, ...]


MEASURES = {
  "narrativity": Measure("narrativity", 5, ("narrativity",)),
  "min_lrc": Measure("ratings", 3, (*CRITERIA, "min_lrc")),
}


class StoryReward:
  """A judge's score for the premise, the counterfactual and the response as one story.

  A story that the judge gave no readable answer on has no score. One is `correct` if each of its
  measures rounds to the best.

  Args:
    config: Its section `judge` has the options of `StoryJudge`.
    measures: `narrativity`, `min_lrc`, or both with a comma between, which adds them.
    max_sentences: A longer ending gets the floor unjudged, as does an empty or cut-off one.
    judge: In place of the config's.
  """

  def __init__(
    self,
    config: ConfigDict | None = None,
    *,
    measures: str = "narrativity",
    max_sentences: int = 3,
    judge: StoryJudge | Judge | None = None,
  ) -> None:
    names = (name.strip() for name in measures.split(","))
    self._measures = {name: choose("story_reward.measures", name, MEASURES) for name in names}
    check_at_least(1, "story_reward", max_sentences=max_sentences)
    self._max_sentences, self._ready = max_sentences, False
    if judge is None:
      judge = StoryJudge(**options_of(config, "judge") if config else {})
    self.judge = judge if isinstance(judge, StoryJudge) else StoryJudge(judge)
    self.concurrent = getattr(self.judge.model, "concurrent", False)
    self.needs_timeout = getattr(self.judge.model, "needs_timeout", True)

  def check_examples(self, examples: Sequence[Example]) -> None:
    """Refuses what is not a story, before any weights are loaded."""
    for example in examples[:1]:
      for name in ("premise", "counterfactual", "original_ending"):
        if not isinstance(example.fields.get(name), str):
          raise UserError(f"{example.id} has no text {name!r}. Set data.row_function=retelling.")

  def check_ready(self) -> None:
    """Raises a `UserError` if the judge's server does not answer."""
    if not self._ready:
      check_ready(self.judge.model)
    self._ready = True

  def __call__(self, episodes: Group) -> list[Score]:
    stories = [self.story_of(episode) for episode in episodes]
    distinct = list(dict.fromkeys(filter(None, stories)))
    found = [getattr(self.judge, measure.method)(distinct) for measure in self._measures.values()]
    findings = dict(zip(distinct, zip(*found, strict=True), strict=True))
    return [
      self._judged(episode, findings[story]) if story else self._floored(episode)
      for episode, story in zip(episodes, stories, strict=True)
    ]

  def story_of(self, episode: Episode) -> Story | None:
    """Returns the sentences that the judge is shown, or None for an ending that gets the floor."""
    ending, fields = sentences_of(ending_of(episode.text)), episode.example.fields
    if episode.truncated or not 0 < len(ending) <= self._max_sentences:
      return None
    return fields["premise"], fields["counterfactual"], *ending

  def _judged(self, episode: Episode, findings: Sequence[Any]) -> Score:
    if failures := [finding for finding in findings if not isinstance(finding, Finding)]:
      return Score(None, error=failures[0].cause)
    parts = {name: x for finding in findings for name, x in finding.scores.items()}
    parts |= {"retried": any(finding.retried for finding in findings), **copying(episode)}
    best = all(parts[name] > measure.best - 0.5 for name, measure in self._measures.items())
    total = sum(parts[name] for name in self._measures)
    return Score(total, parts, Outcome.CORRECT if best else Outcome.WRONG)

  def _floored(self, episode: Episode) -> Score:
    parts = {name: FLOOR for measure in self._measures.values() for name in measure.scores}
    return Score(FLOOR * len(self._measures), parts | copying(episode), Outcome.MALFORMED)


def copying(episode: Episode) -> dict[str, float]:
  """Returns whether the response has just the original ending's words, and how like them it is."""
  new, old = words_of(ending_of(episode.text)), words_of(episode.example.fields["original_ending"])
  likeness = difflib.SequenceMatcher(None, new, old, autojunk=False).ratio()
  return {"copied": float(new == old), "like_original": likeness}


def judge_in(reward: Reward | None) -> StoryJudge | None:
  """Returns the judge of a run's `StoryReward`, if it has one."""
  terms = getattr(reward, "functions", ())
  return next((term.judge for term in terms if isinstance(term, StoryReward)), None)
