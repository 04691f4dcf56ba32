"""Rewards each turn by its click, and credits it with the discounted clicks from there on."""

import dataclasses
import statistics
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rl_lm.objectives.returns import discounted_returns
from rl_lm.objectives.token_advantages import TokenRewards
from rl_lm.options import check_within
from rl_lm.recipes.sequential_rec.visit import Rules, Visit, row_of
from rl_lm.types import Episode, Example, Group, Score


class Clicks:
  """The visit's clicks. `per_token` moves each from the last token to the end of its own turn.

  The environment never sees the last turn that is allowed, so this plays the visit again.
  """

  needs_timeout = False

  def __init__(self, *, config: ConfigDict) -> None:
    self._rules = Rules(config)

  def check_examples(self, examples: Sequence[Example]) -> None:
    """Refuses rows that are not visits."""
    for example in examples[:1]:
      row_of(example)

  def __call__(self, episodes: Group) -> list[Score]:
    return list(map(self._score, episodes))

  def _score(self, episode: Episode) -> Score:
    turns = [m["content"] for m in episode.messages if m["role"] == "assistant"] or [episode.text]
    steps = Visit(self._rules, row_of(episode.example), episode.seed).play(turns)
    per_token, chosen = np.zeros(len(episode.tokens)), np.flatnonzero(episode.chosen)
    for turn, step in enumerate(steps):
      per_token[chosen[episode.turns[chosen] == turn][-1]] = step.click is not None
    per_token[chosen[-1]] -= (total := float(per_token.sum()))
    well_formed = statistics.fmean(step.well_formed for step in steps)
    return Score(total, {"steps": len(steps), "well_formed": well_formed}, per_token=per_token)


@dataclasses.dataclass(frozen=True)
class TurnReturns:
  """An advantage: G_t = r_t + discount * G_{t+1} over turns, less the group's mean G_t.

  r_t is what the turn's tokens earn. An episode that has ended counts as 0 in that mean, and one
  whose reward failed is left out. Nothing is scaled.

  Attributes:
    discount: Gamma. 1 seeks clicks per visit, and 0 only the next click.
  """

  discount: float = 1.0
  baseline = True  # So a group of one is warned of.

  def __post_init__(self) -> None:
    check_within(0, 1, "turn_returns", discount=self.discount)

  def __call__(self, groups: Sequence[Group]) -> list[list[np.ndarray]]:
    return [self._centred(group) for group in groups]

  def _centred(self, group: Group) -> list[np.ndarray]:
    turns = 1 + max(episode.turns.max(initial=0) for episode in group)
    returns = np.array([self._returns(episode, turns) for episode in group])
    scored = np.array([e.score.total is not None and e.chosen.any() for e in group])
    if scored.any():
      # Equal returns must give exactly 0, and not what rounding leaves of them.
      returns = (returns - returns[scored].mean(0)) * (np.ptp(returns[scored], axis=0) > 1e-9)
    return [
      own[e.turns] * e.chosen * counts
      for e, own, counts in zip(group, returns, scored, strict=True)
    ]

  def _returns(self, episode: Episode, turns: int) -> np.ndarray:
    if episode.score.total is None:
      return np.zeros(turns)
    rewards = TokenRewards().rewards(episode, episode.score.total)
    by_turn = np.bincount(episode.turns[episode.chosen], rewards, turns)
    return discounted_returns(by_turn, self.discount)
