"""`--mode=train`, and `rl_lm.train`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import optax
from absl import logging
from jax.sharding import Mesh
from ml_collections import ConfigDict

from rl_lm import cluster, hosts, signals
from rl_lm.checkpoints import guards
from rl_lm.checkpoints.lock import locked
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import datasets, models, resolve
from rl_lm.commands.tables import print_results
from rl_lm.config import check_config, load_config
from rl_lm.errors import UserError
from rl_lm.evaluation.report import write_report
from rl_lm.model.decoder import Decoder
from rl_lm.model.tokenizer import Tokenizer
from rl_lm.objectives import ADVANTAGES
from rl_lm.recipes import RECIPES
from rl_lm.rewards import RewardSpec
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.seams import Annotator, Collector, Environment, Generator, Hook, PromptSource
from rl_lm.rollout.sources import UniformSource
from rl_lm.rollout.wrappers import WRAPPERS
from rl_lm.training.built_ins import old_logprobs, reference_logprobs, sampler_as_old
from rl_lm.training.evaluator import Validation
from rl_lm.training.health import WarnIfNotLearning
from rl_lm.training.job import Job
from rl_lm.training.method import Method
from rl_lm.training.spectra import MeasureSpectrum
from rl_lm.training.wandb_log import WandbLog
from rl_lm.types import Advantage, Example, Loss, Objective
from rl_lm.user_code import resolve as resolve_name

MakeGenerator: TypeAlias = Callable[[Decoder, Tokenizer, Mesh], Generator]


class Seams(NamedTuple):
  """What `train` was given in Python. Its arguments describe each."""

  reward: Any
  advantage: Any
  objective: Any
  optimizer: Any
  source: Any
  environment: Any
  collector: Any
  generator: Any
  annotators: Sequence[Annotator]
  hooks: Sequence[Hook]

  @property
  def replacing_keys(self) -> list[str]:
    """The names of those that take the place of a config key."""
    return [name for name, seam in zip(self._fields[:-2], self, strict=False) if seam is not None]


def train(
  config: ConfigDict | str | Path,
  workdir: str | Path,
  *,
  reward: RewardSpec | None = None,
  advantage: Advantage | None = None,
  objective: Objective | Loss | None = None,
  optimizer: optax.GradientTransformation | None = None,
  source: Callable[[Sequence[Example]], PromptSource] | None = None,
  environment: Environment | None = None,
  collector: Callable[[Collector], Collector] | None = None,
  generator: MakeGenerator | None = None,
  annotators: Sequence[Annotator] = (),
  hooks: Sequence[Hook] = (),
) -> dict[str, Any]:
  """Trains a model into `workdir`, or resumes the run there, and returns its `eval.json`.

  Args:
    config: A config, or the name or file of one.
    workdir: The folder for checkpoints, logs and the exported model.
    reward: In place of `reward.name`: a function, a name or a weighted list of them.
    advantage: In place of `advantage.name`.
    objective: In place of the `objective` and `trust_region` keys.
    optimizer: In place of the `optimizer` keys.
    source: In place of `rollout.source`: makes a prompt source from the training examples.
    environment: In place of `rollout.environment`.
    collector: In place of `rollout.collector`: wraps the default collector.
    generator: In place of `rollout.generator`: makes the engine that samples.
    annotators: Run after those of `rl.annotators`.
    hooks: Run after those of `rl.hooks`.

  Raises:
    UserError: For a mistake in the config or the data, before any weights are loaded.
    RunError: If a file cannot be written.
    KeyboardInterrupt, SystemExit: On Ctrl-C or SIGTERM, once the finished steps are saved.
  """
  config = config if isinstance(config, ConfigDict) else load_config(config)
  check_config(config)
  folder = Workdir(workdir)
  seams = Seams(
    reward,
    advantage,
    objective,
    optimizer,
    source,
    environment,
    collector,
    generator,
    annotators,
    hooks,
  )
  with signals.handled(), cluster.together(), locked(folder.path):
    hosts.check_same("their configs. Give each the same one.", config.to_dict)
    guards.check_can_train(folder, config)
    recipe = resolve_name("recipe", config.recipe, RECIPES)
    job, inputs = _prepare(config, folder, seams)
    folder.begin(config.to_dict(), inputs, job.card)
    with job.wandb.running():
      results = recipe(job)
      job.wandb.write_results(results)
    write_report(folder.path)
  if hosts.is_first():
    print_results(results)
    print(f"The model is in {folder.hf}, and the report is {folder.path / 'report.html'}")
  return results


def _prepare(config: ConfigDict, folder: Workdir, seams: Seams) -> tuple[Job, dict[str, str]]:
  """Resolves, reads and checks, and writes nothing. Also returns what a resume must match."""
  data, rollout, rl = config.data, config.rollout, config.rl
  given = {f"the argument {name}": "given" for name in seams.replacing_keys}

  # Names and files come first: their mistakes should not wait for a download.
  wandb = WandbLog(config, folder)
  scorer = resolve.reward_of(config, seams.reward)
  advantage = seams.advantage or resolve.seam_of(
    "advantage.name", config.advantage.name, ADVANTAGES
  )
  objective = resolve.objective_of(config, seams.objective)
  updates = rl.minibatches * rl.epochs
  optimizer = seams.optimizer or resolve.optimizer_of(
    "optimizer", config.optimizer, rl.steps * updates
  )
  warm = config.supervised
  warm_optimizer = resolve.optimizer_of("supervised.optimizer", warm.optimizer, warm.steps)
  source = seams.source or resolve_name(
    "rollout.source", rollout.source, {"uniform": UniformSource}
  )
  environment = seams.environment or resolve.seam_of("rollout.environment", rollout.environment)
  collector, generator = seams.collector, seams.generator
  if rollout.collector and not collector:
    collector = resolve_name("rollout.collector", rollout.collector, WRAPPERS)
  if rollout.generator and not generator:
    generator = resolve_name("rollout.generator", rollout.generator, {})
  annotators = [*(resolve.seam_of("rl.annotators", n) for n in rl.annotators), *seams.annotators]
  hooks = [*(resolve.seam_of("rl.hooks", name) for name in rl.hooks), *seams.hooks]

  if not data.train:
    raise UserError(
      "No data is named. Pass --config.data.train=FILE, tfds:NAME/SPLIT or task:NAME."
    )
  examples = datasets.read_source(config, data.train, "train", scorer)
  test = datasets.read_sets(config, data.eval, "test", scorer)
  validation = datasets.read_sets(config, data.validation, "validation", scorer)
  if validation and not config.eval.every:
    raise UserError("data.validation is read every eval.every steps, which is 0. Set it.")
  shown: Sequence[Example] = []
  if warm.steps:
    shown = datasets.read_source(
      config, warm.data or data.train, "train", scorer, warm.target_field
    )
  validation = datasets.keep_apart(examples + shown, validation, test)
  for found in (examples, *test.values(), *validation.values()):
    scorer.check_gold(found)
  inputs = {
    **given,
    "the reward": scorer.name,
    "data.train": datasets.fingerprint(examples),
    "data.eval": datasets.fingerprint(*test.values()),
    "data.validation": datasets.fingerprint(*validation.values()),
    "supervised.data": datasets.fingerprint(shown),
  }
  hosts.check_same("their data or rewards. Give each the same files.", lambda: inputs)
  guards.check_same_inputs(folder, inputs)
  if rollout.group_size == 1 and advantage in ADVANTAGES.values():
    logging.warning("With rollout.group_size=1 every advantage is 0, so rewards teach nothing.")

  card, run, encode = models.open_model(config, folder if folder.has_checkpoint else None)
  if generator:
    run.generator = generator(run.sampler_decoder, card.tokenizer, run.sampler_mesh)
  fit = functools.partial(datasets.fitting, encode=encode, limit=models.prompt_limit(config, run))
  tester, validator = (
    resolve.evaluator_of(
      config, {n: fit(n, s) for n, s in sets.items()}, encode, scorer, environment
    )
    for sets in (test, validation)
  )
  sampling = dataclasses.replace(
    models.training_sampling(config, card.tokenizer),
    keep_hidden=objective.needs_sampler_distribution,
  )
  plain_collector = GroupCollector(encode, sampling, rollout.group_size, scorer, environment)
  if objective.needs_reference:
    annotators.insert(0, reference_logprobs)
  if objective.needs_old and rollout.max_staleness:
    annotators.insert(0, sampler_as_old)
  elif objective.needs_old and updates > 1:
    annotators.insert(0, old_logprobs)
  if validator:
    hooks.insert(0, Validation(validator, folder.evaluations, config.eval.every))
  if every := config.optimizer.measure_spectrum_every:
    hooks.insert(0, MeasureSpectrum(folder.evaluations, every, rl.steps))
  method = Method(
    source(fit("data.train", examples)),
    collector(plain_collector) if collector else plain_collector,
    advantage,
    objective,
    optimizer,
    annotators,
    [WarnIfNotLearning(config), *hooks],
    stateful=[environment, *scorer.functions],
    reward=scorer,
  )
  initial = functools.partial(models.initial_params, config, run)
  shown = fit("supervised.data", shown)
  job = Job(
    config, folder, card, run, initial, encode, shown, warm_optimizer, method, tester, wandb
  )
  return job, inputs
