"""Grades a response as correct, abstaining, wrong or malformed, and prices each outcome.

The ternary reward is Reinforced Hesitation (Mohamadi, Wang and Li, arXiv 2511.11500).
"""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from rl_lm.errors import UserError
from rl_lm.rewards.checkers import Checker, fold
from rl_lm.rewards.maths import marked_answer
from rl_lm.types import Episode, Example, Group, Outcome, Score

ABSTENTION = "I don't know"

# Returns the text to check, or the outcome if the response's form already settles it.
AnswerFormat: TypeAlias = Callable[[str], str | Outcome]

_PHRASE = fold(ABSTENTION)
_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_TAGGED = re.compile(r"\s*<think>.*</think>\s*<answer>(.*)</answer>\s*", re.DOTALL)
_SENTENCE_END = re.compile(r"[.!?]\s|\n")


def _read_block(block: str) -> str | Outcome:
  folded = fold(block)
  if folded == _PHRASE:
    return Outcome.ABSTAIN
  return Outcome.MALFORMED if not folded or _PHRASE in folded else block.strip()


def read_tags(text: str) -> str | Outcome:
  """Requires one `<think>` block, then one `<answer>` block, and nothing else."""
  match = all(text.count(tag) == 1 for tag in _TAGS) and _TAGGED.fullmatch(text)
  return _read_block(match[1]) if match else Outcome.MALFORMED


def read_free(text: str) -> str | Outcome:
  """Takes the last `<answer>` block, or else the whole text, which abstains by its last words."""
  _, opened, block = text.rpartition("</answer>")[0].rpartition("<answer>")
  if opened:
    return _read_block(block)
  ending = _SENTENCE_END.split(text.rstrip(' \t\r\n.!*_"$}])\\'))[-1]
  if not fold(ending).endswith(_PHRASE):
    return text.strip() or Outcome.MALFORMED
  # Numbers in the reasoning are working. One that is marked, or beside the phrase, is a hedge.
  marked = marked_answer(text)
  hedged = any(c.isdigit() for c in ending) or (marked and _PHRASE not in fold(marked))
  return Outcome.MALFORMED if hedged else Outcome.ABSTAIN


ANSWER_FORMATS: Mapping[str, AnswerFormat] = {"free": read_free, "tags": read_tags}

BINARY_VALUES = {outcome: float(outcome is Outcome.CORRECT) for outcome in Outcome}


def ternary_values(error_penalty: float) -> dict[Outcome, float]:
  """Returns +1, 0, -penalty and -1.5 penalty. Answering pays if p > penalty / (1 + penalty)."""
  return {
    Outcome.CORRECT: 1.0,
    Outcome.ABSTAIN: 0.0,
    Outcome.WRONG: 0.0 - error_penalty,
    # With no penalty the paper's format term vanishes, and nothing would keep the format.
    Outcome.MALFORMED: -1.5 * error_penalty if error_penalty else -0.5,
  }


def penalty_statement(error_penalty: float) -> str:
  """Returns `ternary_values` in words, for the control that is told the penalty but not trained."""
  wrong = 0.0 - error_penalty
  return f'A right answer scores 1, a wrong answer scores {wrong:g}, and "{ABSTENTION}" scores 0.'


@dataclasses.dataclass(frozen=True)
class OutcomeReward:
  """A `Reward` that grades each episode against its example's answer.

  Attributes:
    values: The reward for each outcome.
    read: Finds the answer in the response.
    check: Compares it with the gold answer.
    truncated_is_malformed: If False, a cut-off response is graded as it stands.
  """

  values: Mapping[Outcome, float]
  read: AnswerFormat
  check: Checker
  truncated_is_malformed: bool = False
  needs_answer = True

  def __call__(self, episodes: Group) -> list[Score]:
    return [self._score(episode) for episode in episodes]

  def check_gold(self, examples: Sequence[Example]) -> None:
    """Raises if it can read none of these gold answers, as with the wrong column or checker."""
    errors = []
    for example in examples:
      try:
        self.check("0", example.answer or "")
        return
      except UserError as error:
        errors.append(f"{example.id}: {error}")
    if errors:
      raise UserError(errors[0])

  def _score(self, episode: Episode) -> Score:
    try:
      outcome = self._grade(episode)
    except Exception as error:
      return Score(None, error=f"{type(error).__name__}: {error}")
    return Score(self.values[outcome], outcome=outcome)

  def _grade(self, episode: Episode) -> Outcome:
    if episode.example.answer is None:
      raise UserError("The example has no gold answer. Set data.answer_field.")
    if episode.truncated and self.truncated_is_malformed:
      return Outcome.MALFORMED
    answer = self.read(episode.text)
    if isinstance(answer, Outcome):
      return answer
    verdict = self.check(answer, episode.example.answer)
    if verdict is None:
      return Outcome.MALFORMED
    if verdict not in (True, False):
      raise UserError(f"reward.checker returned {verdict!r}. Return True, False or None.")
    return Outcome.CORRECT if verdict else Outcome.WRONG
