"""`--mode=train`, and `rl_lm.train`."""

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
from rl_lm.commands import names
from rl_lm.commands.given import Seams
from rl_lm.commands.prepare import prepare_job
from rl_lm.commands.tables import print_results
from rl_lm.config import check_config, load_config
from rl_lm.evaluation.report import write_report
from rl_lm.model.decoder import Decoder
from rl_lm.model.tokenizer import Tokenizer
from rl_lm.rewards import RewardSpec
from rl_lm.rollout.seams import Annotator, Collector, Environment, Generator, Hook, PromptSource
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
    reward=reward,
    advantage=advantage,
    objective=objective,
    optimizer=optimizer,
    source=source,
    environment=environment,
    collector=collector,
    generator=generator,
    annotators=annotators,
    hooks=hooks,
  )
  with signals.handled(), cluster.together(), locked(folder.path):
    hosts.check_same("their configs. Give each the same one.", config.to_dict)
    guards.check_can_train(folder, config)
    recipe = names.seam(config, "recipe", config.recipe or "rlvr", folder)
    job, inputs = prepare_job(config, folder, seams, recipe)
    folder.begin(config.to_dict(), inputs, job.card)
    with job.wandb.running():
      results = recipe(job)
      job.wandb.write_results(results)
    write_report(folder.path)
  if hosts.is_first():
    print_results(results)
    print(f"The model is in {folder.hf}, and the report is {folder.path / 'report.html'}")
  return results
