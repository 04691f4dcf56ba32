"""Made-up facts and a scripted teacher, for `openrm:tiny`, the study and the tests.

A document such as `s417 X` gives an object's class. Only a search can tell it, as it is random.
"""

import random
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lm.errors import choose
from rl_lm.retrieval import Document
from rl_lm.rewards.judges import Reply
from rl_lm.types import Messages

CLASSES, NO_CLASS = "WXYZ", "O"
_INITIALS = {"task:stars": "s", "task:moons": "m"}
_OBJECTS = 1000


def corpus(source: str) -> list[Document]:
  """Returns the documents of `task:stars` or `task:moons`."""
  initial, rng = choose("search.corpora", source, _INITIALS), random.Random(source)
  names = (f"{initial}{number:03}" for number in range(_OBJECTS))
  return [Document(name, f"{name} {rng.choice(CLASSES)}") for name in names]


class FactTeacher:
  """Tells the recipe's requests apart by the texts that they quote.

  Half of its wrong answers are no class at all, which a judge can learn without any tool.
  """

  def generate(
    self, prompts: Sequence[Messages], *, seeds: Sequence[Sequence[int]], **options: Any
  ) -> list[Reply]:
    both = zip(map(_quoted, prompts), seeds, strict=True)
    return [Reply(_reply(texts, random.Random(str(seed)))) for texts, seed in both]

  def probabilities(self, prompts: Sequence[Messages], verdicts: Sequence[str]) -> list[np.ndarray]:
    right = (texts["passage"][-1] == texts["response"] for texts in map(_quoted, prompts))
    return [np.array([yes, not yes], float) for yes in right]


def _quoted(prompt: Messages) -> dict[str, str]:
  return dict(re.findall(r"<(\w+)>\n(.*)\n</", prompt[-1]["content"]))


def _reply(texts: dict[str, str], rng: random.Random) -> str:
  if "passage" in texts:
    name, value = texts["passage"].split()
    return value if "question" in texts else name
  others = CLASSES.replace(texts.get("response", NO_CLASS), "")
  return NO_CLASS if rng.random() < 0.5 else rng.choice(others)
