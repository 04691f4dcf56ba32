"""What a recipe is given: a config with its names resolved, and the steps common to recipes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optax
from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.checkpoints.export import export_model
from rl_lm.checkpoints.files import exists, read_json
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.model.card import ModelCard
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.seams import Environment
from rl_lm.training.evaluator import Evaluator
from rl_lm.training.method import Method
from rl_lm.training.run import Run
from rl_lm.training.spectra import save_spectra
from rl_lm.training.stage import Stage
from rl_lm.training.wandb_log import WandbLog
from rl_lm.types import Episode, Example, PyTree


@dataclasses.dataclass(frozen=True)
class Job:
  """One training run, checked and ready. No weights are loaded yet.

  Attributes:
    initial_params: Loads the weights that `model.name` names.
    examples: Those of `data.train` whose prompts fit.
    demonstrations: The supervised stage's examples, whose `answer` is the response to learn.
    demonstrate: Makes the episode of one, with the environment's replies if it has several turns.
    method_on: Builds `method` anew, with all its seams, for examples that the recipe has made.
    method_for: Builds the method of another stage, from a changed config and its examples.
    test: Evaluates on the sets of `data.eval`, if there are any.
    test_with: Builds `test` anew, with further sets by name that the recipe has made.
    fitting: (name, examples) -> those whose prompts fit. It warns of the others.
    read_prompts: (source, split) -> its rows, with no row function and no need of an answer.
    environment: The run's, if it has one.
  """

  config: ConfigDict
  workdir: Workdir
  card: ModelCard
  run: Run
  initial_params: Callable[[], PyTree]
  encode: PromptEncoder
  examples: Sequence[Example]
  demonstrations: Sequence[Example]
  demonstrate: Callable[[Example], Episode]
  supervised_optimizer: optax.GradientTransformation
  method: Method
  method_on: Callable[[Sequence[Example]], Method]
  method_for: Callable[[ConfigDict, Sequence[Example]], Method]
  test: Evaluator | None
  test_with: Callable[[Mapping[str, Sequence[Example]]], Evaluator | None]
  fitting: Callable[[str, Sequence[Example]], Sequence[Example]]
  read_prompts: Callable[[str, str], Sequence[Example]]
  environment: Environment | None
  wandb: WandbLog

  def stage(self, name: str, steps: int) -> Stage:
    """Returns the stage of this name, which resumes if it has been run before."""
    return Stage(self.workdir, name, steps, self.config, self.wandb)

  def evaluate_before(self) -> None:
    """Evaluates the policy that RL is about to start from, and saves its spectra."""
    self.run.step = 0
    if self.config.optimizer.measure_spectrum_every:
      save_spectra(self.run, self.workdir.evaluations)
    if self.test:
      self.test.evaluate(self.run, self.workdir.evaluations / "test-0.json")

  def finish(self, frozen: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Exports and evaluates the trained policy, unless that is done. Returns `eval.json`.

    `frozen` has the results of models that RL left alone. They join the sets on both sides.
    """
    workdir, run, dtype = self.workdir, self.run, self.config.export.dtype
    heads = run.params.get("heads")
    export_model(workdir, self.card, run.params["policy"], dtype, f"rl/{run.step}", heads)
    if not self.test:
      return {}
    before, after = (workdir.evaluations / f"test-{step}.json" for step in (0, run.step))
    if not exists(after):
      self.test.evaluate(run, after)
    if exists(before):
      results = self.test.compare(before, after)
    else:
      if hosts.is_first():
        logging.warning("%s is gone, so the results have no `before`.", before)
      results = {"after": read_json(after)["summary"]}
    for time in results.keys() & {"before", "after"}:
      results[time]["sets"].update(frozen or {})
    workdir.write_results(results)
    return results
