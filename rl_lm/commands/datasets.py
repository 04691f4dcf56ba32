"""The data sets that a config names."""

import dataclasses
import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from absl import logging
from ml_collections import ConfigDict

from rl_lm import tasks
from rl_lm.commands import names
from rl_lm.commands.catalog import BUILT_IN
from rl_lm.data import read_examples
from rl_lm.data.media import media_fields, read_media
from rl_lm.data.row_functions import RowFunction
from rl_lm.data.rows import OddRow
from rl_lm.data.store import Examples
from rl_lm.errors import UserError
from rl_lm.retrieval import collection
from rl_lm.rewards import WeightedReward
from rl_lm.rollout.fitting import fitting as fitting
from rl_lm.types import Example

Sets = Mapping[str, Sequence[Example]]


def read_source(
  config: ConfigDict,
  source: str,
  split: str,
  reward: WeightedReward | None,
  answer_field: str | None = None,
) -> Examples:
  """Reads files, `tfds:NAME/SPLIT`, `collection:FOLDER` or `task:NAME`.

  Args:
    config: Names the columns.
    source: What to read.
    split: Which part of a task.
    reward: What will grade the responses, if anything. It decides which answers are of use.
    answer_field: For demonstrations, their column, or "" for the usual one.
  """
  function = names.seam(config, "data.row_function", config.data.row_function)
  if hasattr(function, "fit"):
    function.fit(_rows_to_fit(config, function))
  return _read(config, source, split, function, reward, answer_field)


def read_prompts(config: ConfigDict, source: str, split: str) -> Examples:
  """Reads a further source of a recipe's own, with no row function."""
  return _read(config, source, split, None)


def _rows_to_fit(config: ConfigDict, function: RowFunction) -> Examples:
  """Returns what the function makes of `data.train` before it is fitted."""
  if not config.data.train:
    raise UserError(
      f"data.row_function={config.data.row_function} is fitted to the training rows, also for an "
      "evaluation. Set data.train."
    )
  verbosity = logging.get_verbosity()
  logging.set_verbosity(logging.ERROR)  # Training warns of these rows once, which is enough.
  try:
    return _read(config, config.data.train, "train", function)
  finally:
    logging.set_verbosity(verbosity)


def _read(
  config: ConfigDict,
  source: str,
  split: str,
  function: RowFunction | None,
  reward: WeightedReward | None = None,
  answer_field: str | None = None,
) -> Examples:
  data, media = config.data, media_fields(config)
  if source.startswith("task:"):
    if answer_field and not function:
      raise UserError(f"{source} has only its answers to learn. Unset supervised.target_field.")
    count = data.task.train_examples if split == "train" else data.task.eval_examples
    name, *named = re.split(r"/(?![^()]*\))", source.removeprefix("task:"), maxsplit=1)
    examples = tasks.generate(name, "".join(named) or split, count, levels=data.task.levels)
    if name.startswith("gym."):
      _check_gym(source, examples, reward, answer_field is not None)
    return Examples(
      dataclasses.replace(e, media=read_media(e.fields, media, "", e.id)) if media else e
      for e in (_rewritten(examples, function, answer_field) if function else examples)
    )
  graded = bool(reward and reward.needs_answer)
  writes = getattr(function, "writes_prompt", False)
  return read_examples(
    source,
    prompt_field="prompt" if writes else data.prompt_field,
    answer_field=answer_field or ("answer" if writes else data.answer_field),
    require_answer=graded or answer_field is not None,
    is_readable=reward.is_readable if reward and not answer_field else bool,
    row_function=function,
    row_filter=data.filter,
    columns=names.listed(data.columns),
    rows=collection.read_collection(source) if source.startswith(collection.PREFIX) else None,
    media_fields=media,
  )


def _check_gym(
  source: str, examples: Sequence[Example], reward: WeightedReward | None, shown: bool
) -> None:
  """Its problems may have many right answers, or none that the generator knows."""
  compares = bool(reward and reward.needs_answer)
  if (shown or compares) and any(example.answer is None for example in examples):
    raise UserError(
      f"{source} has problems with no answer to learn or to compare with. Use "
      "--config=reasoning_gym, with no supervised stage."
    )
  if compares:
    logging.warning("Only reward.name=reasoning_gym grades %s with its own verifier.", source)


