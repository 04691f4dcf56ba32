"""The prompt source that gives some prompts their prefix."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rl_lm.rollout.seams import Handle, PromptSource, Stateful
from rl_lm.rollout.seeds import Stream
from rl_lm.training.metrics import rollout_metrics
from rl_lm.types import Example, Group, needs_reference

_LOGGED = ("reward", "entropy", "length", "flat_groups")


def tosses(count: int, probability: float, run: Handle) -> np.ndarray:
  """Returns which of this step's `count` prompts get their prefix. A refill has its own seed."""
  return np.random.default_rng((run.seed, Stream.PREFIX_COIN, run.step)).random(count) < probability


class PrefixedSource:
  """Tosses a coin for each prompt of another source, and describes the two kinds of group apart."""

  def __init__(
    self, source: PromptSource, prefix_of: Callable[[Example], str], probability: float
  ) -> None:
    self._source, self._prefix_of, self._probability = source, prefix_of, probability
    self._groups: Sequence[Group] = ()
    self.needs_reference = needs_reference(source)
    if isinstance(source, Stateful):
      self.get_state, self.set_state = source.get_state, source.set_state
    for name in ("snapshot_state", "stop_workers"):
      if hasattr(source, name):
        setattr(self, name, getattr(source, name))

  def examples(self, count: int, run: Handle) -> list[Example]:
    """Returns the other source's examples. One that has no prefix stays as it is."""
    examples = self._source.examples(count, run)
    return [
      dataclasses.replace(example, prefix=self._prefix_of(example) or example.prefix)
      if won
      else example
      for example, won in zip(examples, tosses(len(examples), self._probability, run), strict=True)
    ]

  def observe(self, groups: Sequence[Group]) -> None:
    """Keeps the groups for `log`. A collector that read their scores could not work ahead."""
    self._source.observe(groups)
    self._groups = groups

  def log(self, run: Handle, metrics: Mapping[str, float]) -> dict[str, float]:
    """A hook that returns the step's main metrics for each kind of group that it had."""
    kinds: dict[str, list[Group]] = {"prefixed": [], "plain": []}
    for group in self._groups:
      kinds["prefixed" if group[0].example.prefix else "plain"].append(group)
    found = {"prefixed/share": len(kinds["prefixed"]) / max(len(self._groups), 1)}
    self._groups = ()
    for kind, groups in kinds.items():
      own = rollout_metrics(groups, run.version) if groups else {}
      found |= {f"{kind}/{name}": own[name] for name in _LOGGED if name in own}
    return found
