"""Builds episodes for the tests of rewards and evaluation."""

import numpy as np

from rl_lm.types import Episode, Example


def episode(text="", *, answer="18", prompt="Q", fields=None, id="rows:1", **others):
  example = Example(id, prompt, answer, fields or {})
  return Episode(
    example, (1,), np.array([5, 6, 2]), np.ones(3, bool), np.zeros(3, int), text, **others
  )


def group(*texts, **options):
  return [episode(text, **options) for text in texts]


def totals(scores):
  return [score.total for score in scores]