def _rewritten(
  examples: Sequence[Example], function: RowFunction, answer_field: str | None
) -> Iterator[Example]:
  """Passes a task's problems through a row function, as rows with a `prompt` and an `answer`."""
  for example in examples:
    try:
      if (row := function({"prompt": example.prompt, **example.fields})) is not None:
        answer = row[answer_field or "answer"]
        yield Example(example.id, row["prompt"], None if answer is None else str(answer), row)
    except OddRow:
      continue
    except Exception as error:
      raise UserError(f"data.row_function failed on {example.id}: {error!r}") from error


def read_sets(config: ConfigDict, sources: str, split: str, reward: WeightedReward | None) -> Sets:
  """Reads `SOURCE`, which takes the name of the split, or `name=SOURCE,name=SOURCE`."""
  sets: dict[str, list[Example]] = {}
  for entry in filter(None, re.split(r",\s*(?=[\w-]+=)(?![^()]*\))", sources)):
    # A partitioned data set has folders such as split=test.
    is_path = os.path.exists(entry.partition("/")[0])
    named = None if is_path else re.fullmatch(r"([\w-]+)=(.*)", entry)
    name, source = named.groups() if named else (split, entry)
    if name in sets:
      raise UserError(f"Two sets are named {name!r} in {sources!r}. Give each its own name.")
    sets[name] = read_source(config, source, split, reward)[: config.eval.max_examples or None]
  return sets


def keep_apart(train: Sequence[Example], validation: Sets, test: Sets) -> Sets:
  """Returns the validation sets without test prompts, and warns of any that are trained on."""
  sets = (*validation.items(), *test.items())
  held_out = {_key(example) for _, examples in sets for example in examples}
  trained = held_out and held_out.intersection(map(_key, train))
  for name, examples in sets:
    if seen := sum(_key(example) in trained for example in examples):
      logging.warning(
        "%d of the %d prompts of %r are also in data.train. To split one file, name FILE@train "
        "and FILE@test.",
        *(seen, len(examples), name),
      )
  tested = {_key(example) for examples in test.values() for example in examples}
  apart = {name: [e for e in found if _key(e) not in tested] for name, found in validation.items()}
  for name, examples in apart.items():
    if not examples:
      raise UserError(f"Every prompt of {name!r} in data.validation is in data.eval. Use others.")
    if dropped := len(validation[name]) - len(examples):
      logging.warning("Dropped %d prompts from %r that are also in data.eval.", dropped, name)
  return apart


def pair_limit(config: ConfigDict, *, training: bool = True) -> int:
  """Returns the most tokens that a response of a pair may have, or 0 if no seam `reads_pairs`.

  Only training may load a user's code to ask it.
  """
  keys = ("recipe", "rollout.collector", "eval.collector")
  named = [(key, name) for key in keys for name in names.listed(config[key])]
  used = (names.find(key, name) for key, name in named if training or name in BUILT_IN[key])
  return config.rollout.max_new_tokens * any(getattr(x, "reads_pairs", False) for x in used)


def check_keep_media(config: ConfigDict) -> None:
  """Refuses a built-in that writes prompts of its own, and would leave the rows' media behind."""
  for key in ("recipe", "rollout.source"):
    if (name := config[key]) in BUILT_IN[key] and not hasattr(names.find(key, name), "keeps_media"):
      raise UserError(
        f"{key}={name} handles text alone. Use another, or unset data.image_field, "
        "data.video_field and data.audio_field."
      )


def fingerprint(*sets: Sequence[Example]) -> str:
  """Sums up the sets' contents, so that a resume can tell that they changed."""
  digest = hashlib.sha256()
  for example in itertools.chain(*sets):
    contents = (medium.digest for medium in example.media)
    digest.update(repr((example.prompt, example.answer, example.fields, *contents)).encode())
  return f"{sum(map(len, sets))} rows, sha256 {digest.hexdigest()[:12]}"


def _key(example: Example) -> str:
  media = "".join([medium.digest for medium in example.media])
  if isinstance(example.prompt, str):
    return media + example.prompt
  return media + "\n".join([message.get("content", "") for message in example.prompt])
