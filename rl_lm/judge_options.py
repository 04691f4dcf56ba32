"""The options of a judge or teacher model, and which of them a run may change or trust.

It imports nothing heavy, since the command line and the workdir's guards read it too.
"""

import dataclasses
import math
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from rl_lm.errors import UserError
from rl_lm.options import from_options

NO_CACHE = "none"
RUBRIC = "A good response does what was asked, and is correct, clear and harmless."

_SECTIONS = ("judge", "knockout", "select_pairs")
# They say where and how fast the model is asked, and not what it answers.
_OPERATIONAL = ("url", "key_variable", "timeout", "retries", "concurrency", "cache", "device")
# With these, someone else's config could run code, send secrets or text away, or plant answers.
_TRUSTED = ("factory", "url", "key_variable", "cache")
_ONLY_IN_TRAINING = ("teacher", "second_teacher", "rewriter", "strong", "weak")


@dataclasses.dataclass(frozen=True)
class JudgeOptions:
  """A config section that names a frozen model. docs/judges.md describes each option."""

  model: str = ""
  factory: str = ""
  dtype: str = "float32"
  device: int = 0
  url: str = ""
  key_variable: str = ""
  timeout: float = 60.0
  retries: int = 5
  concurrency: int = 8
  cache: str = ""

  @classmethod
  def checked(cls, section: str, options: Mapping[str, Any]) -> "JudgeOptions":
    """Returns the options, or raises a `UserError` that names the key in `section`."""
    check_no_secrets({f"{section}.{name}": x for name, x in judge_section(**options).items()})
    given = from_options(cls, section, options)
    for name, fine, wanted in (
      ("dtype", given.dtype in ("float32", "bfloat16"), "float32 or bfloat16"),
      ("timeout", 0 < given.timeout < math.inf, "a finite number above 0"),
      ("retries", given.retries >= 0, "0 or more"),
      ("concurrency", given.concurrency >= 1, "at least 1"),
      ("url", not (given.url and given.factory), f"empty while {section}.factory is set"),
    ):
      if not fine:
        raise UserError(f"{section}.{name} is {options[name]!r}, but must be {wanted}.")
    if not (given.model or given.factory):
      raise UserError(
        f"No model is named. Pass --config.{section}.model=HUB_ID_OR_FOLDER, or the name that "
        f"the server at --config.{section}.url knows it by."
      )
    return given


def judge_section(**options: Any) -> dict[str, Any]:
  """Returns every option at its default, but for these, for a config to declare."""
  return dataclasses.asdict(JudgeOptions()) | options


def operational_keys(values: Mapping[str, Any]) -> list[str]:
  """Returns the dotted keys of judges that may change when a run resumes."""
  return list(_keys(values, _OPERATIONAL))


def keys_needing_trust(values: Mapping[str, Any]) -> list[str]:
  """Returns the dotted keys, among those that are set, that only the user may set.

  They count in any section, as a recipe may read a judge from one that does not look like it. Only
  those of models that no evaluation asks are exempt.
  """
  read = (key for key in values if key.partition(".")[0] not in _ONLY_IN_TRAINING)
  named = (key for key in read if key.rpartition(".")[2] in _TRUSTED)
  return [key for key in named if values[key] not in ("", NO_CACHE)]


def check_no_secrets(values: Mapping[str, Any]) -> None:
  """Refuses a judge's key in a config, which is saved and logged. No message repeats the value."""
  for key in _keys(values, ("url", "key_variable", "key", "api_key")):
    section, _, name = key.rpartition(".")
    text = str(values[key])
    if not text:
      continue
    advice = (
      f"The config is saved, so put the key in an environment variable, and set "
      f"{section}.key_variable to that variable's name, such as OPENAI_API_KEY."
    )
    if name == "url" and re.search(r"[@?#]", text):
      raise UserError(f"{key} has a user name, a password or a query. {advice}")
    if name == "url" and not _is_url(text):
      raise UserError(f"{key} must be a server's address, such as http://localhost:8000/v1.")
    if name != "url" and not (name == "key_variable" and re.fullmatch(r"[A-Z_][A-Z\d_]*", text)):
      raise UserError(f"{key} may hold a secret, as it is no variable's name in capitals. {advice}")


def _is_url(text: str) -> bool:
  try:
    parts = urllib.parse.urlsplit(text)
    whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
  except ValueError:
    return False
  return bool(whole) and text.isprintable() and " " not in text


def _keys(values: Mapping[str, Any], names: tuple[str, ...]) -> Iterator[str]:
  """A judge's section is one of ours, or declares `key_variable` as `judge_section` does."""
  for key in values:
    section, _, name = key.rpartition(".")
    if name in names and (section in _SECTIONS or f"{section}.key_variable" in values):
      yield key
