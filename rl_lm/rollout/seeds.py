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
  HEADS = 7
  REFILL = 8
  ANCHORS = 9
  RANDOM_REWARD = 10
  PREFIXES = 11
  PREFIX_COIN = 12
  CANDIDATES = 13
  JUDGED_PAIRS = 14
  CRITIQUES = 41
  ATTEMPTS = 42
  PASSAGES = 47
  SYNTHESIS = 48
  FACT_ORDERS = 45
  DIALOGUES = 46
  RANKING = 51
  DEALING = 52
  REFINE_ORDER = 53
  POOL = 15
  VARIANTS = 16
  VARIANT_LESSONS = 17
  POOL_ORDER = 18
  AUDITS = 19
  GUIDED = 26
  SELECTION = 27
  COLUMN_ORDERS = 70
