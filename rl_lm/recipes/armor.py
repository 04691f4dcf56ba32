"""ARMOR (arXiv 2607.10481): anchors from the reference, a mixed ratio, and reference resets."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from rl_lm.objectives.ratios import MAX_LOG_RATIO, token_ratio
from rl_lm.options import check_at_least
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.seams import Collector, Handle
from rl_lm.rollout.seeds import Stream
from rl_lm.rollout.wrappers import as_if_sampled
from rl_lm.training.state import copy_of
from rl_lm.types import Batch, Episode, Example, Group


class Anchors:
  """A collector that gives the last place in each mixed group to a right answer of the reference's.

  It drops nothing: `dynamic_sampling` goes round it, and replaces the groups without an anchor.

  Args:
    collect: The default collector, whose group size counts the anchor.
    candidates: How many responses the reference gets to find a right one.
    keep_all_wrong: Whether a prompt on which the policy was always wrong gets an anchor too.
    config: Says which rewards count as right, and where the sampler runs.
  """

  needs_reference = True

  def __init__(
    self,
    collect: Collector,
    *,
    candidates: int = 4,
    keep_all_wrong: bool = False,
    config: ConfigDict | None = None,
  ) -> None:
    if not isinstance(collect, GroupCollector):
      raise ValueError("anchors must come first, as in 'anchors, dynamic_sampling'.")
    check_at_least(1, "anchors", candidates=candidates)
    if collect.group_size < (least := 2 if keep_all_wrong else 3):
      raise ValueError(
        f"The anchor takes one place in a group, and rollout.group_size={collect.group_size} "
        f"leaves too few to compare. Raise it to {least} or more."
      )
    self._own = dataclasses.replace(collect, group_size=collect.group_size - 1)
    self._reference = dataclasses.replace(
      collect, group_size=candidates, stream=Stream.ANCHORS, model="reference"
    )
    self._keep_all_wrong = keep_all_wrong
    self._correct_at = config.eval.correct_at if config else 1.0
    self._config = config

  def __call__(self, examples: Sequence[Example], run: Handle) -> list[Group]:
    groups = [list(group) for group in self._own(examples, run)]
    asked = [place for place, group in enumerate(groups) if self._wants_anchor(group)]
    drawn = self._reference([examples[place] for place in asked], run) if asked else []
    candidates = dict(zip(asked, drawn, strict=True))
    firsts = {place: next(filter(self._is_right, c), None) for place, c in candidates.items()}
    found = {place: first for place, first in firsts.items() if first}
    anchors = as_if_sampled(list(found.values()), run, self._own.sampling, self._config)
    for place, anchor in zip(found, anchors, strict=True):
      groups[place].append(dataclasses.replace(anchor, off_policy=True))

    for place, group in enumerate(groups):
      metrics = {
        "anchors/keep_rate": float(place in found),
        "anchors/tokens_per_prompt": sum(int(e.chosen.sum()) for e in candidates.get(place, ())),
        **({"anchors/found": float(place in found)} if place in candidates else {}),
      }
      group[0] = group[0].with_metrics(metrics)
    return list(groups)

  def keeps(self, group: Group) -> bool:
    """Tells `dynamic_sampling` whether the group has an anchor."""
    return group[-1].off_policy

  def _is_right(self, episode: Episode) -> bool:
    return episode.score.is_correct(self._correct_at)

  def _wants_anchor(self, group: Group) -> bool:
    grades = {self._is_right(episode) for episode in group if episode.score.total is not None}
    return False in grades and (True in grades or self._keep_all_wrong)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixedRatio:
  """The ratio (alpha pi + (1 - alpha) pi_ref) / (alpha pi_old + (1 - alpha) pi_ref), per token.

  Attributes:
    alpha: The policy's share. ARMOR takes (G - 1) / G for groups of G, and 1 is the plain ratio.
  """

  alpha: float = 0.9375

  def __post_init__(self) -> None:
    if not 0 < self.alpha <= 1:
      raise ValueError(f"mixed_ratio.alpha must be above 0 and at most 1, but is {self.alpha}.")

  @property
  def needs_reference(self) -> bool:
    return self.alpha < 1

  def __call__(self, logprob: jax.Array, behaviour_logprob: jax.Array, batch: Batch) -> jax.Array:
    if self.alpha == 1:
      return token_ratio(logprob, behaviour_logprob, batch)
    reference = jnp.where(batch.mask, batch.columns["reference_logprob"], 0)
    # Both mixtures are divided by alpha, which cancels.
    share = reference + math.log1p(-self.alpha) - math.log(self.alpha)
    log_ratio = jnp.logaddexp(logprob, share) - jnp.logaddexp(behaviour_logprob, share)
    return jnp.exp(jnp.clip(log_ratio, -MAX_LOG_RATIO, MAX_LOG_RATIO))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResetReference:
  """A hook that makes the reference a copy of the policy.

  Attributes:
    every: After every this many steps, or never at 0.
    until: The last step after which it may do so. At 0 there is no last.
  """

  every: int = 40
  until: int = 0
  needs_reference = True

  def __post_init__(self) -> None:
    if min(self.every, self.until) < 0 or 0 < self.until < self.every:
      raise ValueError(
        "reset_reference needs every to be 0 or more, and until to be 0 or at least as large. "
        f"They are {self.every} and {self.until}."
      )

  def __call__(self, run: Handle, metrics: Mapping[str, float]) -> dict[str, float]:
    due = self.every > 0 and run.step % self.every == 0 and not 0 < self.until < run.step
    if due:
      run.params["reference"] = None  # Frees its memory before the copy is made.
      run.params["reference"] = copy_of(run.params["policy"])
    return {"reference_reset": int(due)}
