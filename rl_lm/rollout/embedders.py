"""The embedder that a method's option names. See docs/embeddings.md."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rl_lm import hosts
from rl_lm.checkpoints import bucket
from rl_lm.errors import UserError
from rl_lm.model.encoder import SentenceEncoder
from rl_lm.rollout.seams import Handle
from rl_lm.user_code import resolve

POLICY = "policy"


class Embedder:
  """Turns texts into vectors of length 1, so that their products are cosines.

  Every host must make the same calls, and gets the same vectors.

  Args:
    key: The config key that names it, for errors.
    name: `policy`, an encoder's folder or hub id, or the user's `(texts) -> vectors`, itself or as
      `module:function` or `file.py:function`.
    long_texts: What an encoder does with them: `truncate` or `average`.
  """

  def __init__(
    self, key: str, name: str | Callable[[list[str]], Any], long_texts: str = "truncate"
  ) -> None:
    self._key = key
    self._function: Callable[[list[str]], Any] | None
    if callable(name):
      self._function = name
    elif name == POLICY:
      self._function = None
    elif not name.strip():
      raise UserError(f"{key} is empty. Name an encoder, {POLICY} or file.py:function.")
    elif ":" in name and not (bucket.holds(name) or Path(name).expanduser().is_dir()):
      self._function = resolve(key, name, {})
    else:
      self._function = SentenceEncoder(bucket.local_copy(name), long_texts=long_texts, key=key)

  @property
  def is_policy(self) -> bool:
    """Whether it runs on the learner's devices, with the run's weights."""
    return self._function is None

  def __call__(self, texts: Sequence[str], run: Handle) -> np.ndarray:
    """Returns float64 of shape [N, D]. Equal texts get equal vectors, and a zero vector stays."""
    if not (places := {text: i for i, text in enumerate(dict.fromkeys(texts))}):
      return np.zeros((0, 0))
    if self.is_policy:
      vectors = run.embed(list(places)).astype(np.float64)
    else:
      vectors = hosts.on_first(lambda: self.on_this_host(list(places)))
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors / np.where(lengths > 0, lengths, 1))[[places[text] for text in texts]]

  def on_this_host(self, texts: list[str]) -> np.ndarray:
    """Returns the vectors of an encoder or a function, unscaled. It needs no other host."""
    assert self._function is not None
    count = len(texts)
    try:
      vectors = np.asarray(self._function(texts), np.float64)
    except Exception as error:
      raise UserError(f"{self._key} failed: {type(error).__name__}: {error}") from error
    if vectors.ndim != 2 or len(vectors) != count or not vectors.size:
      raise UserError(
        f"{self._key} must return a vector for each text, but gave shape {vectors.shape} for "
        f"{count} texts."
      )
    if not (finite := np.isfinite(vectors).all(1)).all():
      raise UserError(f"{self._key} gave NaN or infinity for {texts[finite.argmin()]!r:.200}.")
    return vectors
