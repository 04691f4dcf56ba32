"""An exact counter, embedder and judge for `task:translation`. Only for tests and the study."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lm.rewards.judges import Reply
from rl_lm.tasks.translation import CONTENT, FILLERS, SOURCE
from rl_lm.types import Messages

_SIGNS = {form: sign for sign, forms in CONTENT.items() for form in forms}
_SIGNS |= {form: sign for sign, form in FILLERS.items()}
_WORD = re.compile("|".join([*sorted(_SIGNS, key=len, reverse=True), "."]), re.DOTALL)
_WEIGHTS = {**dict.fromkeys([*CONTENT, "?"], 1.0), **dict.fromkeys(FILLERS, 0.25)}


def count(text: str, language: str) -> int:
  """Two syllables for a sign, and one for a letter."""
  return len(text) * (2 if language == SOURCE else 1)


def embed(texts: list[str]) -> list[list[float]]:
  """Counts each sign. A filler matters little."""
  return [[weight * text.count(sign) for sign, weight in _WEIGHTS.items()] for text in texts]


class Interpreter:
  """Translates back, and approves of a translation that lacks nothing but fillers."""

  needs_timeout = False

  def generate(self, prompts: Sequence[Messages], **_: Any) -> list[Reply]:
    return [Reply(_signs(_quoted("line", chat))) for chat in prompts]

  def probabilities(self, prompts: Sequence[Messages], verdicts: Sequence[str]) -> list[np.ndarray]:
    return [np.array([right, not right], float) for right in map(self._is_adequate, prompts)]

  def _is_adequate(self, chat: Messages) -> bool:
    allowed = "".join(sign + "?" * (sign in FILLERS) for sign in _quoted("source", chat))
    return bool(re.fullmatch(allowed, _signs(_quoted("translation", chat))))


def _signs(translation: str) -> str:
  return "".join(_SIGNS.get(word, "?") for word in _WORD.findall(translation))


def _quoted(name: str, chat: Messages) -> str:
  return chat[0]["content"].partition(f"<{name}>\n")[2].partition(f"\n</{name}>")[0]
