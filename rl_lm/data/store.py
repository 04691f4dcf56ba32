"""Holds many examples in little memory."""

import dataclasses
import marshal
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

from rl_lm.types import Example, Medium


class Examples(Sequence[Example]):
  """Keeps each example as one string of bytes, and builds it again when it is asked for.

  As Python objects a short row takes ten times its size, and slows every garbage collection.
  """

  def __init__(self, examples: Iterable[Example] = ()) -> None:
    self._packed = list(map(_pack, examples))

  def __len__(self) -> int:
    return len(self._packed)

  def __iter__(self) -> Iterator[Example]:
    return map(_unpack, self._packed)

  @overload
  def __getitem__(self, index: int) -> Example: ...
  @overload
  def __getitem__(self, index: slice) -> list[Example]: ...
  def __getitem__(self, index: int | slice) -> Example | list[Example]:
    if isinstance(index, slice):
      return list(map(_unpack, self._packed[index]))
    return _unpack(self._packed[index])

  def __add__(self, other: Sequence[Example]) -> "Examples":
    joined = Examples()
    joined._packed = self._packed + _packed(other)
    return joined

  def without(self, indices: Iterable[int]) -> "Examples":
    """Returns all but the examples at these places."""
    kept, dropped = Examples(), set(indices)
    kept._packed = [item for index, item in enumerate(self._packed) if index not in dropped]
    return kept


def _packed(examples: Sequence[Example]) -> list[Any]:
  return (examples if isinstance(examples, Examples) else Examples(examples))._packed


def _pack(example: Example) -> bytes | Example:
  media = map(dataclasses.astuple, example.media)
  parts: Any = (example.id, example.prompt, example.answer, example.fields, *media)
  try:
    return marshal.dumps(parts)
  except ValueError:  # It holds a date, a decimal or the like.
    return example


def _unpack(packed: bytes | Example) -> Example:
  if not isinstance(packed, bytes):
    return packed
  name, prompt, answer, fields, *media = marshal.loads(packed)
  return Example(name, prompt, answer, fields, tuple(Medium(*m) for m in media) if media else ())
