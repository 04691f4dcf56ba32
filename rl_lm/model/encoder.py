"""A pretrained sentence encoder: texts in, vectors out. See docs/embeddings.md."""

import collections
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import logging

from rl_lm.errors import UserError, choose
from rl_lm.model.bert import Bert, BertFiles, BertShape
from rl_lm.model.hub import fetch, read_json
from rl_lm.model.sentence_files import POOLINGS, SentenceSettings, load_tokenizer
from rl_lm.model.tensor_files import read_headers
from rl_lm.programs import shared
from rl_lm.types import PyTree

_SMALL_FILES = ("*.json", "vocab.txt", "merges.txt")
_SHORTEST_ROW = 16


class SentenceEncoder:
  """A sentence-transformers model of the BERT family, in float32 on this host's first device.

  Making one fetches and checks the files. The first call loads the weights. Any thread may call it.

  Args:
    name: A folder or a hub id.
    long_texts: What becomes of a text of over `max_tokens`. `truncate` reads its start, as
      sentence-transformers does. `average` reads all of it, window by window.
    batch_tokens: How many tokens go into a pass, with the padding.
    key: The config key that names it, for errors.

  Attributes:
    width: The length of a vector.
    max_tokens: The most that it reads at once, with the special tokens.
  """

  def __init__(
    self,
    name: str | Path,
    *,
    long_texts: str = "truncate",
    batch_tokens: int = 2048,
    key: str = "the encoder's name",
  ) -> None:
    self._averages = choose("long_texts", long_texts, {"truncate": False, "average": True})
    self._name, self._batch_tokens = str(name), batch_tokens
    folder = fetch(name, _SMALL_FILES, key)
    if not (folder / "config.json").is_file():
      raise UserError(f"{name} has no config.json, so it is not an encoder. Check {key}.")
    self._shape = BertShape.read(self._name, read_json(folder / "config.json"))
    self._settings = settings = SentenceSettings.read(self._name, folder)
    self._files = BertFiles(self._name, self._shape, read_headers(name))
    self._tokenizer, allowed = load_tokenizer(folder)
    if self._tokenizer.get_vocab_size() > self._shape.vocab_size:
      raise UserError(f"The tokenizer of {name} has more tokens than the model. Fetch both again.")
    self.max_tokens = min(settings.max_tokens or allowed, self._shape.longest)
    self.width = self._shape.hidden_size * len(settings.poolings)
    self._tokenizer.enable_truncation(self.max_tokens)
    self._params: PyTree = None
    self._loading, self._has_warned = threading.Lock(), False

  def __call__(self, texts: Sequence[str]) -> np.ndarray:
    """Returns float32 of shape [N, width]."""
    if isinstance(texts, str):
      raise TypeError("An encoder takes a list of texts, not one text.")
    windows = self._windows(texts)
    pooled = dict(self._pool(list(dict.fromkeys(w for own in windows for w in own))))
    vectors = np.zeros((len(windows), self.width), np.float32)
    for vector, own in zip(vectors, windows, strict=True):
      vector[:] = np.average([pooled[window] for window in own], 0, list(map(len, own)))
    if self._settings.normalize:
      vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors

  def _windows(self, texts: Sequence[str]) -> list[list[tuple[int, ...]]]:
    """Returns the token ids that are read of each text, with special tokens round each window."""
    # JSON can hold half a surrogate pair, which the tokenizer refuses.
    texts = [(self._settings.prompt + text).encode(errors="replace").decode() for text in texts]
    if self._settings.lower_case:
      texts = [text.lower() for text in texts]
    encoded = [self._tokenizer.encode(text) for text in texts]
    if self._averages:
      return [[tuple(part.ids) for part in (own, *own.overflowing)] for own in encoded]
    if not self._has_warned and (cut := sum(bool(own.overflowing) for own in encoded)):
      self._has_warned = True
      logging.warning(
        "%s reads only the first %d tokens, and %d of %d texts are longer. This is said once.",
        *(self._name, self.max_tokens, cut, len(encoded)),
      )
    return [[tuple(own.ids)] for own in encoded]

  def _pool(self, windows: Sequence[tuple[int, ...]]) -> Iterator[tuple[Any, np.ndarray]]:
    """Yields each window with its vector. A length, a power of 2, has at most two batch sizes."""
    by_length = collections.defaultdict(list)
    for window in windows:
      power = 1 << (len(window) - 1).bit_length()
      by_length[min(max(power, _SHORTEST_ROW), self.max_tokens)].append(window)
    program, poolings = shared(_program, self._shape), self._settings.poolings
    for length, waiting in by_length.items():
      many = max(self._batch_tokens // length, 1)
      few = max(many // 8, 1)
      while waiting:
        rows = many if 2 * len(waiting) > many else few
        taken, waiting = waiting[:rows], waiting[rows:]
        ids, mask = np.zeros((rows, length), np.int32), np.zeros((rows, length), bool)
        for row, window in enumerate(taken):
          ids[row, : len(window)], mask[row, : len(window)] = window, True
        states = np.asarray(program(self._weights(), ids, mask))
        for window, own in zip(taken, states, strict=False):
          yield window, np.concatenate([POOLINGS[p][1](own[: len(window)]) for p in poolings])

  def _weights(self) -> PyTree:
    with self._loading:
      if self._params is None:
        self._params = jax.device_put(self._files.load(), jax.local_devices()[0])
      return self._params


def _program(shape: BertShape) -> Any:
  def states(params: PyTree, ids: jax.Array, mask: jax.Array) -> Any:
    with jax.default_matmul_precision("highest"):  # An accelerator would use fewer bits.
      return Bert(shape).apply({"params": params}, ids, mask)

  return jax.jit(states)
