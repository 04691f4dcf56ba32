"""Reads pairs of responses in their usual layouts, which docs/data.md lists."""

import itertools
import json
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rl_lm.data.columns import PROMPT_FIELDS, get, is_blank
from rl_lm.data.rows import OddRow, Row
from rl_lm.data.values import as_messages, read_prompt, whole
from rl_lm.errors import UserError
from rl_lm.types import Example, Messages

_SIDES = (("chosen", "rejected"), ("response1", "response2"))
_ANNOTATOR = re.compile(r"annotator_?\d+")
_SHARE_OF_FIRST = {1: 1.0, 2: 0.0, 0: 0.5}
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_WORD = string.ascii_letters + string.digits


class Pair(NamedTuple):
  """Two responses, and the chance that `chosen` is the better, which is 1/2 or more."""

  chosen: str
  rejected: str
  probability: float


def is_pair(example: Example) -> bool:
  """Whether it has two responses as text."""
  return all(isinstance(example.fields.get(side), str) for side in _SIDES[0])


def pair_of(example: Example) -> Pair:
  """Returns the example's responses, the better one first."""
  fields = example.fields
  if not is_pair(example):
    raise UserError(
      f"{example.id} has no `chosen` and `rejected` texts. Give a file of pairs, and set "
      "data.row_function=preference_pair."
    )
  try:
    return _ordered(fields["chosen"], fields["rejected"], _probability(fields))
  except OddRow as error:
    raise UserError(f"{example.id} has {error}. Mend or remove it.") from None


def has_pair_columns(names: Iterable[str]) -> bool:
  """Whether these are the columns of pairs, in any layout."""
  return any(map(set(names).issuperset, _SIDES))


def preference_pair(row: dict[str, Any], prompt_field: str = "") -> dict[str, Any]:
  """Adds `prompt`, the texts `chosen` and `rejected`, and the `probability` of that order.

  Raises:
    OddRow: If the row is not two different replies to one prompt, with a readable label.
  """
  try:
    prompt, first, second = _parted(row, prompt_field)
  except UserError:
    raise OddRow("a prompt or a message that is empty or malformed") from None
  if first == second:
    raise OddRow("two equal responses")
  probability = _probability(row) if row.keys() >= set(_SIDES[0]) else _share_of_votes(row)
  return {**row, "prompt": prompt, **_ordered(first, second, probability)._asdict()}


def opening_of(row: dict[str, Any], prompt_field: str = "") -> str | None:
  """Returns the first user text of a pair's prompt, or None if the row is no pair.

  Pairs from later turns of a dialogue quote the earlier ones, so all must share a split.
  """
  if not has_pair_columns(row):
    return None
  try:  # A usual column decides, so that no other wording moves a pair.
    prompt, _, _ = _parted(row, "" if _usual_column(row) else prompt_field)
  except (OddRow, UserError):
    return None
  if isinstance(prompt, str):
    return prompt
  return next((message["content"] for message in prompt if message["role"] == "user"), None)


def shared_length(sequences: Sequence[Sequence[Any]]) -> int:
  """Returns how many items all of them begin with."""
  columns = zip(*sequences, strict=False)
  return sum(1 for _ in itertools.takewhile(lambda items: len(set(items)) == 1, columns))


def _ordered(first: str, second: str, probability: float) -> Pair:
  if probability < 0.5:
    return Pair(second, first, 1 - probability)
  return Pair(first, second, probability)


def _parted(row: dict[str, Any], prompt_field: str) -> tuple[str | Messages, str, str]:
  """Returns the prompt and the two responses, in the row's order."""
  names = next((sides for sides in _SIDES if all(name in row for name in sides)), None)
  if names is None:
    raise OddRow("neither `chosen` and `rejected` nor `response1` and `response2`")
  prompt, (first, second) = _given_prompt(row, prompt_field), (_side(row[n], n) for n in names)
  if isinstance(first, list) and isinstance(second, list):
    if first[:-1] != second[:-1]:
      raise OddRow("dialogues that differ before the last reply")
    prompt, first, second = _joined(prompt, first[:-1]), _reply(first), _reply(second)
  elif not (isinstance(first, str) and isinstance(second, str)):
    raise OddRow("a chat on one side and text on the other")
  elif prompt is None:
    if _by_plain_name(row).keys() & {*PROMPT_FIELDS, "context", "passage"} - {"messages"}:
      raise OddRow("an empty prompt, or one in a column that data.prompt_field must name")
    prompt = _common_start(first, second)
    first, second = first[len(prompt) :], second[len(prompt) :]
  elif isinstance(prompt, str) and (turns := _open_transcript(prompt)):
    prompt, first, second = turns, first.strip(), second.strip()
  prompt = read_prompt(Row(0, {"prompt": prompt}), "prompt")
  if isinstance(system := row.get("system"), str) and not is_blank(system):
    messages = _as_chat(prompt)
    if messages[0]["role"] != "system":
      prompt = [{"role": "system", "content": whole(system, "system")}, *messages]
  return prompt, first, second


