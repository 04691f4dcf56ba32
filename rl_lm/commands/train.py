"""`--mode=train`, and `rl_lm.train`."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import optax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from rl_lm import cluster, hosts, signals
from rl_lm.checkpoints import guards
from rl_lm.checkpoints.lock import locked
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import datasets, models, names, resolve
from rl_lm.commands.method import MethodParts, Seams
from rl_lm.commands.tables import print_results
from rl_lm.config import check_config, flatten, load_config
from rl_lm.data.media import media_fields
from rl_lm.data.pairs import is_pair
from rl_lm.data.store import Examples
from rl_lm.errors import UserError
from rl_lm.evaluation.report import write_report
from rl_lm.model.decoder import Decoder
from rl_lm.model.tokenizer import Tokenizer
from rl_lm.rewards import RewardSpec
from rl_lm.rollout.conversation import demonstration
from rl_lm.rollout.seams import Annotator, Collector, Environment, Generator, Hook, PromptSource
from rl_lm.training.evaluator import Evaluator, Validation
from rl_lm.training.job import Job
from rl_lm.training.spectra import MeasureSpectrum
from rl_lm.training.wandb_log import WandbLog
from rl_lm.types import Advantage, Example, Loss, Objective

MakeGenerator: TypeAlias = Callable[[Decoder, Tokenizer, Mesh], Generator]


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
    recipe = names.seam(config, "recipe", config.recipe or "rlvr", folder)
    job, inputs = _prepare(config, folder, seams, recipe)
    folder.begin(config.to_dict(), inputs, job.card)
    with job.wandb.running():
      results = recipe(job)
      job.wandb.write_results(results)
    write_report(folder.path)
  if hosts.is_first():
    print_results(results)
    print(f"The model is in {folder.hf}, and the report is {folder.path / 'report.html'}")
  return results


def _prepare(
  config: ConfigDict, folder: Workdir, seams: Seams, recipe: object
) -> tuple[Job, dict[str, str]]:
  """Resolves, reads and checks, and writes nothing. Also returns what a resume must match."""
  data, warm_start_keys = config.data, getattr(recipe, "warm_start_keys", ())
  given = {f"the argument {name}": "given" for name in seams.replacing_keys}

  # Names and files come first: their mistakes should not wait for a download.
  wandb = WandbLog(config, folder)
  parts, warm, generator = MethodParts(config, folder, seams), config.supervised, seams.generator
  scorer, environment = parts.reward, parts.environment
  warm_optimizer = resolve.optimizer_of("supervised.optimizer", warm.optimizer, warm.steps)
  if config.rollout.generator and not generator:
    generator = names.maker(config, "rollout.generator", config.rollout.generator, folder)

  if not (data.train or getattr(recipe, "makes_examples", False)):
    raise UserError(
      "No data is named. Pass --config.data.train=FILE, tfds:NAME/SPLIT or task:NAME."
    )
  if media_fields(config):
    names.check_keep_media(config)
  grader = scorer if parts.grades_training else None
  examples = datasets.read_source(config, data.train, "train", grader) if data.train else Examples()
  test = datasets.read_sets(config, data.eval, "test", scorer)
  validation = datasets.read_sets(config, data.validation, "validation", scorer)
  if validation and not config.eval.every:
    raise UserError("data.validation is read every eval.every steps, which is 0. Set it.")
  shown: Sequence[Example] = []
  if warm.steps and (warm.data or data.train):
    shown = datasets.read_source(
      config, warm.data or data.train, "train", scorer, warm.target_field
    )
  validation = datasets.keep_apart(examples + shown, validation, test)
  for found in (examples if grader else [], *test.values(), *validation.values()):
    scorer.check_gold(found)
  inputs = {
    **given,
    "the reward": scorer.name,
    "data.train": datasets.fingerprint(examples),
    "data.eval": datasets.fingerprint(*test.values()),
    "data.validation": datasets.fingerprint(*validation.values()),
    "supervised.data": datasets.fingerprint(shown),
  }
  for function in (*scorer.functions, recipe):
    inputs |= getattr(function, "resume_inputs", dict)()
  if briefing := getattr(environment, "briefing", ""):
    inputs["the environment's briefing"] = briefing
  for key, value in flatten(config) if warm.steps else ():
    if key.startswith(warm_start_keys):  # Named so, it is fixed once the warm start has begun.
      inputs[f"supervised.data's setting {key}"] = str(value)
  if (longest := names.pair_limit(config)) and shown and is_pair(shown[0]):
    inputs["supervised.data's limit, rollout.max_new_tokens,"] = str(longest)
  hosts.check_same("their data or rewards. Give each the same files.", lambda: inputs)
  guards.check_same_inputs(folder, inputs)

  card, run, encode = models.open_model(
    config, folder if folder.has_checkpoint else None, environment
  )
  if check := getattr(environment, "check_model", None):
    check(encode, examples[0] if examples else Example("a probe", "x"))
  if generator:
    run.generator = generator(run.sampler_decoder, card.tokenizer, run.sampler_mesh)
  limit = models.prompt_limit(config, run)
  fit = functools.partial(datasets.fitting, encode=encode, limit=limit, response_limit=longest)

  def fit_each(sets: datasets.Sets) -> dict[str, Sequence[Example]]:
    return {name: fit(name, found) for name, found in sets.items()}

  def evaluator(sets: datasets.Sets) -> Evaluator | None:
    return resolve.evaluator_of(config, sets, encode, scorer, environment, folder)

  tester, validator = evaluator(tested := fit_each(test)), evaluator(fit_each(validation))
  hooks: list[Hook] = []
  if every := config.optimizer.measure_spectrum_every:
    hooks.append(MeasureSpectrum(folder.evaluations, every, config.rl.steps))
  if validator:
    hooks.append(Validation(validator, folder.evaluations, config.eval.every))
  fitted = fit("data.train", examples)
  job = Job(
    config=config,
    workdir=folder,
    card=card,
    run=run,
    initial_params=functools.partial(models.initial_params, config, run),
    encode=encode,
    examples=fitted,
    demonstrations=fit("supervised.data", shown),
    demonstrate=functools.partial(
      demonstration, encode=encode, environment=environment, budget=models.budget_of(config)
    ),
    supervised_optimizer=warm_optimizer,
    method=parts.build(fitted, encode, hooks),
    method_on=lambda examples: parts.build(examples, encode, hooks),
    method_for=lambda other, examples: MethodParts(other, folder).build(examples, encode),
    test=tester,
    test_with=lambda more: evaluator(tested | fit_each(more)),
    fitting=fit,
    read_prompts=functools.partial(datasets.read_prompts, config),
    environment=environment,
    wandb=wandb,
  )
  return job, inputs
