"""Grades each of reasoning-gym's problems with its own generator's verifier."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from rl_lm.errors import UserError, choose
from rl_lm.rewards import outcomes
from rl_lm.tasks import gym
from rl_lm.types import Episode, Example, Group, Outcome, Score


class GymReward:
  """A `Reward` under which only full marks are correct. The mark is logged as `gym_score`.

  Args:
    values: `binary` or `ternary`, as the rewards of those names, or `partial`: the mark itself.
    seconds: The processor time after which an answer is wrong.
  """

  needs_timeout = False

  def __init__(self, *, config: ConfigDict, values: str = "binary", seconds: float = 5.0) -> None:
    ternary = outcomes.ternary_values(config.reward.error_penalty)
    prices = {"binary": outcomes.BINARY_VALUES, "ternary": ternary, "partial": None}
    self._values = choose("reasoning_gym.values", values, prices)
    self._read = choose(
      "reward.answer_format", config.reward.answer_format, outcomes.ANSWER_FORMATS
    )
    self._truncated_is_malformed, self._seconds = values == "ternary", seconds
    if not 0 < seconds <= 10:
      raise UserError(f"reasoning_gym.seconds is {seconds}, but must be above 0 and at most 10.")

  def check_examples(self, examples: Sequence[Example]) -> None:
    """Refuses other data, and verifiers that need a sandbox where there is none."""
    for spec in {repr(spec): spec for spec in (_origin(e)["spec"] for e in examples)}.values():
      gym.check_may_run(spec, "verifier")

  def __call__(self, episodes: Group) -> list[Score]:
    return [self._score(episode) for episode in episodes]

  def _score(self, episode: Episode) -> Score:
    origin, mark = _origin(episode.example), 0.0
    cut_off = episode.truncated and self._truncated_is_malformed
    answer = Outcome.MALFORMED if cut_off else self._read(episode.text)
    if isinstance(answer, Outcome):
      outcome = answer
    else:
      gym.check_may_run(origin["spec"], "verifier")
      problem = origin["spec"], origin["index"], origin["question"]
      mark = gym.ask("score", *problem, answer, self._seconds)
      outcome = Outcome.CORRECT if mark == 1 else Outcome.WRONG
    return Score(self._values[outcome] if self._values else mark, {"gym_score": mark}, outcome)


def _origin(example: Example) -> dict:
  if not isinstance(origin := example.fields.get("gym"), dict):
    raise UserError(
      f"The reward reasoning_gym grades only task:gym.NAME, and {example.id} is not from one, or "
      "has lost its column `gym`. Set another reward.name."
    )
  return origin
