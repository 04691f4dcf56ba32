"""Row functions change a row before its prompt and answer are read, or drop it with None."""

import string
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from rl_lm.data.columns import is_scalar
from rl_lm.errors import UserError

RowFunction: TypeAlias = Callable[[dict[str, Any]], Mapping[str, Any] | None]

_KEY_COLUMNS = ("answer_idx", "answer_index", "answerKey", "answer")


def bare_prompt(row: dict[str, Any]) -> dict[str, Any]:
  """Makes a `prompt` that is one question under a system message into the question alone."""
  match row.get("prompt"):
    case [{"role": "system"}, {"role": "user", "content": str(question)}]:
      return {**row, "prompt": question}
  return row


def multiple_choice(row: dict[str, Any]) -> dict[str, Any] | None:
  """Letters the `options`, and makes `answer` the right letter. Drops a row with no clear key."""
  options = _labelled(row.get("options") or row.get("choices"))
  keys = [row[name] for name in _KEY_COLUMNS if is_scalar(row.get(name))]
  if not keys:
    raise UserError(f"none of the columns {', '.join(_KEY_COLUMNS)} says which option is right.")
  # A key that matches no option, such as a synonym of one, contradicts nothing.
  named = [places for key in keys if (places := _places(key, options))]
  agreed = [place for places in named for place in places if all(place in p for p in named)]
  if not agreed:
    return None
  lettered = dict(zip(string.ascii_uppercase, options.values(), strict=False))
  return {**row, "options": lettered, "answer": string.ascii_uppercase[agreed[0]]}


def _labelled(options: Any) -> dict[str, Any]:
  if isinstance(options, list):
    options = dict(zip(string.ascii_uppercase + "+", options, strict=False))
  elif isinstance(options, dict) and options.keys() == {"label", "text"}:
    options = dict(zip(options["label"], options["text"], strict=True))
  if not isinstance(options, dict) or not 1 < len(options) <= len(string.ascii_uppercase):
    raise UserError(
      "a column `options` or `choices` must hold a list or object of 2 to 26 options."
    )
  # Parquet gives every row the labels of all.
  return {label: text for label, text in options.items() if text is not None}


def _places(key: Any, options: Mapping[str, Any]) -> list[int]:
  """Returns the options that a key may mean: by its place from 0, or by label and then by text."""
  if isinstance(key, int):
    return [key] if 0 <= key < len(options) else []
  return [
    place
    for names in (options, options.values())
    for place, name in enumerate(names)
    if str(name).strip().casefold() == str(key).strip().casefold()
  ]


ROW_FUNCTIONS: Mapping[str, RowFunction] = {
  "bare_prompt": bare_prompt,
  "multiple_choice": multiple_choice,
}