def _by_plain_name(row: dict[str, Any]) -> dict[str, str]:
  return {re.sub("[ -]", "_", name.strip().lower()): name for name in row} | {n: n for n in row}


def _usual_column(row: dict[str, Any]) -> str:
  """Returns the first that is filled, or a template that joins an instruction and its input."""
  columns = _by_plain_name(row)
  # `messages` beside a pair is a copy of the chosen dialogue.
  usual = (columns.get(name, name) for name in PROMPT_FIELDS if name != "messages")
  name = next((name for name in usual if get(row, name) is not None), "")
  if name == columns.get("instruction") and not is_blank(row.get(columns.get("input", ""))):
    return f"{{{name}}}\n\n{{{columns['input']}}}"
  return name


def _given_prompt(row: dict[str, Any], prompt_field: str) -> str | Messages | None:
  if not (name := prompt_field or _usual_column(row)):
    return None
  return read_prompt(Row(0, row), name)


def _side(value: Any, name: str) -> str | list[dict[str, Any]]:
  if isinstance(value, bool | int | float) and not is_blank(value):
    return json.dumps(value)  # A bare `true` or `42` was read as JSON on its way into the file.
  if messages := as_messages([value] if isinstance(value, dict) else value, name):
    return messages
  if not isinstance(value, str):
    raise OddRow("a response that is neither text nor a chat")
  return _transcript(whole(value, name)) or value


def _transcript(text: str) -> list[dict[str, Any]]:
  """Returns the messages of `Human: ... Assistant: ...`, or none for any other text."""
  before, *parts = _SPEAKER.split(text)
  speakers, said = parts[::2], parts[1::2]
  if before or speakers[:1] != ["Human"] or "Assistant" not in speakers:
    return []
  if speakers != ["Human", "Assistant"] * (len(speakers) // 2):
    raise OddRow("a transcript whose speakers do not take turns")
  return [
    {"role": "user" if speaker == "Human" else "assistant", "content": content.strip()}
    for speaker, content in zip(speakers, said, strict=True)
  ]


def _open_transcript(text: str) -> list[dict[str, Any]]:
  return _transcript(text)[:-1] if text.rstrip().endswith("\n\nAssistant:") else []


def _reply(messages: Messages) -> str:
  if messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls"):
    raise OddRow("a dialogue that does not end in the assistant's text")
  return messages[-1]["content"]


def _joined(prompt: str | Messages | None, shared: Messages) -> Messages:
  """Many sets repeat the prompt in both dialogues. In the others, these go on from it."""
  given = _as_chat(prompt) if prompt else []
  if not shared or shared[0]["role"] in ("assistant", "tool"):
    return [*given, *shared]
  has_system = shared[0]["role"] == "system"
  return [*(m for m in given[:1] if m["role"] == "system" and not has_system), *shared]


def _as_chat(prompt: str | Messages) -> Messages:
  return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _common_start(first: str, second: str) -> str:
  """It ends with a whole word, and leaves the space after that to the responses, as tokens do."""
  start = first[: shared_length([first, second])]
  if any(text[len(start) : len(start) + 1].isalnum() for text in (first, second)):
    start = start.rstrip(_WORD)
  if not start.strip():
    raise OddRow("no prompt, in a column or at the start of both texts")
  return start.rstrip()


def _probability(row: Mapping[str, Any]) -> float:
  if is_blank(given := row.get("probability")):
    return 1.0
  if (number := _number(given)) is None or not 0 <= number <= 1:
    raise OddRow("a `probability` that is not from 0 to 1")
  return number


def _share_of_votes(row: Mapping[str, Any]) -> float:
  votes = [_number(x) for name, x in row.items() if _ANNOTATOR.fullmatch(name) and not is_blank(x)]
  if not votes and not is_blank(row.get("probability")):
    return _probability(row)
  shares = [share for vote in votes for key, share in _SHARE_OF_FIRST.items() if vote == key]
  if not votes or len(shares) < len(votes):
    raise OddRow("no votes of 1, 2 or 0 (a tie) in `annotator1`, `annotator2` and so on")
  return sum(shares) / len(shares)


def _number(value: Any) -> float | None:
  try:
    return None if isinstance(value, bool) else float(value)
  except (TypeError, ValueError, OverflowError):
    return None
