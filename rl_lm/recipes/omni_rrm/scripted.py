"""Stand-ins for the four models, which `omni_rrm:tiny` asks about `task:colours`."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lm.media.files import image_of
from rl_lm.recipes.omni_rrm.record import CRITERIA, Record
from rl_lm.rewards.judges import Reply
from rl_lm.tasks.colours import COLOURS

_RESPONSE = re.compile(r"<response [AB]>\n(.*)\n")


class Looker:
  """Names a picture's colour, or guesses without one. Shown two responses, it writes a record."""

  def generate(self, prompts: Sequence[Any], seeds: Any = None, **_: Any) -> list[Reply]:
    seeds = seeds or [()] * len(prompts)
    return [Reply(self._reply(p[0], seed)) for p, seed in zip(prompts, seeds, strict=True)]

  def _reply(self, message: dict[str, Any], seed: Sequence[int]) -> str:
    if "media" not in message:
      return str(np.random.default_rng(seed).choice(list(COLOURS)))
    mean = np.mean(image_of(message["media"][0]), axis=(0, 1))
    seen = min(COLOURS, key=lambda name: np.abs(mean - COLOURS[name]).sum())
    if not (responses := _RESPONSE.findall(message["content"])):
      return seen
    a, b = (8 if response == seen else 6 for response in responses)
    return Record.of(a, b, dict.fromkeys(CRITERIA, "ok")).written()
