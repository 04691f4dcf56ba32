"""PRPO (arXiv 2510.17385): shows a table's row in several column orders, and compares the
responses both within and across them."""

import dataclasses
import itertools
import re
import zlib
from collections.abc import Sequence

import numpy as np
from absl import logging
from ml_collections import ConfigDict

from rl_lm.config import options_of
from rl_lm.data.tabular import reordered, table_row
from rl_lm.errors import UserError
from rl_lm.objectives.advantages import grpo
from rl_lm.options import check_at_least, check_within
from rl_lm.recipes.prpo.orders import FEWEST_COLUMNS, Order, draw_orders
from rl_lm.rollout.seams import Collector, Handle, declares
from rl_lm.rollout.seeds import Stream
from rl_lm.rollout.wrappers import is_flat
from rl_lm.types import Episode, Example, Group

# The field that says which of its group's orders an episode saw. Equal orders may have two numbers.
ORDER = "table_order"
_ORDERS = 4


def two_level(rewards: np.ndarray, orders: np.ndarray, alpha: float) -> np.ndarray:
  """Returns alpha * A_intra + (1 - alpha) * A_inter for the rollouts of one row.

  Args:
    rewards: Shape [m * G]. One that is not finite joins no baseline, and gets 0.
    orders: The order that each rollout saw, shape [m * G].
    alpha: The weight of GRPO's advantage within an order. The rest goes to that over all orders.
  """
  intra = np.zeros(len(rewards))
  for order in np.unique(orders):
    intra[orders == order] = grpo(rewards[orders == order])
  return alpha * intra + (1 - alpha) * grpo(rewards)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwoLevelAdvantage:
  """An `Advantage` from `two_level`. A group without orders counts as one order, which is GRPO."""

  alpha: float = 0.1
  baseline = True

  def __post_init__(self) -> None:
    check_within(0, 1, "prpo", alpha=self.alpha)

  def __call__(self, groups: Sequence[Group]) -> list[list[np.ndarray]]:
    return [self._of_row(group) for group in groups]

  def _of_row(self, group: Group) -> list[np.ndarray]:
    rewards = np.array([episode.score.total for episode in group], np.float64)  # None is NaN.
    values = two_level(rewards, np.array([order_of(episode) for episode in group]), self.alpha)
    return [np.full(len(e.tokens), x, np.float32) for e, x in zip(group, values, strict=True)]


def order_of(episode: Episode) -> int:
  """Returns which of its group's orders the episode saw."""
  return episode.example.fields.get(ORDER, 0)


class ColumnOrders:
  """A collector that samples each row in `count` new orders, and makes one group of them all."""

  def __init__(
    self, collect: Collector, *, count: int = _ORDERS, config: ConfigDict | None = None
  ) -> None:
    check_at_least(1, "column_orders", count=count)
    if config and re.search("dynamic_sampling.*column_orders", config.rollout.collector):
      raise ValueError("List column_orders before dynamic_sampling, which would part its orders.")
    self._collect, self._count = collect, count
    self._seen = 0, 0  # The step, and the rows seen in it: a second try must get new orders.

  @staticmethod
  def prompts_per_row(config: ConfigDict) -> int:
    """Tells `--mode=plan` how many prompts the sampler gets for each row."""
    return options_of(config, "column_orders").get("count", _ORDERS)

  def check_examples(self, examples: Sequence[Example]) -> None:
    """Refuses what is not a table, before any weights are loaded."""
    table_row(examples[0])

  def __call__(self, examples: Sequence[Example], run: Handle) -> list[Group]:
    first = self._seen[1] if self._seen[0] == run.step else 0
    self._seen = run.step, first + len(examples)
    orders = [
      draw_orders(_width(example), self._count, (run.seed, Stream.COLUMN_ORDERS, run.step, place))
      for place, example in enumerate(examples, first)
    ]
    return [_pooled(row) for row in _by_row(self._collect, examples, orders, run)]


@declares(only_evaluates=True)  # --mode=sample answers once, in the file's order.
def unseen_orders(
  collect: Collector, *, count: int = _ORDERS, config: ConfigDict | None = None
) -> Collector:
  """An evaluation's collector: answers each row in `count` orders that training never draws.

  The row alone decides which, so every step and seed meets the same. The metric
  `correct_in_file_order` is from one more try, with the columns as the training file has them.
  """
  check_at_least(1, "unseen_orders", count=count)
  correct_at = config.eval.correct_at if config else 1.0

  def collect_unseen(examples: Sequence[Example], run: Handle) -> list[Group]:
    if (width := _width(examples[0])) < FEWEST_COLUMNS:
      logging.warning("With %d feature(s) no order is held out, so none tested is unseen.", width)
    seeds = [zlib.crc32(str(example.prompt).encode()) for example in examples]
    orders = [[tuple(range(width)), *draw_orders(width, count, s, held_out=True)] for s in seeds]
    groups: list[Group] = []
    for given, *unseen in _by_row(collect, examples, orders, run):
      right = [e.score.is_correct(correct_at) for e in given if e.score.total is not None]
      metrics = {"correct_in_file_order": float(np.mean(right))} if right else {}
      groups.append([episode.with_metrics(metrics) for episode in itertools.chain(*unseen)])
    return groups

  return collect_unseen


def _width(example: Example) -> int:
  return len(table_row(example).clauses)


def _by_row(
  collect: Collector, examples: Sequence[Example], orders: Sequence[Sequence[Order]], run: Handle
) -> list[list[Group]]:
  """Returns, for each row, a group for each of its orders."""
  shown = [
    reordered(example, order, **{ORDER: number})
    for example, own in zip(examples, orders, strict=True)
    for number, order in enumerate(own)
  ]
  groups = list(collect(shown, run))
  if len(groups) != len(shown):
    raise UserError("List a collector of column orders before any that adds or drops groups.")
  remaining = iter(groups)
  return [[next(remaining) for _ in own] for own in orders]


def _pooled(by_order: Sequence[Group]) -> Group:
  """Joins a row's groups, and logs what GRPO on each by itself would have lost."""
  mixed = not is_flat(list(itertools.chain(*by_order)))
  return [
    episode.with_metrics({"orders/flat": flat, "orders/only_pooled": flat and mixed})
    for group, flat in zip(by_order, map(is_flat, by_order), strict=True)
    for episode in group
  ]
