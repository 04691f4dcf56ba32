"""Embeds texts with one of the run's own models, which needs no download."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from rl_lm import hosts
from rl_lm.data.packing import pack
from rl_lm.mesh import ROWS, device_count, shard_rows
from rl_lm.model.decoder import Decoder
from rl_lm.model.fused_attention import attention_for
from rl_lm.model.tokenizer import Tokenizer
from rl_lm.programs import shared
from rl_lm.types import Batch, Episode, Example, PyTree


def mean_hidden_states(
  texts: Sequence[str],
  params: PyTree,
  decoder: Decoder,
  tokenizer: Tokenizer,
  mesh: Mesh,
  row_tokens: int,
) -> np.ndarray:
  """Returns the mean over each text's tokens of the final hidden states, shape [N, width].

  A text follows an end token, as a document does, and is cut to the model's context. The state of
  that first token is much the same whatever it is, so only an empty text gets it.
  """
  start, room = tokenizer.stop_ids[:1] or (0,), decoder.arch.context_length - 1
  # A token's place has the state before it, so one more must follow the last.
  ids = [(*tokenizer.encode(text)[:room], 0) for text in texts]
  episodes = [Episode.given(Example("", ""), start, own) for own in ids]
  program = shared(_program, decoder, mesh)
  vectors = np.zeros((len(texts), decoder.arch.width), np.float32)
  for batch, places in pack(episodes, np.zeros(len(texts)), row_tokens, device_count(mesh, ROWS)):
    hidden = hosts.fetch(program(params, shard_rows(mesh, batch)))
    for index, place in places.items():
      states = hidden[place].astype(np.float32)
      vectors[index] = states[1:].mean(0) if len(states) > 1 else states[0]
  return vectors


def _program(decoder: Decoder, mesh: Mesh) -> Any:
  attention = attention_for(decoder, mesh)

  def hidden(params: PyTree, batch: Batch) -> jax.Array:
    layout = batch.layout
    return decoder.forward(params, batch.inputs, layout.position, attention(layout)).hidden

  return jax.jit(hidden)
