"""Checks that experts fit their base, and streams all of them a tensor at a time."""

import contextlib
import dataclasses
import hashlib
import shutil
import tempfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rl_lm import hosts, signals
from rl_lm.checkpoints import bucket
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands.merge_sources import Source, find_source
from rl_lm.errors import UserError
from rl_lm.merging.tensors import Tensor
from rl_lm.model import weights
from rl_lm.model.card import read_vocabulary
from rl_lm.model.tensor_files import Shapes, Stored, read_headers
from rl_lm.optim.roles import Role
from rl_lm.training.progress import progress_bar

_ADVICE = "Name experts that were tuned from this base."


@dataclasses.dataclass(frozen=True)
class Inputs:
  """Sound models that fit each other. In every list the base comes first.

  Attributes:
    shapes: The tensors that are read, in order. A tied head is not among them.
    stamps: What shows that a file has been replaced, as a run that goes on replaces its `hf/`.
    fingerprints: A hash of each model's tensors.
    tokenizer: The folder whose tokenizer has the most tokens, and the first of equals.
  """

  sources: Sequence[Source]
  stored: Sequence[Mapping[str, Stored]]
  shapes: Shapes
  stamps: Mapping[Path, object]
  fingerprints: Sequence[str]
  tokenizer: Path | None

  def read(self, purpose: str) -> Generator[Tensor, None, None]:
    """Makes one pass, with a progress bar."""
    with progress_bar(purpose, len(self.shapes)) as bar:
      for name, shape in self.shapes.items():
        signals.check()
        yield self._tensor(name, Role.KERNEL if len(shape) == 2 else Role.VECTOR)
        bar.update()

  def described(self) -> list[dict[str, Any]]:
    """Says what each model is, in JSON values."""
    return [
      {"name": source.name, "checkpoint": source.step, "fingerprint": fingerprint}
      for source, fingerprint in zip(self.sources, self.fingerprints, strict=True)
    ]

  def _tensor(self, name: str, role: Role) -> Tensor:
    base, *experts = (stored[name].read() for stored in self.stored)
    for file in (stored[name].file for stored in self.stored):
      if _stamp(file) != self.stamps[file]:
        raise UserError(f"{file} changed while it was being read. Run the command again.")
    return Tensor.checked(name, role, base, experts)


def input_names(base: str | Path, experts: Sequence[str | Path]) -> list[str]:
  """Checks the arguments that `merge` and `diagnose` share. The base comes first."""
  if hosts.count() > 1:
    raise UserError("Merging and diagnosing use no accelerator. Run them on one host.")
  if isinstance(experts, str | Path) or not experts:
    raise UserError("experts must be a list of one or more hub ids, folders or workdirs.")
  for name in (base, *experts):
    if not isinstance(name, str | Path) and not bucket.holds(name):
      raise UserError(
        f"A model must be a hub id, a folder or a workdir, not a {type(name).__name__}. For trees "
        "of arrays, use rl_lm.merging."
      )
  names = [str(name).strip() for name in (base, *experts)]
  if not all(names):
    raise UserError("A model's name is empty. Look for a stray comma in --experts.")
  return names


@contextlib.contextmanager
def open_inputs(names: Sequence[str], workdir: Workdir) -> Iterator[Inputs]:
  """Checks the cheapest things first: configs, tokenizers, headers and then every value."""
  base, *experts = sources = [find_source(name) for name in names]
  for expert in experts:
    _check_shapes(base, expert)
    _check_architecture(base, expert)
  tokenizer = _shared_tokenizer(sources)
  with _scratch(workdir) as scratch:
    with progress_bar("opening", len(sources), transient=True) as bar:
      stored = []
      for number, source in enumerate(sources):
        stored.append(read_headers(source.safetensors(scratch / str(number))))
        unused = weights.check_headers(source.name, stored[-1], source.abstract)
        if extra := [name for name in unused if name not in stored[0]]:
          raise UserError(f"{source.name} has {extra[0]}, which the base lacks. {_ADVICE}")
        weights.warn_of_unused(source.name, unused)
        bar.update()
    shapes = weights.tensor_shapes(base.abstract)
    stamps = {file: _stamp(file) for file in {x.file for model in stored for x in model.values()}}
    with progress_bar("checking", len(sources) * len(shapes)) as bar:
      prints = [_check_values(*model, shapes, bar) for model in zip(names, stored, strict=True)]
    yield Inputs(sources, stored, shapes, stamps, prints, tokenizer)


def _check_shapes(base: Source, expert: Source) -> None:
  wanted, found = weights.tensor_shapes(base.abstract), weights.tensor_shapes(expert.abstract)
  for name, shape in wanted.items():
    if name not in found:
      raise UserError(f"{expert.name} lacks {name}, which the base has. {_ADVICE}")
    if found[name] != shape:
      raise UserError(
        f"{name} has shape {found[name]} in {expert.name}, but {shape} in the base. {_ADVICE}"
      )
  if extra := [name for name in found if name not in wanted]:
    raise UserError(f"{expert.name} has {extra[0]}, which the base lacks. {_ADVICE}")


def _check_architecture(base: Source, expert: Source) -> None:
  for key, wanted in vars(base.arch).items():
    if key not in ("lora", "context_length") and getattr(expert.arch, key) != wanted:
      raise UserError(
        f"{expert.name} has another architecture than the base: their config.json files differ "
        f"in {key}. {_ADVICE}"
      )


def _shared_tokenizer(sources: Sequence[Source]) -> Path | None:
  """An expert may have added tokens, which the result keeps, but no id may mean two things."""
  largest: tuple[Source, dict[int, str]] | None = None
  for source in sources:
    if vocabulary := read_vocabulary(source.card):
      owner, known = largest = largest or (source, vocabulary)
      if clashes := [i for i, token in vocabulary.items() if known.get(i, token) != token]:
        number = min(clashes)
        raise UserError(
          f"{source.name} has another tokenizer: token {number} is {vocabulary[number]!r} there, "
          f"but {known[number]!r} in {owner.name}. {_ADVICE}"
        )
      if len(vocabulary) > len(known):
        largest = source, vocabulary
  return largest[0].card if largest else None


def _check_values(model: str, stored: Mapping[str, Stored], shapes: Shapes, bar: Any) -> str:
  """Returns the model's fingerprint."""
  digest = hashlib.blake2b(digest_size=8)
  for name in shapes:
    signals.check()
    values = stored[name].read()
    digest.update(values.reshape(-1).view(np.uint8).data)
    values = values.astype(np.float32, copy=False)
    if not np.isfinite(values).all():
      raise UserError(f"{name} of {model} holds NaN or infinity. Use a sound copy of the model.")
    if name in weights.EMBEDDINGS and weights.HEAD not in shapes:
      weights.check_tied(model, stored, (), values)
    bar.update()
  return digest.hexdigest()


def _stamp(file: Path) -> object:
  with contextlib.suppress(OSError):
    return (stat := file.stat()).st_size, stat.st_mtime_ns
  return None


@contextlib.contextmanager
def _scratch(workdir: Workdir) -> Iterator[Path]:
  """Gives a path for unpacked checkpoints. The system's temporary folder may lie in memory."""
  if bucket.holds(workdir.path):
    with tempfile.TemporaryDirectory(prefix="rl_lm_") as name:
      yield Path(name)
    return
  folder = workdir.path / ".unpacked"
  shutil.rmtree(folder, ignore_errors=True)  # What a kill left.
  try:
    yield folder
  finally:
    shutil.rmtree(folder, ignore_errors=True)
