"""The refine stage pays `structure`, and the monitor stage `choice_set` plus `consistency`."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from rl_lm.config import options_of
from rl_lm.data.option_sets import as_text
from rl_lm.errors import UserError
from rl_lm.options import check_at_least
from rl_lm.recipes.clarity.reading import Case, Reader
from rl_lm.recipes.clarity.responses import (
  chosen_in,
  is_formatted,
  is_structured,
  letters_of,
  reasoning_of,
)
from rl_lm.rewards.choices import read_choice_set
from rl_lm.rewards.judges import Failure
from rl_lm.types import Episode, Group, Outcome, Score


def structure(episodes: Group) -> list[Score]:
  """1 for the format, and 1 for a line on each option. Being right earns nothing."""
  return [Score(sum(parts.values()), parts) for parts in map(_form, episodes)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChoiceSet:
  """1 if the chosen set is the gold one, less `format_penalty` if the format is broken."""

  format_penalty: float = 0.1
  needs_answer = True
  needs_timeout = False

  def __post_init__(self) -> None:
    check_at_least(0, "choice_set", format_penalty=self.format_penalty)

  def __call__(self, episodes: Group) -> list[Score]:
    return list(map(self._score, episodes))

  def _score(self, episode: Episode) -> Score:
    chosen, parts = chosen_in(episode), _form(episode)
    if (gold := read_choice_set(episode.example.answer or "")) is None:
      raise UserError(f"The gold answer {episode.example.answer!r} is not a set such as {{A, C}}.")
    outcome = Outcome.CORRECT if chosen == gold else Outcome.WRONG
    total = float(chosen == gold) - self.format_penalty * (1 - parts["formatted"])
    return Score(total, parts, Outcome.MALFORMED if chosen is None else outcome)


class Consistency:
  """-1 unless a judge, shown the reasoning without its conclusion, reads the chosen set from it.

  If the judge cannot be asked there is no score, so an outage never counts against the policy.

  Args:
    config: Its section `judge` has the options of `Reader`.
    **options: Take their place.
  """

  def __init__(self, config: ConfigDict | None = None, **options: Any) -> None:
    self._read = Reader(**(options_of(config, "judge") if config else {}) | options)
    self.judge, self._ready = self._read.judge, False
    self.concurrent = getattr(self.judge, "concurrent", False)
    self.needs_timeout = getattr(self.judge, "needs_timeout", True)

  def check_ready(self) -> None:
    """Raises a `UserError` if the judge's server does not answer, and warns if it cannot read."""
    if not self._ready:
      self._read.check()
    self._ready = True

  def __call__(self, episodes: Group) -> list[Score]:
    cases = {place: case for place, e in enumerate(episodes) if (case := case_of(e))}
    readings = dict(zip(cases, self._read(list(cases.values())), strict=True))

    def score(place: int, episode: Episode) -> Score:
      if isinstance(reading := readings.get(place), Failure):
        return Score(None, error=f"The judge gave no answer: {reading.cause}")
      consistent = reading is not None and reading == chosen_in(episode)
      unreadable = place in readings and reading is None
      parts = {"consistent": float(consistent), "unreadable": float(unreadable)}
      return Score(parts["consistent"] - 1, parts)

    return [score(*numbered) for numbered in enumerate(episodes)]


def case_of(episode: Episode) -> Case | None:
  """Returns what the judge is shown, or None if there is no reasoning or no answer to compare."""
  letters = letters_of(episode.example)
  reasoning = reasoning_of(episode.text, letters)
  if not reasoning or chosen_in(episode) is None:
    return None
  return Case(as_text(episode.example.prompt), tuple(letters), reasoning)


def _form(episode: Episode) -> dict[str, float]:
  return {
    "formatted": float(is_formatted(episode.text)),
    "structured": float(is_structured(episode.text, letters_of(episode.example))),
  }
