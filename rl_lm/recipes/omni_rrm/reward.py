"""The reward for a record: its format, its agreement with the label, and its rationale."""

import dataclasses
from collections.abc import Sequence

from rl_lm.errors import UserError
from rl_lm.options import check_at_least
from rl_lm.recipes.omni_rrm.record import CRITERIA, Record, compares
from rl_lm.types import Episode, Example, Group, Outcome, Score


def preference_reward(record: Record | None, label: str, scores: Sequence[float] | None) -> float:
  """R_pref = 0.6 d + 0.4 (1 - the scores' errors / 10), or d alone if the label has no scores.

  d is 1 for the label's verdict and -1 for any other. With no consistent verdict, R_pref is -1.
  """
  if not (record and record.verdict and record.scores):
    return -1.0
  direction = 1.0 if record.verdict == label else -1.0
  if not scores:
    return direction
  error = sum(abs(own - gold) for own, gold in zip(record.scores, scores, strict=True))
  return 0.6 * direction + 0.4 * (1 - error / 10)


def rationale_reward(record: Record | None) -> float:
  """R_rub = 0.8 x the share of criteria with a passage + 0.2 x the share where that compares."""
  if record is None:
    return -1.0
  passages = record.passages.values()
  return (0.8 * len(passages) + 0.2 * sum(map(compares, passages))) / len(CRITERIA)


@dataclasses.dataclass(frozen=True)
class RubricReward:
  """R = `format` x R_fmt + `preference` x R_pref + `rationale` x R_rub."""

  format: float = 0.4
  preference: float = 0.4
  rationale: float = 0.2

  needs_answer = True
  needs_timeout = False

  def __post_init__(self) -> None:
    check_at_least(0, "rubric", **vars(self))

  def check_examples(self, examples: Sequence[Example]) -> None:
    """Refuses rows that are not questions for a judge."""
    if odd := next((e for e in examples if "scores" not in e.fields), None):
      raise UserError(f"{odd.id}: the reward rubric needs data.row_function=rubric_pair.")

  def __call__(self, episodes: Group) -> list[Score]:
    return [self._score(episode) for episode in episodes]

  def _score(self, episode: Episode) -> Score:
    record, label = Record.parse(episode.text), str(episode.example.answer)
    parts = {
      "format": record.format_share if record else 0.0,
      "preference": preference_reward(record, label, episode.example.fields["scores"]),
      "rationale": rationale_reward(record),
    }
    verdict = record and record.verdict
    outcome = Outcome.CORRECT if verdict == label else Outcome.WRONG
    total = sum(getattr(self, name) * part for name, part in parts.items())
    return Score(total, parts, outcome if verdict else Outcome.MALFORMED)
