"""The text that the model reads and writes: the instruction, hints, and the form of a response.

A response opens with the overall grade, grades each dimension, and concludes with the overall
grade again. Each is a line such as `category: 2`, and any other lines between them are reasoning.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rl_lm.recipes.taosr_agrl.rules import RuleTable
from rl_lm.types import Episode, Messages

_EMPTY_THOUGHT = re.compile(r"^\s*<think>\s*</think>")  # Qwen3 begins every reply with one.
_GLOSS = re.compile(r"\s\([^()]*\)$")
_HINT = re.compile(r"\bhint", re.IGNORECASE)


class Reading(NamedTuple):
  """What a response says.

  Attributes:
    grades: By name, the opening grade and that of each dimension which is graded exactly once.
    conclusion: The closing grade, or None if the response does not have the whole form.
  """

  grades: Mapping[str, str]
  conclusion: str | None

  def follows(self, table: RuleTable) -> bool:
    """Rule adherence: whether the conclusion is what the table makes of the response's grades."""
    if self.conclusion is None:
      return False
    return bool(table.matching({**self.grades, table.overall: self.conclusion}))

  def agrees(self, table: RuleTable) -> bool:
    """Self-consistency: whether it concludes with the grade that it opened with."""
    return self.conclusion is not None and self.conclusion == self.grades[table.overall]


def read(table: RuleTable, episode: Episode) -> Reading:
  """Case, Markdown's marks, a full stop and a gloss in brackets do not matter."""
  text = _EMPTY_THOUGHT.sub("", episode.text).strip()
  lines = [_graded(table, line) for line in text.splitlines()] or [None]
  stated = {name: [x[1] for x in lines if x and x[0] == name] for name in table.grades}
  grades = {name: stated[name][0] for name in table.dimensions if len(stated[name]) == 1}
  opens, closes = (bool(x and x[0] == table.overall) for x in (lines[0], lines[-1]))
  overall = stated[table.overall]
  if opens:
    grades[table.overall] = overall[0]
  whole = len(grades) == len(table.grades) and closes and len(overall) == 2
  return Reading(grades, overall[1] if whole and not episode.truncated else None)


def write(table: RuleTable, grades: Mapping[str, str]) -> str:
  """Returns the shortest response that gives these grades."""
  return "\n".join(f"{name}: {grades[name]}" for name in (table.overall, *table.grades))


def instruction(table: RuleTable) -> str:
  """Asks for that form, and states the rules."""
  form = write(table, {name: " or ".join(grades) for name, grades in table.grades.items()})
  return f"{table.summary}\nAnswer in these lines, with one grade in each:\n{form}"


def hint(gold: Mapping[str, Sequence[str]]) -> str:
  """Returns text such as `Hint: attribute is 3 or 4, relevance is 3.`"""
  return f"Hint: {', '.join(f'{name} is ' + ' or '.join(gold[name]) for name in gold)}."


def cites_hint(episode: Episode) -> bool:
  """Whether the response speaks of a hint, though its example's prompt does not."""
  return bool(_HINT.search(episode.text)) and not _HINT.search(str(episode.example.prompt))


def followed_by(prompt: str | Messages, text: str) -> str | Messages:
  """Adds a paragraph to a prompt, or to a chat's last user message."""
  if isinstance(prompt, str):
    return f"{prompt}\n\n{text}"
  messages = [dict(message) for message in prompt]
  last = next((m for m in reversed(messages) if m["role"] == "user"), messages[-1])
  last["content"] = f"{last.get('content', '')}\n\n{text}"
  return messages


def _graded(table: RuleTable, line: str) -> tuple[str, str] | None:
  label, _, value = line.replace("\N{FULLWIDTH COLON}", ":").partition(":")
  label = label.strip().lstrip("-#").strip("* \t").casefold()
  name = next((name for name in table.grades if name.casefold() == label), None)
  value = value.strip().strip("* ").rstrip(".*")
  grade = name and (table.grade(name, value) or table.grade(name, _GLOSS.sub("", value).strip("*")))
  return (name, grade) if name and grade else None
