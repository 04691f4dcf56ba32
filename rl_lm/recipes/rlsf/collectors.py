"""What RLSF trains on in place of `reward.name`, which is left to grade the evaluations."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

from rl_lm.checkpoints import files
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.recipes.rlsf import spans
from rl_lm.recipes.rlsf.preferences import Ranked
from rl_lm.rewards.reward_model import STAGE, RewardModel
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.pairs import pairs
from rl_lm.rollout.seams import Collector, Handle, declares
from rl_lm.types import Episode, Group, Score


def scaled(score: float, low: float, high: float) -> float:
  """Maps [low, high] linearly to [-1, 1], and clips what lies outside."""
  return float(np.interp(score, [low, high], [-1.0, 1.0]))


class ScaledReward:
  """The run's reward model, with its range on the preference data mapped to [-1, 1].

  That data has no response that is cut off or lacks an answer, so such a one simply gets -1.
  """

  def __init__(self, config: ConfigDict, workdir: Workdir) -> None:
    self._model = RewardModel(config=config, workdir=workdir)
    self._path = workdir.path / STAGE / "range.json"
    self._range: dict[str, float] = {}
    options = options_of(config, "cot_decoding")
    self._opening, self._closing = options.get("opening", ""), options.get("closing", "")

  def __call__(self, episodes: Group) -> list[Score]:
    return list(map(self._score, episodes, self._model(episodes)))

  def load(self, ranked: Callable[[], Sequence[Ranked]], run: Handle) -> None:
    """Loads the model, and measures its range unless an earlier command has."""
    self._model.load()
    if not files.exists(self._path):
      groups = [
        [Episode.given(prompt, (), (), text) for text in sorted({t.text for p in own for t in p})]
        for prompt, own in ranked()
      ]
      scored = run.score(self._model, groups, len(groups))
      totals = [e.score.total for group in scored for e in group if e.score.total is not None]
      if not (totals and np.ptp(totals) > 0):
        raise UserError(
          "The reward model tells no two traces apart. Check rlsf.reward_learning_rate and "
          "bradley_terry.learning_rate, and start again in a new workdir."
        )
      files.write_json(self._path, {"low": min(totals), "high": max(totals)})
    self._range = files.read_json(self._path)

  def _score(self, episode: Episode, raw: Score) -> Score:
    text, opening = episode.text, self._opening
    span = spans.delimited(text, opening, self._closing) if opening else spans.whole(text)
    if episode.truncated or not span:
      return Score(-1.0)
    if raw.total is None:
      return raw
    return Score(scaled(raw.total, **self._range), {"raw": raw.total})


@declares(grades_itself=True)
def self_reward(collect: GroupCollector, *, config: ConfigDict, workdir: Workdir) -> Collector:
  """Samples as usual, and scores with the reward model that the recipe fits to its pairs."""
  _check_recipe("self_reward", config)
  if not isinstance(collect, GroupCollector):
    raise ValueError("self_reward replaces the sampler's reward, so list it first.")
  if config.objective.name in ("dpo", "ipo", "bradley_terry"):
    raise ValueError(f"{config.objective.name} reads pairs. Start from --config=rlsf_dpo.")
  return dataclasses.replace(collect, reward=ScaledReward(config, workdir))


@declares(grades_itself=True)
def self_pairs(collect: GroupCollector, *, config: ConfigDict) -> Collector:
  """Replays the pairs that the recipe makes, so `data.train` need have none."""
  _check_recipe("self_pairs", config)
  replay = pairs(collect, config=config)
  del vars(replay)["check_examples"]
  vars(replay).update(replays_own_pairs=True)
  return replay


def _check_recipe(name: str, config: ConfigDict) -> None:
  if config.recipe != "rlsf" and ":" not in config.recipe:
    raise ValueError(f"{name} needs recipe=rlsf. Start from --config=rlsf or --config=rlsf_dpo.")
