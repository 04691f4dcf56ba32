"""Adaptive guided replay: a prompt that the policy fails is asked again, with a hint."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Sequence

from ml_collections import ConfigDict

from rl_lm.recipes.taosr_agrl import wording
from rl_lm.recipes.taosr_agrl.reward import marks
from rl_lm.recipes.taosr_agrl.rows import check_rows_are_graded, gold_of, telling
from rl_lm.recipes.taosr_agrl.rules import table_of
from rl_lm.rollout import wrappers
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.seams import Collector, Handle
from rl_lm.rollout.seeds import Stream
from rl_lm.types import Example, Group


def with_hint(example: Example, names: Iterable[str]) -> Example:
  """Returns the example with a prompt that states these of its gold grades."""
  hint = wording.hint({name: gold_of(example)[name] for name in names})
  return dataclasses.replace(example, prompt=wording.followed_by(example.prompt, hint))


class GuidedReplay:
  """A collector that replaces each failed group by one sampled with a hint on its weak dimensions.

  The replaced groups follow the batch, marked `set_aside`.

  Args:
    collect: The default collector.
    config: Names the rule table, and says where the sampler runs.
    threshold: A group has failed if its mean reward is at most this. A dimension is weak if its
      mean mark is below it.
    train_hinted: Whether guided responses are trained under the hinted prompt, not the plain one.
  """

  def __init__(
    self,
    collect: Collector,
    *,
    config: ConfigDict,
    threshold: float = 0.1,
    train_hinted: bool = False,
  ) -> None:
    if not isinstance(collect, GroupCollector):
      raise ValueError("guided_replay must come first, as in 'guided_replay, difficulty_filter'.")
    if not math.isfinite(threshold):
      raise ValueError(f"guided_replay.threshold must be a finite number, but is {threshold}.")
    check_rows_are_graded(config)
    self._table, self._config, self._plain = table_of(config), config, collect
    self._guided = dataclasses.replace(collect, reward=None, stream=Stream.GUIDED)
    self._threshold, self._train_hinted = threshold, train_hinted

  def __call__(self, examples: Sequence[Example], run: Handle) -> list[Group]:
    first = self._plain(examples, run)
    weak = [self.weak_dimensions(group) for group in first]
    failed = [(group, names) for group, names in zip(first, weak, strict=True) if names]
    replays = iter(self._replay(failed, run) if failed else ())
    batch, replaced = [], []
    for group, names in zip(first, weak, strict=True):
      metrics = {"replay/rate": float(bool(names)), "replay/tokens_per_prompt": 0.0}
      if (mean := wrappers.mean_merit(group)) is not None:
        metrics["replay/unguided_reward"] = mean
      if names:
        guided = next(replays)
        # Under the plain prompt, these would teach the policy to cite a hint that is not there.
        citing = [e for e in guided if e.off_policy and wording.cites_hint(e)]
        metrics |= self._describe(guided, names) | {"replay/cites_hint": len(citing) / len(guided)}
        if usable := [e for e in guided if not any(e is other for other in citing)]:
          replaced.append(wrappers.set_aside(group))
          group = usable
        replaced += [wrappers.set_aside(citing)] if citing else []
      batch.append([group[0].with_metrics(metrics), *group[1:]])
    return [*batch, *replaced]

  def weak_dimensions(self, group: Group) -> list[str]:
    """Returns what to give a hint on, which is nothing unless the group has failed."""
    if (mean := wrappers.mean_merit(group)) is None or mean > self._threshold:
      return []
    scored = [episode for episode in group if episode.score.total is not None]
    found = [marks(self._table, wording.read(self._table, e), e.example) for e in scored]
    return [
      name
      for name in telling(self._table, group[0].example)
      if statistics.fmean(own[name] for own in found) < self._threshold
    ]

  def _replay(self, failed: Sequence[tuple[Group, list[str]]], run: Handle) -> list[Group]:
    sampled = self._guided([with_hint(group[0].example, names) for group, names in failed], run)
    episodes = []
    for (group, _), guided in zip(failed, sampled, strict=True):
      if not self._train_hinted:
        guided = [dataclasses.replace(e, context=group[0].context, off_policy=True) for e in guided]
      episodes += [dataclasses.replace(e, example=group[0].example) for e in guided]
    if not self._train_hinted:
      episodes = wrappers.as_if_sampled(episodes, run, self._plain.sampling, self._config)
    size, reward = self._plain.group_size, self._plain.reward
    groups: list[Group] = [episodes[i : i + size] for i in range(0, len(episodes), size)]
    return run.score(reward, groups, len(groups)) if reward else groups

  def _describe(self, guided: Group, names: Sequence[str]) -> dict[str, float]:
    metrics = {f"replay/hinted/{name}": float(name in names) for name in self._table.grades}
    metrics["replay/tokens_per_prompt"] = sum(int(episode.chosen.sum()) for episode in guided)
    if rewards := [e.score.merit for e in guided if e.score.merit is not None]:
      metrics["replay/guided_reward"] = statistics.fmean(rewards)
      metrics["replay/guided_spread"] = statistics.pstdev(rewards)
    return metrics
