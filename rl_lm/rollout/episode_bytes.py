"""Episodes to and from MessagePack. Not pickle, since opening a workdir must run no code."""

import dataclasses
import datetime
import decimal
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import msgpack
import numpy as np

from rl_lm.errors import UserError
from rl_lm.types import Episode, Example, MediaToken, Medium, Outcome, Score


def _fields(value: Any) -> dict[str, Any]:
  return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _array_parts(x: np.ndarray) -> list[Any]:
  if x.dtype.kind in "OSU":
    raise TypeError("an array of objects or text")
  return [x.dtype.name, list(x.shape), x.tobytes()]


def _array(parts: list[Any]) -> np.ndarray:
  return np.frombuffer(parts[2], jnp.dtype(parts[0])).reshape(parts[1]).copy()


# A type, how to write it, and how to read it. The place is its stored code, so add only at the end.
_TYPES: list[tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = [
  (Episode, _fields, lambda fields: Episode(**fields)),
  (Example, _fields, lambda fields: Example(**fields)),
  (Score, _fields, lambda fields: Score(**fields)),
  (Outcome, str, Outcome),
  (np.ndarray, _array_parts, _array),
  (np.str_, str, str),
  (np.generic, lambda x: _array_parts(np.asarray(x)), lambda parts: _array(parts)[()]),
  (tuple, list, tuple),
  (set, list, set),
  (Mapping, dict, dict),
  (int, hex, lambda digits: int(digits, 16)),  # MessagePack's own end at 64 bits.
  (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
  (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
  (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
  (
    datetime.timedelta,
    lambda x: [x.days, x.seconds, x.microseconds],
    lambda parts: datetime.timedelta(*parts),
  ),
  (decimal.Decimal, str, decimal.Decimal),
  (uuid.UUID, str, uuid.UUID),
  (Medium, _fields, lambda fields: Medium(**fields)),
  (MediaToken, lambda x: [x.medium, x.place], lambda parts: MediaToken(*parts)),
]


def to_bytes(value: Any) -> bytes:
  """Writes episodes, or lists of them, with every value that a data file can put in a row."""
  try:
    return msgpack.packb(value, default=_write, strict_types=True, unicode_errors="surrogatepass")
  except TypeError as error:
    raise UserError(
      f"An example holds {error}, which a checkpoint cannot hold among the batches in flight. "
      "Keep its fields to plain values and arrays, or set rollout.max_staleness=0."
    ) from None


def from_bytes(content: bytes) -> Any:
  """The inverse of `to_bytes`."""
  return msgpack.unpackb(
    content,
    ext_hook=lambda code, data: _TYPES[code][2](from_bytes(data)),
    strict_map_key=False,
    unicode_errors="surrogatepass",
  )


def _write(value: Any) -> msgpack.ExtType:
  for fits in (lambda kind: type(value) is kind, lambda kind: isinstance(value, kind)):
    for code, (kind, write, _) in enumerate(_TYPES):
      if fits(kind):
        return msgpack.ExtType(code, to_bytes(write(value)))
  raise TypeError(f"a {type(value).__name__}")
