"""Reads a row's prompt and its answer, and checks them."""

import ast
import contextlib
import json
import re
import reprlib
import warnings
from typing import Any

from rl_lm.data import rows
from rl_lm.data.columns import PLACEHOLDER, get, is_blank, is_scalar
from rl_lm.data.rows import Row
from rl_lm.errors import UserError, suggest
from rl_lm.types import Messages

_ROLES = ("system", "developer", "user", "assistant", "tool")
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*['"](?:role|content)['"]\s*:""")
# A cell that was edited in a spreadsheet may hold a real line break or tab.
_LENIENT_JSON = json.JSONDecoder(strict=False)
# Parsing Python takes hundreds of times the text's size in memory.
_LONGEST_LITERAL = 2**18
_SPREADSHEET_ERRORS = frozenset(("#DIV/0!", "#N/A", "#NAME?", "#NUM!", "#REF!", "#VALUE!"))
_DECIMAL_COMMA = re.compile(r"\s*-?(?![1-9]\d{0,2},\d{3}\b)\d[\d.\s]*,\d+\s*")


def read_prompt(row: Row, name: str) -> str | Messages:
  """Returns the column `name`, or that template with the row's columns filled in."""
  value = get(row.fields, name)
  if value is None and (columns := PLACEHOLDER.findall(name)):
    texts = {column: _as_text(get(row.fields, column)) for column in columns}
    value = any(texts.values()) and PLACEHOLDER.sub(lambda match: texts[match[1]], name)
  if is_blank(value) or value in ([], False):
    raise UserError(f"the prompt {name!r} is missing or empty. Fill it in or remove the row.")
  if isinstance(value, str):
    if not _CHAT_AS_TEXT.match(value):
      return whole(value, name)
    value = _parse_chat(value, name)
  if isinstance(value, list):
    return _messages(value, name)
  raise UserError(
    f"the prompt {name!r} is {reprlib.repr(value)}. "
    "Set data.prompt_field to a column of text or of chat messages."
  )


def as_messages(value: Any, name: str) -> list[dict[str, Any]]:
  """Returns the checked messages of a list, or of a cell that holds one. Anything else has none."""
  if isinstance(value, str) and _CHAT_AS_TEXT.match(value):
    value = _parse_chat(value, name)
  listed = value if isinstance(value, list) else []
  return [_message(message, number, name) for number, message in enumerate(listed, start=1)]


def read_answer(row: Row, name: str, required: bool) -> str | None:
  """Returns the column `name` as it was typed, or None if it is blank."""
  value = get(row.fields, name)
  if is_blank(value):
    return None
  if isinstance(value, str):
    if value in _SPREADSHEET_ERRORS and required:
      raise UserError(f"the answer {name!r} is the spreadsheet error {value}. Mend the cell.")
    if row.decimal_commas and required and _DECIMAL_COMMA.fullmatch(value):
      raise UserError(
        f"the answer {value!r} may have a decimal comma or be a list. Write decimals as 1000.5, "
        "and lists with a space after each comma."
      )
    return whole(value, name)
  if not is_scalar(value):
    raise UserError(
      f"the answer {name!r} is {reprlib.repr(value)}. Set data.answer_field to a column of text "
      "or numbers; a dotted name reaches a nested field."
    )
  if isinstance(value, bool):
    return json.dumps(value)
  if isinstance(value, float) and row.json_text:  # Parsing has turned 1.50 into 1.5.
    return str(get(json.loads(row.json_text, parse_float=str), name))
  return str(value)


def whole(text: str, name: str) -> str:
  """Refuses half of a surrogate pair, which JSON can hold but no tokenizer can read."""
  try:
    text.encode()
  except UnicodeEncodeError as error:
    half = ascii(text[error.start])
    raise UserError(f"{name!r} holds {half}, which is half of a character. Remove it.") from None
  return text


def _as_text(value: Any) -> str:
  """Gives a list a line for each item, and an object lines such as `A. Herpes`."""
  if isinstance(value, dict):
    return "\n".join(f"{k}. {_as_text(item)}" for k, item in value.items() if item is not None)
  if isinstance(value, list):
    return "\n".join(map(_as_text, value))
  return "" if is_blank(value) else str(value)


def _parse_chat(text: str, name: str) -> Any:
  """Reads messages that were saved into one cell, as JSON or as Python prints them."""
  for parse in (_LENIENT_JSON.decode, _python_literal):
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
      if not rows.is_too_deep({name: (value := parse(text))}):
        return value
  raise UserError(f"the prompt {name!r} starts like chat messages, but is not. Write them as JSON.")


def _python_literal(text: str) -> Any:
  if len(text) > _LONGEST_LITERAL:
    raise ValueError
  with warnings.catch_warnings(action="ignore"):
    # NumPy prints an array of messages with line breaks in place of commas.
    return ast.literal_eval(text.strip().replace("}\n {", "}, {"))


def _messages(value: list[Any], name: str) -> Messages:
  messages = as_messages(value, name)
  if messages[-1]["role"] == "assistant":
    raise UserError(
      f"the prompt {name!r} ends with the assistant's reply, which the model would get to read. "
      "Move the reply to a column of its own."
    )
  if all(is_blank(message.get("content")) for message in messages if message["role"] != "system"):
    raise UserError(f"the prompt {name!r} has no user text. Fill it in or remove the row.")
  return messages


def _message(given: Any, number: int, name: str) -> dict[str, Any]:
  # Parquet gives every message the keys of all, and chat templates test whether a key is there.
  message = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
  role, content = message.get("role"), message.get("content")
  if isinstance(role, str):
    role = message["role"] = role.strip().lower()
  if isinstance(content, list) and all(isinstance(get(part, "text"), str) for part in content):
    content = "".join(part["text"] for part in content)
  if isinstance(content, str):
    message["content"] = whole(content, name)
  only_calls = content is None and role == "assistant" and message.get("tool_calls")
  if not (isinstance(role, str) and (isinstance(content, str) or only_calls)):
    raise UserError(
      f"message {number} of {name!r} is {reprlib.repr(given)}. "
      'Write each message as {"role": "user", "content": "some text"}.'
    )
  if role not in _ROLES:
    hint = suggest(role[:40], _ROLES)
    raise UserError(f"message {number} of {name!r} has the role {role[:40]!r}. {hint}")
  return message
