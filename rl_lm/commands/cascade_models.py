"""The saved models that a cascade asks, of which one is in memory at a time."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from ml_collections import ConfigDict

from rl_lm.checkpoints import bucket, files
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import datasets, models, resolve
from rl_lm.commands.trained import find_trained, load_policy
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.evaluation.cascades import Sample
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.seeds import Stream
from rl_lm.sampling import Sampler
from rl_lm.types import Example, Group

Models: TypeAlias = str | Path | Sequence[str | Path] | Mapping[str, str | Path]


class SavedModel:
  """A workdir, Hugging Face folder or hub id. All but its weights are read and checked at once."""

  def __init__(self, config: ConfigDict, name: str, label: str) -> None:
    self.name, self.label, self._trained = name, label, None
    if bucket.holds(name) or os.path.isdir(os.path.expanduser(name)):
      workdir = Workdir(name)
      if files.exists(workdir.identity):
        self._trained = find_trained(config, workdir, named=False)
      elif files.exists(workdir.hf):  # What merging and exporting leave.
        name = str(workdir.hf)
    elif name == models.SCRATCH:
      raise UserError("A model from scratch has no weights to ask. Name a trained one's workdir.")
    self._config = changed(config, {"model.name": name, "model.lora.rank": 0})
    self._environment = resolve.environment_of(config)
    card, self._run, self._encode = models.open_model(
      self._config, self._trained.workdir if self._trained else None, self._environment
    )
    sampling = models.evaluation_sampling(config, card.tokenizer)
    if not sampling.temperature or sampling.top_k == 1:  # It would only repeat its abstention.
      sampling = models.training_sampling(config, card.tokenizer)
    self.sampling = sampling

  def fitting(self, name: str, examples: Sequence[Example]) -> Sequence[Example]:
    """Returns the examples whose prompts are short enough for this model."""
    limit = models.prompt_limit(self._config, self._run)
    return datasets.fitting(name, examples, self._encode, limit)

  @contextlib.contextmanager
  def loaded(self) -> Iterator[None]:
    """Frees the weights afterwards. They are read only once a sample is asked for."""
    try:
      yield
    finally:
      self._run.params.clear()

  def sampler(self, stream: int) -> Sample:
    """Returns a sampler whose random numbers are new at each call, and unlike other streams'."""
    collector = GroupCollector(
      self._encode,
      self.sampling,
      1,
      None,
      self._environment,
      Stream.EVALUATION,
      budget=models.budget_of(self._config),
    )

    def sample(examples: Sequence[Example], count: int) -> list[Group]:
      if not self._run.params:
        load_policy(self._config, self._trained, self._run)
      self._run.step, collector.group_size = stream, count
      self._limit_rows(len(examples) * count)
      groups = collector(examples, self._run)
      return [[dataclasses.replace(e, columns={}) for e in group] for group in groups]

    return sample

  def _limit_rows(self, requests: int) -> None:
    """Each count of rows compiles anew, and each stage leaves another count of prompts."""
    run, rows = self._run, self._config.rollout.max_rows
    if requests < rows:
      rows = 2 ** (max(requests, 1).bit_length() - 1)
    model = run.sampler_decoder, run.sampler_mesh, lambda ids: run.tokenizer.decode(ids, True)
    run.generator = Sampler(*model, rows, encoders=run.encoders)


def open_models(config: ConfigDict, given: Models) -> list[SavedModel]:
  """Returns the models in order, so that a slip in the last shows before the first is asked."""
  if isinstance(given, Mapping):
    labels, names = list(map(str, given)), list(map(str, given.values()))
  else:
    names = [str(given)] if isinstance(given, str | Path) else list(map(str, given))
    names = [member for name in names for member in _members(name)]
    labels = _labels(names)
  if not names or not all(names):
    raise UserError("Name each model to ask, the most cautious first: --models=MODEL,MODEL.")
  return [SavedModel(config, name, label) for name, label in zip(names, labels, strict=True)]


def _members(name: str) -> list[str]:
  """A frontier's folder stands for its first seed's models, the most cautious first."""
  folder = bucket.as_path(name) if bucket.holds(name) else Path(os.path.expanduser(name))
  record = folder / "frontier.json"
  if not name or not files.exists(record):
    return [name]
  try:
    rows = files.read_json(record)["frontier"]
    runs = {row["penalty"]: row["workdir"] for row in rows if row["seed"] == rows[0]["seed"]}
    return [str(folder / runs[penalty]) for penalty in sorted(runs, reverse=True)]
  except (KeyError, TypeError):
    raise UserError(f"{record} lists no models. Name their workdirs instead.") from None


def _labels(names: Sequence[str]) -> list[str]:
  """Leaves out the leading and trailing folders that all the names share."""
  parts = [Path(name).parts for name in names]
  if len(set(parts)) < 2:
    return [str(Path(*own[-2:])) for own in parts]
  for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
    while min(map(len, parts)) > 1 and len({own[end] for own in parts}) == 1:
      parts = [own[rest] for own in parts]
  return [str(Path(*own)) for own in parts]
