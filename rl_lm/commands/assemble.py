"""From a config, and the seams that were given in Python, to the method that the loop runs."""

import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from absl import logging
from ml_collections import ConfigDict

from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import datasets, models, names, resolve
from rl_lm.commands.given import Seams
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.seams import Collector, Hook, PromptSource
from rl_lm.training.annotators import needed_annotators
from rl_lm.training.contracts import check_loss, check_source, check_state_methods
from rl_lm.training.health import WarnIfNotLearning
from rl_lm.training.method import Method
from rl_lm.training.spectra import log_iso
from rl_lm.types import Example


class MethodParts:
  """A method's names, resolved before any data or model is read, so that mistakes show at once."""

  def __init__(self, config: ConfigDict, workdir: Workdir, given: Seams | None = None) -> None:
    self._config, rollout, rl = config, config.rollout, config.rl
    self.given = given = (given or Seams()).showing_attributes()

    def seam(key: str, name: str) -> Any:
      return names.seam(config, key, name, workdir)

    self.reward = resolve.reward_of(config, given.reward, workdir)
    self.environment = given.environment or seam("rollout.environment", rollout.environment)
    self.generator = given.generator or (
      rollout.generator and names.maker(config, "rollout.generator", rollout.generator, workdir)
    )
    self._advantage = given.advantage or seam("advantage.name", config.advantage.name)
    self._objective = resolve.objective_of(config, given.objective)
    check_loss(self._objective.loss)
    self._optimizer = given.optimizer or resolve.optimizer_of(
      "optimizer", config.optimizer, rl.steps * rl.minibatches * rl.epochs
    )
    self._source = given.source or names.maker(config, "rollout.source", rollout.source, workdir)
    found = given.source or names.find("rollout.source", rollout.source)
    if not callable(found):
      raise UserError("Pass the source's class, or a function that makes it from the examples.")
    self._source_needs = [
      name for name, p in names.parameters_of(found).items() if p.default is p.empty
    ]
    self._wrappers = (
      [given.collector]
      if given.collector
      else resolve.wrappers_of(config, "rollout.collector", workdir)
    )
    listed = names.listed("" if given.collector else rollout.collector)
    wrappers = [names.find("rollout.collector", name) for name in listed] or self._wrappers
    # A collector that has rewards of its own, from a log or a vote, needs no gold answers.
    self.grades_training = not any(getattr(wrap, "grades_itself", False) for wrap in wrappers)
    # The collector that a function returns does not have that function's attributes.
    self._wrapping_functions = [wrap for wrap in wrappers if not inspect.isclass(wrap)]
    self._annotators = [*(seam("rl.annotators", n) for n in rl.annotators), *given.annotators]
    self._hooks = [*(seam("rl.hooks", name) for name in rl.hooks), *given.hooks]
    if self._advantage is None:
      raise UserError("advantage.name is empty. Name one, such as grpo.")
    if self._objective.together > 1 and not self._wrappers:
      raise UserError(
        "The objective compares given responses, and sampled ones have no labels. Set "
        "rollout.collector=pairs, or start from --config=dpo."
      )
    needs_values = getattr(self._advantage, "needs_values", False)
    if config.objective.critic and not needs_values:
      raise UserError(
        "The advantage would ignore objective.critic. Set advantage.name=gae, or give your own "
        "the attribute needs_values, and have it write the column value_target."
      )
    if needs_values and not (self._objective.heads and self._objective.heads.needs_old):
      raise UserError(
        f"advantage.name={config.advantage.name} reads the values of a critic. Set "
        "objective.critic=value_head."
      )

  def build(
    self, examples: Sequence[Example], encode: PromptEncoder, hooks: Sequence[Hook] = ()
  ) -> Method:
    """Returns the method that trains on `examples`, with `hooks` before its own."""
    config, objective = self._config, self._objective
    size = config.rollout.group_size
    sampling = dataclasses.replace(
      models.training_sampling(config, encode.tokenizer),
      keep_hidden=objective.needs_sampler_distribution,
    )
    layers: list[Collector] = [
      GroupCollector(
        encode, sampling, size, self.reward, self.environment, budget=models.budget_of(config)
      )
    ]
    for wrap in self._wrappers:
      layers.append(wrap(layers[-1]))
      if check := getattr(layers[-1], "check_examples", None):
        check(examples)
    if getattr(layers[-1], "group_size", 0) == 1 and getattr(self._advantage, "baseline", False):
      if not isinstance(layers[-1], GroupCollector):
        raise UserError(
          "The collector gives each episode a group of one, so "
          f"advantage.name={config.advantage.name} would give it 0. Use --config=ilql or rft, or "
          "reinforce_pp without its baseline."
        )
      logging.warning("With rollout.group_size=1 every advantage is 0, so rewards teach nothing.")
    source = self._source_of(examples, encode)
    check_source(source)
    stateful = [self.environment, *self.reward.functions, *layers[:-1], *self._wrapping_functions]
    others = [source, layers[-1], self._advantage, *self._annotators, *self._hooks]
    check_state_methods([*stateful, *others])
    if step_metrics := getattr(source, "step_metrics", None):
      hooks = [*hooks, lambda run, metrics: step_metrics()]
    return Method(
      source,
      layers[-1],
      self._advantage,
      objective,
      self._optimizer,
      [*needed_annotators(config, objective, self._advantage), *self._annotators],
      [log_iso, WarnIfNotLearning(config), *hooks, *self._hooks],
      stateful=stateful,
      reward=self.reward,
    )

  def _source_of(self, examples: Sequence[Example], encode: PromptEncoder) -> PromptSource:
    """A source that makes prompts of its own may require the keywords `encode` and `held_out`."""
    offered = {"encode": encode, "held_out": self._held_out}
    needed = {name: x for name, x in offered.items() if name in self._source_needs}
    return self._source(examples, **needed)

  def _held_out(self) -> Iterator[Example]:
    """Yields every test and validation example, also those past `eval.max_examples`."""
    config = changed(self._config, {"eval.max_examples": 0})
    for sources, split in ((config.data.eval, "test"), (config.data.validation, "validation")):
      for examples in datasets.read_sets(config, sources, split, None).values():
        yield from examples
