"""Runs a frozen tower, and keeps what it gives in memory and on the disk."""

import contextlib
import functools
import hashlib
import io
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl import logging

from rl_lm.caches import cache_folder, put_in_place
from rl_lm.errors import UserError
from rl_lm.judge_options import NO_CACHE
from rl_lm.model.hub import SCRATCH, fetch, read_json
from rl_lm.model.tensor_files import read_headers
from rl_lm.model.towers import find_weights
from rl_lm.programs import shared
from rl_lm.types import PyTree


@contextlib.contextmanager
def reading_config(name: str, key: str, family: str, example: str) -> Iterator[dict[str, Any]]:
  """Gives an encoder's `config.json`, and blames a failure in the block on that file."""
  config = read_json(fetch(name, ["*.json"], key) / "config.json")
  if config.get("model_type") != family:
    raise UserError(
      f"{key}: {name} is of the type {config.get('model_type')!r}, and not {family!r}. Name one "
      f"such as {example}."
    )
  try:
    yield config
  except UserError:
    raise
  except (KeyError, TypeError, ValueError) as error:
    raise UserError(f"The config files of {name} cannot be used: {error!r}.") from None


class Frozen:
  """A tower on this host's first device, in float32. The first call loads its weights.

  Args:
    name: A folder or hub id, or `scratch` for random weights.
    tower: What to run.
    input_shape: Of one input.
    cache: The folder for its results: empty for the user's cache, or `none`.
  """

  def __init__(self, name: str, tower: nn.Module, input_shape: tuple[int, ...], cache: str) -> None:
    self._tower, self._lock, self._warned = tower, threading.Lock(), False
    self._folder = None if cache == NO_CACHE else Path(cache or cache_folder("media")).expanduser()
    self._read: Callable[[], PyTree]
    if name == SCRATCH:
      self._read, self._folder = functools.partial(shared, _random, tower, input_shape), None
    else:
      self._read = find_weights(name, tower, input_shape, read_headers(name))

  def __call__(self, inputs: np.ndarray) -> np.ndarray:
    with self._lock:
      return np.asarray(shared(_program, self._tower)(self._weights, inputs))

  def kept(self, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Returns what `compute` gives, or gave for this key and these weights in any run."""
    if self._folder is None:
      return compute()
    name = hashlib.sha256(f"{self._identity} {key}".encode()).hexdigest()
    path = self._folder / name[:2] / f"{name}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
      return np.load(path)
    vectors = compute()
    np.save(file := io.BytesIO(), vectors)
    try:
      put_in_place(path, file.getvalue())
    except OSError as error:
      if not self._warned:
        logging.warning("Encoded media cannot be cached in %s: %s", self._folder, error)
      self._warned = True
    return vectors

  @functools.cached_property
  def _weights(self) -> PyTree:
    return jax.device_put(self._read(), jax.local_devices()[0])

  @functools.cached_property
  def _identity(self) -> str:
    """An export has the tower of its base model, and so finds the same results."""
    digest = hashlib.sha256(repr(self._tower).encode())
    for leaf in jax.tree.leaves(self._weights):
      digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()


def _program(tower: nn.Module) -> Any:
  return jax.jit(tower.apply)


def _random(tower: nn.Module, input_shape: tuple[int, ...]) -> PyTree:
  return jax.device_get(jax.jit(lambda: tower.init(jax.random.key(0), jnp.zeros(input_shape)))())
