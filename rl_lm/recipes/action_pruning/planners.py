"""Who picks the tactic: a language model, or one of the controls that it is compared with."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from rl_lm.errors import UserError, choose
from rl_lm.recipes.action_pruning.tasks import Info, Task
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.seams import Handle
from rl_lm.types import Episode, Example


@dataclasses.dataclass(frozen=True)
class Situation:
  """A moment at which a plan is due. `available` has the tactics that allow a valid action."""

  prompt: str
  available: tuple[str, ...]
  observation: Any
  info: Info


# Returns the tactics whose actions the agent may take. With none, it may take any valid action.
Planner: TypeAlias = Callable[[Situation, np.random.Generator], tuple[str, ...]]


def random_tactic(situation: Situation, rng: np.random.Generator) -> tuple[str, ...]:
  """Picks any that is available."""
  return (situation.available[rng.integers(len(situation.available))],)


def rule_planner(task: Task) -> Planner:
  """Picks at random among those that the task's rule prefers, or else among all available."""
  if not (rule := task.rule):
    raise UserError("action_pruning.planner=rule and supervised.steps need a task that has a rule.")

  def plan(situation: Situation, rng: np.random.Generator) -> tuple[str, ...]:
    preferred = rule(situation.observation, situation.info)
    preferred = [preferred] if isinstance(preferred, str) else preferred
    for name in preferred:
      choose("The task's rule", name, task.tactics)
    among = tuple(name for name in situation.available if name in preferred) or situation.available
    return random_tactic(dataclasses.replace(situation, available=among), rng)

  return plan


class ModelPlanner:
  """Scores each available tactic's name as the model's whole reply to the prompt.

  Scores are kept by prompt, so make a new planner once the weights have changed.

  Args:
    run: Has the model.
    encode: Its prompt encoder.
    sample: Whether to draw a tactic by the scores. Otherwise the best is taken.
    max_prompt_tokens: A longer prompt is refused.
  """

  def __init__(
    self, run: Handle, encode: PromptEncoder, sample: bool, max_prompt_tokens: int
  ) -> None:
    self._run, self._encode, self._sample, self._limit = run, encode, sample, max_prompt_tokens
    self.replies = functools.lru_cache(maxsize=2**14)(self._replies)

  def __call__(self, situation: Situation, rng: np.random.Generator) -> tuple[str, ...]:
    if len(names := situation.available) == 1:
      return names
    chances = self.probabilities(situation)
    return (names[rng.choice(len(names), p=chances) if self._sample else chances.argmax()],)

  def probabilities(self, situation: Situation) -> np.ndarray:
    """Returns P(name | prompt), normalised over the available names."""
    replies = self.replies(situation.prompt, situation.available)
    scores = np.array([reply.columns["sampler_logprob"].sum() for reply in replies], np.float64)
    return np.exp(scores - np.logaddexp.reduce(scores))

  def _replies(self, prompt: str, names: tuple[str, ...]) -> list[Episode]:
    """Each ends with the stop token, so that no name gains by being the start of another."""
    example = Example("the planner's prompt", prompt)
    if len(context := self._encode(example)) > self._limit:
      raise UserError(
        f"The planner's prompt has {len(context)} tokens, but rollout.max_prompt_tokens is "
        f"{self._limit}. Raise it, or shorten the task's texts: {prompt!r:.300}"
      )
    replies = [Episode.given(example, context, self._encode.response(example, n), n) for n in names]
    scored = zip(replies, self._run.logprobs(replies), strict=True)
    return [reply.with_columns(sampler_logprob=logprobs) for reply, logprobs in scored]


class Recorded:
  """A planner that also lists its real choices: each situation with several tactics, and its plan.

  Args:
    planner: Does the planning.
    forced: By the number of a choice, from 0, the tactic to take there instead.
  """

  def __init__(self, planner: Planner, forced: dict[int, str] | None = None) -> None:
    self._planner, self._forced = planner, forced or {}
    self.choices: list[tuple[Situation, tuple[str, ...]]] = []

  def __call__(self, situation: Situation, rng: np.random.Generator) -> tuple[str, ...]:
    plan = self._planner(situation, rng)  # Even if overruled, so that later draws stay the same.
    if len(situation.available) > 1:
      if len(self.choices) in self._forced:
        plan = (self._forced[len(self.choices)],)
      self.choices.append((situation, plan))
    return plan


# By name, what makes each from the task. With None, not even invalid actions are masked.
CONTROLS: dict[str, Callable[[Task], Planner | None]] = {
  "none": lambda task: None,
  "valid": lambda task: lambda situation, rng: (),
  "union": lambda task: lambda situation, rng: tuple(task.tactics),
  "random": lambda task: random_tactic,
  "rule": rule_planner,
}
