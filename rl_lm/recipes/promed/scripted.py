"""Exact stand-ins for the four models, on `task:findings`: for `promed:tiny`, tests and the study.

They are judges, and read the same prompts that a model would.
"""

import random
import re
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from rl_lm.errors import UserError
from rl_lm.recipes.promed.dialogue import Dialogue
from rl_lm.rewards.judges import Reply
from rl_lm.tasks.findings import CONDITIONS, deciding
from rl_lm.types import Messages

_HASTE = 0.1  # The chance in each turn that the teacher answers too soon.


class _Scripted:
  needs_timeout = False

  def __init__(self, config: ConfigDict) -> None:
    self._config, self._dialogue = config, Dialogue.of(config)


class Patient(_Scripted):
  """Tells the finding that the question names."""

  def generate(self, prompts: Sequence[Messages], **_: Any) -> list[Reply]:
    return [Reply(self._reply(facts["content"], asked["content"])) for facts, asked in prompts]

  def _reply(self, facts: str, question: str) -> str:
    told = (fact for fact in facts.split("\n") if fact in (f"{question}+", f"{question}-"))
    return next(told, self._dialogue.unknown)


class Checker(_Scripted):
  """Summarises by repeating, and knows a fact that is a line of the notes."""

  def generate(self, prompts: Sequence[Messages], **_: Any) -> list[Reply]:
    return [Reply(_quoted("statements", chat)) for chat in prompts]

  def probabilities(self, prompts: Sequence[Messages], verdicts: Sequence[str]) -> list[np.ndarray]:
    stated = (_quoted("fact", chat) in _quoted("notes", chat).split("\n") for chat in prompts)
    return [np.array([yes, not yes], float) for yes in stated]


class Valuer(_Scripted):
  """Gives the exact posterior of each condition."""

  def probabilities(self, prompts: Sequence[Messages], verdicts: Sequence[str]) -> list[np.ndarray]:
    return [np.array([c in fits for c in verdicts]) / len(fits) for fits in map(_possible, prompts)]


class Teacher(Valuer):
  """Asks at random until it is sure, out of turns or impatient, and then guesses by the replies."""

  def generate(
    self, prompts: Sequence[Messages], *, seeds: Sequence[Sequence[int]], **_: Any
  ) -> list[Reply]:
    return [
      Reply(self._turn(p, random.Random(str(s)))) for p, s in zip(prompts, seeds, strict=True)
    ]

  def _turn(self, chat: Messages, draws: random.Random) -> str:
    fits, turns = _possible(chat), sum(message["role"] == "assistant" for message in chat)
    names = string.ascii_lowercase[: max(self._config.data.task.levels, default=6)]
    unasked = [name for name in names if name not in _findings(chat)]
    if len(fits) == 1 or turns + 1 == self._config.rollout.max_turns or draws.random() < _HASTE:
      return self._dialogue.answer + draws.choice(fits)
    return self._dialogue.question + draws.choice(unasked)


SCRIPTED: Mapping[str, Callable[[ConfigDict], Any]] = {
  "patient": Patient,
  "fact_checker": Checker,
  "valuer": Valuer,
  "teacher": Teacher,
}


def _findings(chat: Messages) -> dict[str, str]:
  heard = (message["content"] for message in chat if message["role"] == "user")
  return dict(re.findall(r"\b([a-z])([+-])", "\n".join(heard)))


def _possible(chat: Messages) -> list[str]:
  """Returns the conditions that fit the findings which the chat has told."""
  if not (complaint := re.search(r"#(\d+)", "\n".join(message["content"] for message in chat))):
    raise UserError("The scripted models know only task:findings. Name real ones for other data.")
  found = _findings(chat)
  first, second = (found.get(name, "+-") for name in deciding(int(complaint[1])))
  return [
    letter for letter, signs in CONDITIONS.items() if signs[0] in first and signs[1] in second
  ]


def _quoted(name: str, chat: Messages) -> str:
  return chat[0]["content"].partition(f"<{name}>\n")[2].partition(f"\n</{name}>")[0]
