"""What recipes do alike with the frozen models that they ask. Each is a judge: docs/judges.md."""

import re
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.rewards.judges import Judge, Reply, judge_section, make_judge

# The options that decide what it answers, and so which saved work is its own.
IDENTITY = ("model", "factory", "dtype")
_WHOLE_SENTENCES = re.compile(r".*[.!?](?= |$)")


def teacher_in(config: ConfigDict, section: str, *methods: str) -> Judge:
  """Returns the model that the section names, which must have these methods."""
  judge = make_judge(section=section, **options_of(config, section))
  check_methods(judge, section, *methods)
  return judge


def check_methods(judge: Judge, section: str, *methods: str) -> None:
  """A user's own judge may have only one of `generate` and `probabilities`."""
  for method in methods:
    if not hasattr(judge, method):
      raise UserError(f"The model of the section `{section}` needs the method `{method}`. Add it.")


def is_set(options: Mapping[str, Any], **defaults: Any) -> bool:
  """Whether a section differs from `judge_section(**defaults)`."""
  return not options.items() <= judge_section(**defaults).items()


def identity_keys(*sections: str) -> tuple[str, ...]:
  """Returns the dotted keys that say which models these sections name."""
  return tuple(f"{section}.{name}" for section in sections for name in IDENTITY)


def check_ready(judge: object) -> None:
  """Raises a `UserError` if it has a server that does not answer."""
  if hasattr(judge, "check_ready"):
    judge.check_ready()


def unload(judge: Judge) -> None:
  """Frees a local model's memory, which training needs."""
  if hasattr(judge, "unload"):
    judge.unload()


def one_line(reply: Reply) -> str:
  """Returns its text on one line, without the half characters that a server's JSON can hold."""
  return " ".join(reply.text.encode(errors="replace").decode().split())


def whole_sentences(reply: Reply) -> str:
  """Returns `one_line`, without the unfinished sentence of a reply that was cut off."""
  text = one_line(reply)
  whole = reply.truncated and _WHOLE_SENTENCES.match(text)
  return whole[0] if whole else text
