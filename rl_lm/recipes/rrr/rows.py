"""The row function `retelling`: from a row in TimeTravel's layout to a prompt."""

import ast
import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from rl_lm.data import read_examples
from rl_lm.data.columns import is_blank
from rl_lm.data.rows import OddRow
from rl_lm.errors import UserError
from rl_lm.recipes.rrr.sentences import joined, words_of

PARTS = ("premise", "initial", "original_ending", "counterfactual")
INSTRUCTION = (
  "A story's second event has changed. Write a new ending of three sentences that fits the change, "
  "and nothing else."
)
TEMPLATE = (
  "Premise: {premise}\nSecond event: {initial}\nOriginal ending: {original_ending}\n"
  "Changed second event: {counterfactual}\nNew ending:"
)
_LIST = re.compile(r"""\[\s*(?:[\["'].*)?\]""", re.DOTALL)
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


class Retelling:
  """Writes the `prompt`, the list of `references`, and the first of those as the `answer`.

  Args:
    instruction: Opens the prompt, once.
    template: One story, with the names of `PARTS` in braces.
    shots: How many solved stories come before the one that is asked.
    shots_from: The file whose first rows with a reference are those stories.
  """

  writes_prompt = True

  def __init__(
    self,
    *,
    instruction: str = INSTRUCTION,
    template: str = TEMPLATE,
    shots: int = 0,
    shots_from: str = "",
  ) -> None:
    named = set(_PLACEHOLDER.findall(template))
    if "counterfactual" not in named or not named <= set(PARTS):
      raise UserError(
        f"retelling.template must hold {{counterfactual}}, and may name only {', '.join(PARTS)}. "
        f"It is {template!r}."
      )
    if shots < 0 or bool(shots) != bool(shots_from):
      raise UserError(
        "For a few-shot prompt, set retelling.shots to 1 or more and retelling.shots_from to a "
        f"file of stories. They are {shots} and {shots_from!r}."
      )
    self._instruction, self._template, self._shots = instruction, template, shots
    self._solved = _solved_stories(shots_from, shots) if shots else []

  def recognise(self, names: Iterable[str]) -> int:
    """Finds a table's header."""
    return len(set(PARTS).intersection(names))

  def split_key(self, row: Mapping[str, Any]) -> str:
    """All rows of a story share a split, whatever their counterfactuals and references."""
    return " ".join(words_of(f"{row.get('premise', '')} {row.get('initial', '')}"))

  def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
    if missing := [name for name in PARTS if name not in row]:
      raise UserError(
        f"a story needs the columns {', '.join(PARTS)}, but this lacks {', '.join(missing)}."
      )
    story = {name: text_of(row[name], name) for name in PARTS}
    if blank := [name for name in PARTS if not story[name]]:
      raise OddRow(f"an empty {blank[0]}")
    others = [shot for shot in self._solved if _opening(shot) != _opening(story)][: self._shots]
    gap = "" if self._template[-1].isspace() else " "
    shown = [self._filled(shot) + gap + shot["answer"] for shot in others]
    prompt = "\n\n".join(filter(None, [self._instruction, *shown, self._filled(story)]))
    references = _references(row)
    answer = references[0] if references else None
    return {**row, **story, "prompt": prompt, "references": references, "answer": answer}

  def _filled(self, story: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda name: story[name[1]], self._template)


def text_of(value: Any, column: str) -> str:
  """Returns text, or a list of sentences, as one line."""
  if is_blank(value := unpacked(value, column)):
    return ""
  if isinstance(value, str):
    return " ".join(value.split())
  if isinstance(value, list) and all(isinstance(sentence, str) for sentence in value):
    return joined(value)
  raise UserError(f"{column!r} is {value!r:.60}, but must be text or a list of sentences.")


def unpacked(value: Any, column: str) -> Any:
  """Returns the list in a table's cell, written as JSON or as Python prints it, or else `value`."""
  if not (isinstance(value, str) and _LIST.fullmatch(value.strip())):
    return value
  for read in (json.loads, ast.literal_eval):
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
      return read(value.strip())
  raise UserError(f"{column!r} looks like a list, but cannot be read as one: {value!r:.60}")


def _references(row: Mapping[str, Any]) -> list[str]:
  several = unpacked(row.get("edited_endings"), "edited_endings")
  endings = several if isinstance(several, list) else [several]
  texts = [text_of(ending, "edited_endings") for ending in endings]
  return list(filter(None, [text_of(row.get("edited_ending"), "edited_ending"), *texts]))


def _opening(story: Mapping[str, str]) -> tuple[str, str]:
  return story["premise"], story["initial"]


def _solved_stories(source: str, shots: int) -> list[Mapping[str, Any]]:
  """Returns one more than `shots` if it can, since no story is shown an ending of its own."""
  solved: dict[tuple[str, str], Mapping[str, Any]] = {}
  for example in read_examples(source, row_function=Retelling(), require_answer=False):
    if example.fields["references"]:
      solved.setdefault(_opening(example.fields), example.fields)
    if len(solved) > shots:
      break
  if len(solved) < shots:
    raise UserError(
      f"retelling.shots is {shots}, but {source} has {len(solved)} different stories with an "
      "edited_ending or edited_endings."
    )
  return list(solved.values())
