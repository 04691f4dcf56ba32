"""A frozen reward model as a reward."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.checkpoints import bucket
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.data.packing import pack
from rl_lm.data.pairs import shared_length
from rl_lm.errors import UserError, choose
from rl_lm.mesh import make_mesh
from rl_lm.model.classifier import Classifier
from rl_lm.model.decoder import Decoder
from rl_lm.model.fused_attention import attention_for
from rl_lm.model.tokenizer import Tokenizer
from rl_lm.model.weights import DTYPES
from rl_lm.programs import shared
from rl_lm.types import Batch, Episode, Example, Group, PyTree, Score

# Where a run that trains its own reward model keeps it.
STAGE = "reward_model"


class RewardModel:
  """Scores each prompt and response with a one-label classifier, under its own tokenizer.

  Each host has a copy on its first device and talks to no other, so any thread may call it.

  Args:
    name: A folder or a hub id. Empty means the one that the run's recipe trains.
    dtype: Of its activations. Empty means `model.dtype`.
    config: Says whether text prompts are chats, and how many tokens go into a pass.
    workdir: The run's.
  """

  def __init__(
    self, name: str = "", dtype: str = "", *, config: ConfigDict, workdir: Workdir | None = None
  ) -> None:
    self.is_the_runs_own = not name
    self._dtype = choose("reward_model.dtype", dtype or config.model.dtype, DTYPES)
    self._chat, self._row_tokens = config.data.chat, config.rl.microbatch_tokens
    if not name and config.recipe in ("", "rlvr"):
      raise UserError("reward_model.name is empty. Name a folder or hub id, or use --config=rlhf.")
    self._own = workdir.path / STAGE / "hf" if workdir else None
    self._model = Classifier.open(bucket.local_copy(name)) if name else None
    self._params: PyTree = None
    self._loading = threading.Lock()

  def __call__(self, episodes: Group) -> list[Score]:
    model = self.load()
    texts = [(episode.example, episode.text) for episode in episodes]
    read = scored_texts(texts, model.tokenizer, self._chat, model.pad_id)
    room = model.arch.context_length
    scores = [Score(None, error=f"It is longer than the reward model's {room} tokens.")] * len(read)
    fit = [i for i, e in enumerate(read) if len(e.context) + len(e.tokens) - 1 <= room]
    program = shared(_program, Decoder(model.arch, self._dtype), self._mesh)
    for batch, places in pack([read[i] for i in fit], np.zeros(len(fit)), self._row_tokens):
      values = np.asarray(program(self._params, batch))
      for index, place in places.items():
        scores[fit[index]] = Score(float(values[place][-1]))
    return scores

  def load(self) -> Classifier:
    """Loads the weights, unless that is done. The first score would otherwise wait for it."""
    with self._loading, hosts.alone():
      self._model = self._model or Classifier.open(self._own_folder())
      if self._params is None:
        self._mesh = make_mesh(devices=jax.local_devices()[:1])
        self._params = self._model.load(self._mesh)
      return self._model

  def _own_folder(self) -> str | Path:
    if self._own is None or not self._own.exists():
      raise UserError("The workdir has no reward model. Finish training, or set reward_model.name.")
    return bucket.local_copy(self._own)


def scored_texts(
  texts: Sequence[tuple[Example, str]], tokenizer: Tokenizer, chat: bool, pad_id: int | None
) -> list[Episode]:
  """Returns prompts and responses as a classifier reads them, with their common start as context.

  A token's place has the state before it. So one more token follows each text, and the score is
  at the episode's last place.
  """
  all_ids = [_unpadded(tokenizer.encode_exchange(e.prompt, x, chat), pad_id) for e, x in texts]
  cut, end = max(shared_length(all_ids), 1), tokenizer.stop_ids[:1] or (0,)
  return [
    Episode.given(example, ids[:cut], ids[cut:] + end, text)
    for (example, text), ids in zip(texts, all_ids, strict=True)
  ]


def _unpadded(ids: tuple[int, ...], pad_id: int | None) -> tuple[int, ...]:
  while len(ids) > 1 and ids[-1] == pad_id:
    ids = ids[:-1]
  return ids


def _program(decoder: Decoder, mesh: Mesh) -> Any:
  attention = attention_for(decoder, mesh)

  def scores(params: PyTree, batch: Batch) -> jax.Array:
    out = decoder.forward(params, batch.inputs, batch.layout.position, attention(batch.layout))
    return jnp.sum(out.hidden * params["score"]["embedding"][0], axis=-1, dtype=jnp.float32)

  return jax.jit(scores)
