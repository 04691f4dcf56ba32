"""Finds the tokens of critiques, and routes each reward's advantage to the tokens it trains."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rl_lm.errors import UserError
from rl_lm.model.tokenizer import Tokenizer
from rl_lm.objectives.advantages import grpo
from rl_lm.options import check_at_least
from rl_lm.recipes.stc.markup import Markup
from rl_lm.recipes.stc.rewards import CONSISTENCY, FORMAT
from rl_lm.rollout.seams import Handle
from rl_lm.types import Episode, Group

_COLUMNS = ("critique", "step", "verdict")
_NO_VERDICT = -1


class CritiqueTokens:
  """An annotator that reads the sampled ids, and never encodes their text again.

  `critique` is 1 on a critique's tokens, tags included. A token that also holds reasoning is not
  among them, so the answer stays outside. `step` counts from 0, and `verdict` is that step's or -1.
  """

  def __init__(self, *, config: ConfigDict | None = None) -> None:
    self._markup = Markup.of(config)

  def __call__(self, episodes: Sequence[Episode], run: Handle) -> dict[str, list[np.ndarray]]:
    found = [self._columns(episode, run.tokenizer) for episode in episodes]
    return {name: [own[row] for own in found] for row, name in enumerate(_COLUMNS)}

  def _columns(self, episode: Episode, tokenizer: Tokenizer) -> np.ndarray:
    prefix = episode.context[len(episode.context) - episode.spent :]
    text, spans = tokenizer.decode_with_spans([*prefix, *episode.tokens], tokenizer.stop_ids)
    starts, ends = spans[len(prefix) :].T
    steps = self._markup.steps(text)
    inside = np.zeros(len(text), bool)
    for step in steps:
      inside[slice(*step.critique)] = True
    reasoning = ~inside & np.array([not character.isspace() for character in text], bool)

    def holds(characters: np.ndarray) -> np.ndarray:
      before = np.concatenate([[0], np.cumsum(characters)])
      return before[ends] > before[starts]

    # What follows the last step, as the stop token does, is a step of its own with no verdict.
    places = np.searchsorted([step.critique[1] for step in steps], starts, side="right")
    verdicts = [_NO_VERDICT if step.verdict is None else step.verdict for step in steps]
    columns = holds(inside) & ~holds(reasoning), places, np.array([*verdicts, _NO_VERDICT])[places]
    return np.array(columns, np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StcAdvantage:
  """A = reason N(R_reason) + format N(R_format) + critique m N(R_crit) + dense (1 - m) D.

  N normalises within the group, and m is the column `critique`. D sums the model's own verdicts
  from the token's step onward, each normalised over all the group's steps. The fields are weights.
  """

  reason: float = 1.0
  critique: float = 1.0
  format: float = 0.1
  dense: float = 0.0
  baseline = True  # So that a group of one is warned of.

  def __post_init__(self) -> None:
    check_at_least(0, "stc_advantage", **vars(self))

  def __call__(self, groups: Sequence[Group]) -> list[list[np.ndarray]]:
    return [self._of_group(group) for group in groups]

  def _of_group(self, group: Group) -> list[np.ndarray]:
    scored = [episode.score.total is not None for episode in group]
    for episode, has_score in zip(group, scored, strict=True):
      if "critique" not in episode.columns or (has_score and FORMAT not in episode.score.parts):
        raise UserError(
          "stc_advantage needs outside_critiques in rollout.collector, and critique_tokens in "
          "rl.annotators. Start from --config=stc."
        )
    rewards = [(e.score.total, *map(e.score.parts.get, (FORMAT, CONSISTENCY))) for e in group]
    reason, form, consistency = map(grpo, np.array(rewards, float).T)  # None is NaN.
    shared = self.reason * reason + self.format * form
    return [
      np.where(episode.columns["critique"], self.critique * own, self.dense * dense) + everywhere
      for episode, everywhere, own, dense in zip(
        group, shared, consistency, _verdicts_to_go(group), strict=True
      )
    ]


def _verdicts_to_go(group: Group) -> list[np.ndarray]:
  """Returns D for each token. A step without a verdict adds nothing, and enters no statistic."""
  verdicts, places = [], []
  for episode in group:
    _, firsts, own = np.unique(episode.columns["step"], return_index=True, return_inverse=True)
    found = episode.columns["verdict"][firsts]
    verdicts.append(
      np.where((found != _NO_VERDICT) & (episode.score.total is not None), found, np.nan)
    )
    places.append(own)
  normalised = np.split(grpo(np.concatenate(verdicts)), np.cumsum(list(map(len, verdicts)))[:-1])
  return [np.cumsum(x[::-1])[::-1][own] for x, own in zip(normalised, places, strict=True)]
