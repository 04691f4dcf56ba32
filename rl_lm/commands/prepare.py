"""From a config to the job that its recipe is given."""

import functools
from collections.abc import Sequence

from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.checkpoints import guards
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import datasets, models, resolve
from rl_lm.commands.assemble import MethodParts
from rl_lm.commands.evaluators import evaluator_of
from rl_lm.commands.given import Seams
from rl_lm.commands.idle_keys import warn_of_idle_keys, warn_of_idle_sections
from rl_lm.commands.run_data import read_run_data, resume_inputs
from rl_lm.rollout.conversation import demonstration
from rl_lm.rollout.seams import Hook
from rl_lm.training.evaluator import Evaluator, Validation
from rl_lm.training.job import Job
from rl_lm.training.spectra import MeasureSpectrum
from rl_lm.training.wandb_log import WandbLog
from rl_lm.types import Example


def prepare_job(
  config: ConfigDict, folder: Workdir, seams: Seams, recipe: object
) -> tuple[Job, dict[str, str]]:
  """Resolves, reads and checks, and writes nothing. Also returns what a resume must match."""
  # Names and files come first: their mistakes should not wait for a download.
  wandb, parts = WandbLog(config, folder), MethodParts(config, folder, seams)
  warm, environment = config.supervised, parts.environment
  warm_optimizer = resolve.optimizer_of("supervised.optimizer", warm.optimizer, warm.steps)
  warn_of_idle_keys(config, environment is not None)
  warn_of_idle_sections(config, seams)
  data = read_run_data(config, parts, recipe)
  inputs = resume_inputs(config, parts, recipe, data)
  hosts.check_same("their data or rewards. Give each the same files.", lambda: inputs)
  guards.check_same_inputs(folder, inputs)

  trained = folder if folder.has_checkpoint else None
  card, run, encode = models.open_model(config, trained, environment)
  if check := getattr(environment, "check_model", None):
    check(encode, data.examples[0] if data.examples else Example("a probe", "x"))
  if parts.generator:
    run.generator = parts.generator(run.sampler_decoder, card.tokenizer, run.sampler_mesh)
  limit, longest = models.prompt_limit(config, run), datasets.pair_limit(config)
  fit = functools.partial(datasets.fitting, encode=encode, limit=limit, response_limit=longest)

  def fit_each(sets: datasets.Sets) -> dict[str, Sequence[Example]]:
    return {name: fit(name, found) for name, found in sets.items()}

  def evaluator(sets: datasets.Sets) -> Evaluator | None:
    return evaluator_of(config, sets, encode, parts.reward, environment, folder)

  tester, validator = evaluator(test := fit_each(data.test)), evaluator(fit_each(data.validation))
  hooks: list[Hook] = []
  if every := config.optimizer.measure_spectrum_every:
    hooks.append(MeasureSpectrum(folder.evaluations, every, config.rl.steps))
  if validator:
    hooks.append(Validation(validator, folder.evaluations, config.eval.every))
  examples = fit("data.train", data.examples)
  job = Job(
    config=config,
    workdir=folder,
    card=card,
    run=run,
    initial_params=functools.partial(models.initial_params, config, run),
    encode=encode,
    examples=examples,
    demonstrations=fit("supervised.data", data.demonstrations),
    demonstrate=functools.partial(
      demonstration, encode=encode, environment=environment, budget=models.budget_of(config)
    ),
    supervised_optimizer=warm_optimizer,
    method=parts.build(examples, encode, hooks),
    method_on=lambda examples: parts.build(examples, encode, hooks),
    method_for=lambda other, examples: MethodParts(other, folder).build(examples, encode),
    test=tester,
    test_with=lambda more: evaluator(test | fit_each(more)),
    fitting=fit,
    read_prompts=functools.partial(datasets.read_prompts, config),
    environment=environment,
    wandb=wandb,
  )
  return job, inputs
