"""Reads a table's label or number from a response, rewards it, and sums up an evaluation."""

import bisect
import collections
import itertools
import re
import statistics
from collections.abc import Iterable, Sequence

from ml_collections import ConfigDict

from rl_lm.config import options_of
from rl_lm.data.tabular import number, table_row
from rl_lm.errors import choose
from rl_lm.rewards.checkers import fold
from rl_lm.rewards.outcomes import ANSWER_FORMATS
from rl_lm.rollout.seams import Handle
from rl_lm.types import Episode, Example, Group, Outcome, Score

_BOXED = re.compile(r"\\boxed\{(?:\\text\{([^{}]*)\}|([^{}]*))\}")
_LEAD_IN = re.compile(r":|\b(?:is|be)\b|####| - ")
# After a digit, a full stop may number a list.
_FIRST_END = re.compile(r"\n|(?<=[^\d\s])[.!] ")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")


class TableAnswer:
  """A reward: 1 for the right label or a near number, `wrong` for any other, and 0 for neither.

  Args:
    config: Its `reward.answer_format` says where the answer is.
    wrong: What a well-formed wrong answer earns.
    tolerance: In regression, the error that is still right, as a share of the training range.
  """

  needs_answer = True
  needs_timeout = False

  def __init__(self, *, config: ConfigDict, wrong: float = 0.1, tolerance: float = 0.1) -> None:
    if not (0 <= wrong < 1 and tolerance >= 0):
      raise ValueError(
        "table_answer needs wrong to be at least 0 and below 1, and tolerance to be 0 or more. "
        f"They are {wrong} and {tolerance}."
      )
    self._find = choose("reward.answer_format", config.reward.answer_format, ANSWER_FORMATS)
    self._wrong, self.tolerance = wrong, tolerance

  def __call__(self, episodes: Group) -> list[Score]:
    return [self._score(episode) for episode in episodes]

  def read(self, episode: Episode) -> str | float | None:
    """Returns the allowed label or the number that the response gives, if any."""
    labels, text = table_row(episode.example).labels, self._find(episode.text)
    if isinstance(text, Outcome):
      return None
    cut = episode.truncated and "<answer>" not in episode.text.rpartition("</answer>")[0]
    found = (_label(c, labels) if labels else _number(c) for c in _candidates(text, cut))
    return next((answer for answer in found if answer is not None), None)

  def same(self, answer: str | float | None, other: str | float | None, row: Example) -> bool:
    """Whether both are one label, or numbers within the tolerance."""
    if answer is None or other is None:
      return False
    if table_row(row).labels:
      return answer == other
    return _error(answer, other, row) <= self.tolerance + 1e-12  # 0.4 - 0.3 is above 0.1.

  def _score(self, episode: Episode) -> Score:
    if (answer := self.read(episode)) is None:
      return Score(0.0, outcome=Outcome.MALFORMED)
    if self.same(answer, episode.example.answer, episode.example):
      return Score(1.0, outcome=Outcome.CORRECT)
    return Score(self._wrong, outcome=Outcome.WRONG)


class TableFigures:
  """An evaluation's `agreement` between orders, and its `balanced_accuracy` or `nmae`.

  `best_constant` is the most that `correct` can be with one answer to all of the set's rows.
  """

  def __init__(self, *, config: ConfigDict) -> None:
    self._grader = TableAnswer(config=config, **options_of(config, "table_answer"))

  def __call__(self, groups: Sequence[Group], run: Handle) -> dict[str, float | None]:
    read = [[(e, self._grader.read(e)) for e in group] for group in groups]
    agreement = _mean(
      self._grader.same(answer, other, first.example)
      for row in read
      for (first, answer), (second, other) in itertools.combinations(row, 2)
      # An order that was drawn twice would agree with itself.
      if first.example.prompt != second.example.prompt
    )
    graded = [(e.example, answer) for row in read for e, answer in row if e.example.answer]
    rows = [group[0].example for group in groups if group[0].example.answer]
    shared = {"agreement": agreement, "best_constant": self._best_constant(rows) if rows else None}
    if not table_row(groups[0][0].example).labels:
      # Leaving a malformed response out would reward not answering the hard rows.
      errors = (1.0 if a is None else _error(a, str(row.answer), row) for row, a in graded)
      return {"nmae": _mean(errors), **shared}
    hits = collections.defaultdict(list)
    for row, answer in graded:
      hits[row.answer].append(answer == row.answer)
    recalls = map(statistics.fmean, hits.values())
    return {"balanced_accuracy": _mean(recalls), **shared}

  def _best_constant(self, rows: Sequence[Example]) -> float:
    kept, answers = table_row(rows[0]), [str(row.answer) for row in rows]
    if kept.labels:
      return max(map(answers.count, kept.labels)) / len(rows)
    values, reach = sorted(map(float, answers)), 2 * self._grader.tolerance * kept.span
    return max(bisect.bisect(values, x + reach) - i for i, x in enumerate(values)) / len(rows)


def _candidates(text: str, cut: bool) -> list[str]:
  """Returns what may be the answer: the one box, or the last line's ending, or the first words."""
  first, *rest = _FIRST_END.split(text, maxsplit=1)
  line = text.rpartition("\n")[2]
  if boxes := {"".join(box) for box in _BOXED.findall(text)}:
    found = [*boxes] * (len(boxes) == 1)
  elif cut:  # What was cut off may have been the rest of a label or number.
    found = [first] if rest else []
  else:
    endings = (line[match.end() :] for match in [*_LEAD_IN.finditer(line)][-4:])
    found = [text, line, *endings, first]
  return [form for x in found for form in (x.strip(), x.lstrip(" *`\"'$").rstrip(" *`\"'$.!"))]


def _label(text: str, labels: Sequence[str]) -> str | None:
  if text in labels:
    return text
  value = number(text)
  near = [x for x in labels if fold(x) == fold(text) or (value is not None and number(x) == value)]
  return near[0] if len(near) == 1 else None


def _number(text: str) -> float | None:
  return number(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)


def _error(answer: str | float, other: str | float, row: Example) -> float:
  return abs(float(answer) - float(other)) / table_row(row).span


def _mean(values: Iterable[float]) -> float | None:
  found = list(values)
  return sum(found) / len(found) if found else None
