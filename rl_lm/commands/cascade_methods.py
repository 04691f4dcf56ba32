"""Runs cascades, self-cascades and votes over saved models."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.commands import resolve
from rl_lm.commands.cascade_models import SavedModel
from rl_lm.config import check_config, load_config
from rl_lm.errors import UserError, choose
from rl_lm.evaluation.cascades import Cascade, Decision, Sample
from rl_lm.evaluation.voting import ballots, winner
from rl_lm.rewards.checkers import CHECKERS
from rl_lm.rewards.outcomes import OutcomeReward
from rl_lm.rewards.timeouts import call_within
from rl_lm.rollout.scoring import score_groups
from rl_lm.training.failures import describe_failures
from rl_lm.types import Episode, Example, Messages, Outcome

METHODS = ("cascade", "self_cascade", "vote")
_BUDGET = 8


class Answer(NamedTuple):
  """What a cascade or a vote says to one prompt.

  Attributes:
    completion: The whole response that was chosen.
    answer: What `reward.answer_format` finds in it, or None if it abstains or is malformed.
    model: The label of the model that wrote it.
    queries: How many responses were sampled.
  """

  prompt: str | Messages
  completion: str
  answer: str | None
  abstained: bool
  model: str
  queries: int


class Trial(NamedTuple):
  """One method on its models: by budget, the decision on each example."""

  method: str
  models: Sequence[str]
  decisions: dict[int, list[Decision]]


class Asker:
  """Runs the methods. Only `graded` looks at gold answers."""

  def __init__(
    self, config: ConfigDict | str | Path, methods: Sequence[str], budget: int | None
  ) -> None:
    self.config = config if isinstance(config, ConfigDict) else load_config(config)
    check_config(self.config)
    self.methods = [choose("method", m, dict(zip(METHODS, METHODS, strict=True))) for m in methods]
    if budget is not None and (type(budget) is not int or budget < 1):
      raise UserError(f"The budget is {budget!r}, but must be a whole number from 1.")
    if budget is not None and self.methods == ["cascade"]:
      raise UserError("A cascade asks each model once, and has no budget. Name a model twice.")
    self._budget = budget or _BUDGET
    self._budgets = sorted({2**n for n in range(self._budget.bit_length())} | {self._budget})
    self.reward = resolve.reward_of(self.config, "ternary")
    (grader,) = self.reward.functions
    assert isinstance(grader, OutcomeReward)
    self._grader = grader

  def trials(self, saved: Sequence[SavedModel], examples: Sequence[Example]) -> list[Trial]:
    """Does all that concerns one model before it turns to the next."""
    chain, found = Cascade(examples, self._abstains), {}
    for place, model in enumerate(saved):
      with model.loaded():
        for method in self.methods:
          sample = model.sampler(len(METHODS) * place + METHODS.index(method))
          if method == "cascade":
            chain.ask(sample)
          elif (method, model.label) not in found:
            decide = self._vote if method == "vote" else self._self_cascade
            found[method, model.label] = Trial(method, [model.label], decide(sample, examples))
    trials = sorted(found.values(), key=lambda trial: trial.method)
    if "cascade" in self.methods and (len(saved) > 1 or not trials):
      stages = {count: chain.decisions(count) for count in range(1, len(saved) + 1)}
      trials.insert(0, Trial("cascade", [model.label for model in saved], stages))
    return trials

  def graded(self, trial: Trial) -> Trial:
    """Scores the chosen responses, each once."""
    chosen = {id(d.episode): [d.episode] for d in itertools.chain(*trial.decisions.values())}
    groups = score_groups(self.reward, chosen.values())
    if report := describe_failures(groups):
      if all(episode.score.total is None for (episode,) in groups):
        raise UserError(f"{report}\nMend reward.checker, and run this again.")
      if hosts.is_first():
        logging.warning("In the %s of %s, %s", trial.method, ", ".join(trial.models), report)
    scored = dict(zip(chosen, groups, strict=True))
    return trial._replace(
      decisions={
        budget: [Decision(scored[id(episode)][0], queries) for episode, queries in decisions]
        for budget, decisions in trial.decisions.items()
      }
    )

  def answer(self, trial: Trial, decision: Decision) -> Answer:
    """Describes a decision for the user."""
    (episode, queries), read = decision, self._read(decision.episode)
    model = trial.models[min(queries, len(trial.models)) - 1]
    text = None if isinstance(read, Outcome) else read
    return Answer(
      episode.example.prompt, episode.text, text, read is Outcome.ABSTAIN, model, queries
    )

  def _self_cascade(self, sample: Sample, examples: Sequence[Example]) -> dict[int, list[Decision]]:
    chain = Cascade(examples, self._abstains)
    for _ in range(self._budget):
      chain.ask(sample)
    return {budget: chain.decisions(budget) for budget in self._budgets}

  def _vote(self, sample: Sample, examples: Sequence[Example]) -> dict[int, list[Decision]]:
    groups = sample(examples, self._budget)
    answers = [list(map(self._read, group)) for group in groups]
    cast = hosts.on_first(lambda: [ballots(own, self._check) for own in answers])
    pairs = zip(itertools.chain(*answers), itertools.chain(*cast), strict=True)
    counted = [choice is not None for answer, choice in pairs if not isinstance(answer, Outcome)]
    if counted and not any(counted) and hosts.is_first():
      logging.warning("No answer got a vote: reward.checker accepts none as equal to itself.")
    return {
      size: [
        Decision(group[winner(own[:size])], size) for group, own in zip(groups, cast, strict=True)
      ]
      for size in self._budgets
    }

  def _read(self, episode: Episode) -> str | Outcome:
    return Outcome.MALFORMED if episode.truncated else self._grader.read(episode.text)

  def _abstains(self, episode: Episode) -> bool:
    return self._read(episode) is Outcome.ABSTAIN

  def _check(self, answer: str, other: str) -> bool | None:
    check = self._grader.check
    seconds = 0 if check in CHECKERS.values() else self.config.reward.timeout
    return call_within(seconds, lambda: check(answer, other), "reward.checker")
