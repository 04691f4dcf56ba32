"""A training run's data sets, and what a resume must find unchanged."""

from collections.abc import Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from rl_lm.commands import datasets
from rl_lm.commands.assemble import MethodParts
from rl_lm.config import flatten
from rl_lm.data.media import media_fields
from rl_lm.data.pairs import is_pair
from rl_lm.data.store import Examples
from rl_lm.errors import UserError
from rl_lm.types import Example


class RunData(NamedTuple):
  """Every set that the config names, before prompts that are too long are dropped."""

  examples: Examples
  demonstrations: Sequence[Example]
  test: datasets.Sets
  validation: datasets.Sets


def read_run_data(config: ConfigDict, parts: MethodParts, recipe: object) -> RunData:
  """Reads the sets, keeps them apart, and has the reward check their answers."""
  data, warm, reward = config.data, config.supervised, parts.reward
  if not (data.train or getattr(recipe, "makes_examples", False)):
    raise UserError(
      "No data is named. Pass --config.data.train=FILE, tfds:NAME/SPLIT or task:NAME."
    )
  if media_fields(config):
    datasets.check_keep_media(config)
  grader = reward if parts.grades_training else None
  examples = datasets.read_source(config, data.train, "train", grader) if data.train else Examples()
  test = datasets.read_sets(config, data.eval, "test", reward)
  validation = datasets.read_sets(config, data.validation, "validation", reward)
  if validation and not config.eval.every:
    raise UserError("data.validation is read every eval.every steps, which is 0. Set it.")
  shown: Sequence[Example] = []
  if warm.steps and (source := warm.data or data.train):
    shown = datasets.read_source(config, source, "train", reward, warm.target_field)
  validation = datasets.keep_apart(examples + shown, validation, test)
  for found in (examples if grader else [], *test.values(), *validation.values()):
    reward.check_gold(found)
  return RunData(examples, shown, test, validation)


def resume_inputs(
  config: ConfigDict, parts: MethodParts, recipe: object, data: RunData
) -> dict[str, str]:
  """Describes what shapes the run and does not show in its config."""
  inputs = {
    **parts.given.described(),
    "the reward": parts.reward.name,
    "data.train": datasets.fingerprint(data.examples),
    "data.eval": datasets.fingerprint(*data.test.values()),
    "data.validation": datasets.fingerprint(*data.validation.values()),
    "supervised.data": datasets.fingerprint(data.demonstrations),
  }
  for function in (*parts.reward.functions, recipe):
    inputs |= getattr(function, "resume_inputs", dict)()
  if briefing := getattr(parts.environment, "briefing", ""):
    inputs["the environment's briefing"] = briefing
  for key, value in flatten(config) if config.supervised.steps else ():
    # Named so, it is fixed once the warm start has begun.
    if key.startswith(tuple(getattr(recipe, "warm_start_keys", ()))):
      inputs[f"supervised.data's setting {key}"] = str(value)
  longest = datasets.pair_limit(config)
  if longest and data.demonstrations and is_pair(data.demonstrations[0]):
    inputs["supervised.data's limit, rollout.max_new_tokens,"] = str(longest)
  return inputs
