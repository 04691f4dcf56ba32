"""Keeps the uses of one seed apart."""

import enum


class Stream(enum.IntEnum):
  """The second entry of every seed tuple, after the run's seed."""

  PROMPT_ORDER = 1
  TRAINING = 2
  EVALUATION = 3
  MINIBATCHES = 4
  ABSTENTION = 5
  DEMONSTRATION_ORDER = 6
