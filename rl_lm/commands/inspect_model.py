"""The modes that use a model without training it."""

import itertools
import json
import sys
from collections.abc import Sequence
from typing import Any

from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.checkpoints import files
from rl_lm.checkpoints.export import export_model
from rl_lm.checkpoints.guards import check_inputs_are_safe
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import datasets, models, names, resolve
from rl_lm.commands.evaluators import evaluator_of
from rl_lm.commands.tables import print_results
from rl_lm.commands.trained import Trained, load_policy
from rl_lm.errors import UserError
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.fitting import fitting
from rl_lm.rollout.seams import Collector, Environment
from rl_lm.rollout.seeds import Stream
from rl_lm.types import Example


def evaluate(config: ConfigDict, workdir: Workdir, trained: Trained | None) -> dict[str, Any]:
  """Evaluates on `data.eval`, and writes `eval.json`. An earlier one moves to `evaluations/`."""
  if not config.data.eval:
    raise UserError("There is nothing to evaluate on. Pass --config.data.eval=FILE.")
  reward = resolve.reward_of(config, workdir=workdir)
  if trained and (own := trained.inputs["the reward"]) != reward.name and hosts.is_first():
    logging.warning("The run was trained on the reward %s, but reward.name is another.", own)
  environment = _environment(config, trained)
  sets = datasets.read_sets(config, config.data.eval, "test", reward)
  for found in sets.values():
    reward.check_examples(found)
  _, run, encode = models.open_model(config, trained.workdir if trained else None, environment)
  limits = models.prompt_limit(config, run), datasets.pair_limit(config, training=False)
  sets = {name: fitting(name, found, encode, *limits) for name, found in sets.items()}
  evaluator = evaluator_of(config, sets, encode, reward, environment, workdir)
  assert evaluator is not None
  _say(f"Evaluating {load_policy(config, trained, run)} with the reward {reward.name}.")
  results = {"after": evaluator.evaluate(run, files.unused(workdir.evaluations, "eval-{}.json"))}
  workdir.write_results(results)
  if hosts.is_first():
    print_results(results)
  return results


def sample(config: ConfigDict, trained: Trained | None, prompts: Sequence[str] = ()) -> None:
  """Prints a JSON line for each response to `prompts`, or else to the first set of `data.eval`."""
  examples: Sequence[Example] = [Example(f"--prompt {i}", p) for i, p in enumerate(prompts, 1)]
  if not examples:
    if not config.data.eval:
      raise UserError("There is nothing to answer. Pass --prompt=TEXT or --config.data.eval=FILE.")
    examples = next(iter(datasets.read_sets(config, config.data.eval, "test", None).values()))
  environment = _environment(config, trained)
  card, run, encode = models.open_model(config, trained.workdir if trained else None, environment)
  examples = fitting("the input", examples, encode, models.prompt_limit(config, run))
  sampling = models.evaluation_sampling(config, card.tokenizer)
  collect: Collector = GroupCollector(
    encode,
    sampling,
    config.eval.samples,
    None,
    environment,
    Stream.EVALUATION,
    budget=models.budget_of(config),
  )
  wrappers = resolve.wrappers_of(config, "eval.collector", trained.workdir if trained else None)
  for name, wrap in zip(names.listed(config.eval.collector), wrappers, strict=True):
    if not getattr(names.find("eval.collector", name), "only_evaluates", False):
      collect = wrap(collect)
  load_policy(config, trained, run)
  readable = (sys.stdout.encoding or "").lower() == "utf-8"
  for episode in itertools.chain.from_iterable(collect(examples, run)):
    line: dict[str, Any] = {"prompt": episode.example.prompt, "completion": episode.text}
    if episode.example.media:
      line["media"] = [medium.name for medium in episode.example.media]
    if episode.example.answer is not None:  # With it, the lines are a log that can be graded.
      line["answer"] = episode.example.answer
    _say(json.dumps({**line, "truncated": episode.truncated}, ensure_ascii=not readable))


def export(config: ConfigDict, workdir: Workdir, trained: Trained | None) -> None:
  """Writes `hf/`."""
  if workdir.has_checkpoint and not trained:
    raise UserError(f"{workdir.hf} is for that run's own model. Export to a new workdir.")
  check_inputs_are_safe(workdir, config)
  card, run, _ = models.open_model(config, trained.workdir if trained else None)
  source = load_policy(config, trained, run)
  heads = run.params.get("heads")
  export_model(workdir, card, run.params["policy"], config.export.dtype, source, heads)
  _say(f"{source} is exported to {workdir.hf}")


def _environment(config: ConfigDict, trained: Trained | None) -> Environment | None:
  if trained and "the argument environment" in trained.inputs and hosts.is_first():
    logging.warning(
      "The run's environment was given in Python, and this uses the config's. To use the same, "
      "name it in rollout.environment, or its tools in tools.functions."
    )
  return resolve.environment_of(config)


def _say(line: str) -> None:
  if hosts.is_first():
    print(line)
