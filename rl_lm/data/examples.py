"""Finds the prompt and the answer in each row of a data set, and checks them."""

import itertools
import json
import math
import os
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from rl_lm.data import tfds
from rl_lm.data.files import Row, read_file
from rl_lm.errors import UserError, suggest
from rl_lm.types import Example, Messages

# In order of preference: a final answer comes before a worked solution.
PROMPT_FIELDS = ("prompt", "question", "problem", "query", "quiz", "messages")
ANSWER_FIELDS = (
  *("answer", "final_answer", "ground_truth", "reward_model.ground_truth"),
  *("solution", "solution_text", "target"),
)
_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_examples(
  source: str | os.PathLike[str],
  *,
  prompt_field: str = "",
  answer_field: str = "",
  require_answer: bool = True,
) -> list[Example]:
  """Reads a whole data set, and raises a `UserError` with the file and line of the first fault.

  Args:
    source: A JSONL, JSON, CSV, TSV or Parquet file, or `tfds:NAME/SPLIT`.
    prompt_field: The column of prompts; dots reach nested fields. Empty means the first of
      `PROMPT_FIELDS` that the data has.
    answer_field: The same for answers, with `ANSWER_FIELDS`.
    require_answer: Whether a row without an answer is a fault. If not, its answer is None.
  """
  source = os.fspath(source)
  if source.startswith(tfds.PREFIX):
    rows, label = tfds.read_tfds(source), source
  else:
    rows, label = read_file(source), os.path.basename(source)
  if not rows:
    raise UserError(f"{source} has no rows. Give a data set with at least one.")

  columns = list(dict.fromkeys(itertools.chain.from_iterable(row.fields for row in rows)))
  prompts = _present(rows, columns, prompt_field, PROMPT_FIELDS)
  if not prompts:
    raise _no_column(source, rows, columns, "prompt", prompt_field)
  answers = _present(rows, columns, answer_field, ANSWER_FIELDS)
  if not answers and (require_answer or answer_field):
    raise _no_column(source, rows, columns, "answer", answer_field)
  # A usual name may hold something else, such as a list of test cases for the user's own reward.
  usable = (name for name in answers if any(_is_scalar(_get(row.fields, name)) for row in rows))
  answer_name = next(usable, answers[0] if require_answer or answer_field else None)

  examples = []
  for row in rows:
    try:
      prompt = _prompt(row, prompts[0])
      answer = _answer(row, answer_name, require_answer) if answer_name else None
    except UserError as error:
      raise UserError(f"{source}:{row.place}: {error}") from None
    examples.append(Example(f"{label}:{row.place}", prompt, answer, row.fields))
  return examples


def _get(fields: Any, name: str, default: Any = None) -> Any:
  """Looks up a column, which may have a dot in its name, or else a dotted path."""
  if not isinstance(fields, dict):
    return default
  if name in fields:
    return fields[name]
  head, dot, rest = name.partition(".")
  return _get(fields.get(head), rest, default) if dot else default


def _present(
  rows: Sequence[Row], columns: Sequence[str], chosen: str, usual: Sequence[str]
) -> list[str]:
  """Returns the chosen name, or else the usual ones in any case, as far as some row has them."""
  spelled = {column.strip().lower(): column for column in columns}
  names = [name if name in columns else spelled.get(name, name) for name in usual]
  absent = object()
  return [
    name
    for name in ([chosen] if chosen else names)
    if name in columns
    or (
      name.partition(".")[0] in columns
      and any(_get(row.fields, name, absent) is not absent for row in rows)
    )
  ]


def _no_column(
  source: str, rows: Sequence[Row], columns: Sequence[str], kind: str, chosen: str
) -> UserError:
  names = list(dict.fromkeys([*columns, *_dotted_names(rows[0].fields)]))
  cause = f"there is no column {chosen!r}" if chosen else f"no column has a usual name for {kind}s"
  return UserError(
    f"{source}:{rows[0].place}: {cause}. Set data.{kind}_field to one of: "
    f"{', '.join(map(repr, names[:40]))}{', ...' if len(names) > 40 else '.'}"
  )


def _dotted_names(fields: Mapping[str, Any]) -> list[str]:
  names = []
  for key, value in fields.items():
    names += (
      [f"{key}.{rest}" for rest in _dotted_names(value)] if isinstance(value, dict) else [key]
    )
  return names


def _is_blank(value: Any) -> bool:
  if isinstance(value, str):
    return not value.strip()
  return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN.


def _is_scalar(value: Any) -> bool:
  return not _is_blank(value) and not isinstance(value, list | dict | bytes)


def _prompt(row: Row, name: str) -> str | Messages:
  value = _get(row.fields, name)
  if _is_blank(value) or value == []:
    raise UserError(f"the prompt {name!r} is missing or empty. Fill it in or remove the row.")
  if isinstance(value, str):
    return value
  if isinstance(value, list):
    return _messages(value, name)
  raise UserError(
    f"the prompt {name!r} is {reprlib.repr(value)}. "
    "Set data.prompt_field to a column of text or of chat messages."
  )


def _messages(value: list[Any], name: str) -> Messages:
  messages = []
  for number, message in enumerate(value, start=1):
    if not (
      isinstance(message, dict)
      and isinstance(message.get("role"), str)
      and (isinstance(message.get("content"), str) or message.get("tool_calls"))
    ):
      raise UserError(
        f"message {number} of {name!r} is {reprlib.repr(message)}. "
        'Write each message as {"role": "user", "content": "some text"}.'
      )
    if (role := message["role"]) not in _ROLES:
      raise UserError(
        f"message {number} of {name!r} has the role {role!r}. {suggest(role, _ROLES)}"
      )
    # Parquet gives every message the keys of all, and chat templates test whether a key is there.
    messages.append({key: item for key, item in message.items() if item is not None})
  if messages[-1]["role"] == "assistant":
    raise UserError(
      f"the prompt {name!r} ends with the assistant's reply, which the model would get to read. "
      "Move the reply to a column of its own."
    )
  if all(_is_blank(message.get("content")) for message in messages if message["role"] != "system"):
    raise UserError(f"the prompt {name!r} has no user text. Fill it in or remove the row.")
  return messages


def _answer(row: Row, name: str, required: bool) -> str | None:
  value = _get(row.fields, name)
  if _is_blank(value):
    if required:
      raise UserError(f"the answer {name!r} is missing or empty. Fill it in or remove the row.")
    return None
  if isinstance(value, str):
    return value
  if not _is_scalar(value):
    raise UserError(
      f"the answer {name!r} is {reprlib.repr(value)}. Set data.answer_field to a column of text "
      "or numbers; a dotted name reaches a nested field."
    )
  if isinstance(value, bool):
    return json.dumps(value)
  if isinstance(value, float) and row.json_text:  # Parsing has turned 1.50 into 1.5.
    return str(_get(json.loads(row.json_text, parse_float=str), name))
  return str(value)
