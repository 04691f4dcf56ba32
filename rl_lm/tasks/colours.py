"""Naming the colour of a small noisy picture: the answer is in the image alone."""

import io
import random
from collections.abc import Iterator

import numpy as np

from rl_lm.tasks.problem import Problem

COLOURS = {
  "red": (220, 30, 30),
  "blue": (30, 30, 220),
  "green": (30, 200, 30),
  "gold": (230, 200, 20),
  "white": (240, 240, 240),
  "black": (15, 15, 15),
}


def pictures(level: int, split: str, rng: random.Random) -> Iterator[Problem]:
  """The level is the number of colours. Each picture has noise of its own, so none comes twice."""
  from PIL import Image

  while True:
    name = rng.choice(list(COLOURS)[:level])
    noise = np.random.default_rng(rng.getrandbits(64)).normal(0, 30, (16, 16, 3))
    pixels = np.clip(COLOURS[name] + noise, 0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    yield Problem("Colour?", name, {"image": {"bytes": file.getvalue()}})
