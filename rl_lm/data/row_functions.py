"""Row functions change a row before its prompt and answer are read, or drop it with None."""

import string
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from rl_lm.data.columns import is_blank, is_scalar
from rl_lm.errors import UserError

RowFunction: TypeAlias = Callable[[dict[str, Any]], Mapping[str, Any] | None]

KEY_COLUMNS = ("answer_idx", "answer_index", "answerKey", "answer")


def bare_prompt(row: dict[str, Any]) -> dict[str, Any]:
  """Makes a `prompt` that is one question under a system message into the question alone."""
  match row.get("prompt"):
    case [{"role": "system"}, {"role": "user", "content": str(question)}]:
      return {**row, "prompt": question}
  return row


def multiple_choice(row: dict[str, Any]) -> dict[str, Any] | None:
  """Letters the `options`, and makes `answer` the right letter. Drops a row with no clear key."""
  options = labelled(row.get("options") or row.get("choices"))
  if not any(name in row for name in KEY_COLUMNS):
    raise UserError(f"none of the columns {', '.join(KEY_COLUMNS)} says which option is right.")
  meant = [labels_meant(n, row[n], options) for n in KEY_COLUMNS if is_scalar(row.get(n))]
  # A key that matches no option, such as a synonym of one, contradicts nothing.
  named = [labels for labels in meant if labels]
  # Parquet gives every row the labels of all, and a table pads its shorter rows.
  shown = [label for label, text in options.items() if not is_blank(text)]
  agreed = [label for label in shown if all(label in labels for labels in named)]
  if not named or len(agreed) != 1:
    return None
  letters = dict(zip(shown, string.ascii_uppercase, strict=False))
  lettered = {letters[label]: options[label] for label in shown}
  return {**row, "options": lettered, "answer": letters[agreed[0]]}


def labelled(options: Any) -> dict[str, Any]:
  """Returns the options of any usual layout by their labels."""
  if isinstance(options, list) and options and all(map(_label_and_text, options)):
    options = dict(filter(None, map(_label_and_text, options)))
  elif isinstance(options, list):
    options = dict(zip(string.ascii_uppercase + "+", options, strict=False))
  elif isinstance(options, dict) and options.keys() == {"label", "text"}:
    options = dict(zip(options["label"], options["text"], strict=True))
  if not isinstance(options, dict) or not 1 < len(options) <= len(string.ascii_uppercase):
    raise UserError(
      "a column `options` or `choices` must hold a list or object of 2 to 26 options."
    )
  return options


def _label_and_text(option: Any) -> tuple[Any, Any] | None:
  match option:
    case {"label": label, "text": text} | {"key": label, "value": text}:
      return label, text
  return None


def labels_meant(column: str, key: Any, options: Mapping[str, Any]) -> list[str]:
  """Returns the labels of the options that a key may mean."""
  if isinstance(key, float) and key.is_integer():  # pandas, in a column with a blank.
    key = int(key)
  by_label = [label for label in options if _same(label, key)]
  by_text = [label for label, text in options.items() if _same(text, key)]
  if type(key) is int and not any(str(label).isdecimal() for label in options):
    by_label = list(options)[key : key + 1] if key >= 0 else []
    # Among texts, as in MMLU, an integer is a place even if an option reads the same.
    by_text = [label for label in by_text if not by_label or options[label] == key]
    if key == len(options) and not (column == "answer" and by_text):
      raise UserError(
        f"{column!r} is {key}, but {key} options count from 0 to {key - 1}. If the file counts "
        "from 1, subtract 1 from every key."
      )
  return by_label + by_text if column == "answer" else by_label or by_text


def _same(name: Any, key: Any) -> bool:
  return name == key if isinstance(name, float) else _folded(name) == _folded(key)


def _folded(value: Any) -> str:
  return str(value).strip().casefold()
