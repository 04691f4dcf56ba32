"""Entropy control by clipping (arXiv 2509.26114): its random reward, and a controller of ours.

The lower clip raises entropy and the upper one lowers it, each the more the narrower it is.
"""

import dataclasses
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from rl_lm.errors import UserError
from rl_lm.options import check_at_least
from rl_lm.rollout.seams import Handle
from rl_lm.rollout.seeds import Stream
from rl_lm.types import Episode, Group

_WIDTHS = ("clip_low", "clip_high")
_IGNORE_WIDTHS = ("cispo", "capped", "reinforce")


class RandomReward:
  """A reward that says nothing about the response.

  Each draw follows from the response's own seed, so there is no state to save or to share.

  Args:
    distribution: `bernoulli`, or `normal` for the standard normal.
    probability: Of a 1 under `bernoulli`.
    config: Has the seed, for episodes that no sampler drew.
  """

  def __init__(
    self,
    *,
    distribution: str = "bernoulli",
    probability: float = 0.5,
    config: ConfigDict | None = None,
  ) -> None:
    if distribution not in ("bernoulli", "normal"):
      raise ValueError(f"random.distribution must be bernoulli or normal, but is {distribution!r}.")
    if not 0 < probability < 1:
      raise ValueError(f"random.probability must be above 0 and below 1, but is {probability}.")
    if distribution == "normal" and probability != 0.5:
      raise ValueError("Only random.distribution=bernoulli reads random.probability. Unset it.")
    self._distribution, self._probability = distribution, probability
    self._seed = config.seed if config else 0

  def __call__(self, episodes: Group) -> list[float]:
    return [self._draw(episode, place) for place, episode in enumerate(episodes)]

  def _draw(self, episode: Episode, place: int) -> float:
    own = episode.seed or (episode.version, zlib.crc32(ascii(episode.example.id).encode()), place)
    random = np.random.default_rng((self._seed, Stream.RANDOM_REWARD, *own))
    if self._distribution == "normal":
      return float(random.standard_normal())
    return float(random.random() < self._probability)


@dataclasses.dataclass(kw_only=True)
class TargetEntropy:
  """A hook that holds the logged entropy at a target by moving the two clip widths.

  A proportional-integral rule turns the relative error into a push from -1 to 1. At 0 the widths
  are those that the run began with. Towards 1 the lower narrows and the upper widens, each
  geometrically up to its bound; towards -1 it is the other way round.

  Attributes:
    target: In nats per token. At 0 it is the entropy of the first step.
    gain: The push for each unit of 1 - entropy / target.
    integral_gain: What each step adds to a lasting push, for each such unit.
    narrowest: The least that a width may become.
    widest: The most. A wider start, such as infinity, is brought down to it.
    config: If given, it is checked for clips that could never act.
  """

  target: float = 0.0
  gain: float = 10.0
  integral_gain: float = 0.5
  narrowest: float = 0.02
  widest: float = 2.0
  config: dataclasses.InitVar[ConfigDict | None] = None

  def __post_init__(self, config: ConfigDict | None) -> None:
    gains = dict(gain=self.gain, integral_gain=self.integral_gain)
    check_at_least(0, "target_entropy", target=self.target, **gains)
    if not self.gain + self.integral_gain:
      raise ValueError("With both of target_entropy's gains at 0 no width would move. Raise one.")
    if not 0 < self.narrowest < self.widest < math.inf:
      raise ValueError(
        "target_entropy needs 0 < narrowest < widest < inf, but they are "
        f"{self.narrowest} and {self.widest}."
      )
    if config:
      self._check_clips_act(config)
    self._state: dict[str, Any] = {}

  def __call__(self, run: Handle, metrics: Mapping[str, float]) -> dict[str, float] | None:
    if not run.coefficients.keys() >= set(_WIDTHS):
      raise UserError(
        "target_entropy needs an objective with the coefficients clip_low and clip_high."
      )
    entropy = metrics.get("entropy", math.nan)
    if not math.isfinite(entropy) or not (self._state or self.target or entropy > 0):
      return None
    state = self._state = self._state or {
      "target": self.target or entropy,
      "start": [min(max(run.coefficients[w], self.narrowest), self.widest) for w in _WIDTHS],
      "integral": 0.0,
    }
    error = max(1 - entropy / state["target"], -1)
    quick, before = self.gain * error, state["integral"]
    # The integral grows only until the push is at its limit, so it has nothing to unwind later.
    least, most = min(before, -1 - quick), max(before, 1 - quick)
    state["integral"] = min(max(before + self.integral_gain * error, least), most)
    push = min(max(quick + state["integral"], -1), 1)

    bounds = (self.narrowest, self.widest) if push > 0 else (self.widest, self.narrowest)
    for name, start, bound in zip(_WIDTHS, state["start"], bounds, strict=True):
      run.coefficients[name] = start ** (1 - abs(push)) * bound ** abs(push)
    logged = {"target": state["target"], "push": push, **{w: run.coefficients[w] for w in _WIDTHS}}
    return {f"target_entropy/{name}": value for name, value in logged.items()}

  def get_state(self) -> dict[str, Any]:
    return dict(self._state)

  def set_state(self, state: Mapping[str, Any]) -> None:
    self._state = dict(state)

  def _check_clips_act(self, config: ConfigDict) -> None:
    objective = config.objective
    if objective.name != "policy" and ":" not in objective.name:
      raise ValueError(f"target_entropy moves clip widths, which {objective.name} does not have.")
    if objective.surrogate in _IGNORE_WIDTHS:
      raise ValueError(
        f"target_entropy moves clip widths, which objective.surrogate={objective.surrogate} "
        "ignores. Set it to clip or dual_clip."
      )
    # A correction takes a stale batch's lag out of the ratio.
    lags = config.rollout.max_staleness and not objective.correction
    if config.rl.minibatches * config.rl.epochs == 1 and not lags:
      raise ValueError(
        "With one update on each fresh or corrected batch nothing is ever clipped, so "
        "target_entropy has no effect. Raise rl.minibatches or rl.epochs."
      )
    if (least := min(objective.clip_low, objective.clip_high)) < self.narrowest:
      raise ValueError(
        f"A clip width starts at {least}, below target_entropy.narrowest={self.narrowest}. Set "
        "narrowest and widest to either side of the widths."
      )
