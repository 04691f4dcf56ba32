"""An embedder and a teacher for `task:shoppers`, so that `gr2:tiny` needs no download."""

import random
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lm.rewards.judges import Reply
from rl_lm.types import Messages

_ATTENTIVE = 0.5


def word_counts(texts: Sequence[str]) -> np.ndarray:
  """Returns bags of words, in which each word counts a third as much as the one before."""
  words = sorted({word for text in texts for word in text.split()})
  vectors = np.zeros((len(texts), len(words)))
  for vector, text in zip(vectors, texts, strict=True):
    for place, word in enumerate(text.split()):
      vector[words.index(word)] += 3.0**-place
  return vectors


class ShopTeacher:
  """Half the time it picks the kind of the item before the last, and otherwise at random.

  Its rationale cites that item, and then its choice.
  """

  def generate(
    self, prompts: Sequence[Messages], *, seeds: Sequence[Sequence[int]], **_: Any
  ) -> list[Reply]:
    asked = zip(prompts, seeds, strict=True)
    return [Reply(_reply(chat[0]["content"], random.Random(str(seed)))) for chat, seed in asked]


def _reply(prompt: str, rng: random.Random) -> str:
  history, offered = (re.findall(rf"(?m)^\[{letter}\d+\] (\S+)", prompt) for letter in "HC")
  cited = max(len(history) - 1, 1)
  alike = [number for number, kind in enumerate(offered, 1) if kind == history[cited - 1]]
  choice = alike[0] if alike and rng.random() < _ATTENTIVE else rng.randint(1, len(offered))
  if told := re.search(r"The user chose \[C(\d+)\]", prompt):
    choice = int(told[1])
  return f"[H{cited}][C{choice}]\nRanking: C{choice}"
