"""A run's named models on their mesh: the handle that every seam is given."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from rl_lm.data.packing import pack
from rl_lm.mesh import ROWS, abstract_weights, device_count, shard_rows
from rl_lm.model.decoder import Decoder
from rl_lm.model.fused_attention import attention_for
from rl_lm.model.token_stats import batch_stats
from rl_lm.model.tokenizer import Tokenizer
from rl_lm.sampling import Completion, Request, Sampler, SamplingParams
from rl_lm.types import Episode, PyTree


class Run:
  """Implements `rollout.seams.Handle`. It starts with no weights.

  Attributes:
    temperature: At which log-probs are taken.
    row_tokens: The token budget of a microbatch on each device.
  """

  def __init__(
    self,
    decoder: Decoder,
    tokenizer: Tokenizer,
    mesh: Mesh,
    *,
    seed: int = 0,
    temperature: float = 1.0,
    row_tokens: int = 1024,
    max_rows: int = 64,
  ) -> None:
    self.decoder, self.tokenizer, self.mesh = decoder, tokenizer, mesh
    self.seed, self.temperature, self.row_tokens = seed, temperature, row_tokens
    self.rows = device_count(mesh, ROWS)
    self.abstract_params = abstract_weights(mesh, decoder.abstract_params())
    self.step = 0
    self.params: dict[str, PyTree] = {}
    self.optimizer_states: dict[str, PyTree] = {}
    self.coefficients: dict[str, float] = {}
    self._sampler = Sampler(decoder, mesh, lambda ids: tokenizer.decode(ids, True), max_rows)
    self.batch_stats = functools.partial(batch_stats, decoder, attention_for(decoder, mesh))
    self._logprobs = jax.jit(lambda p, batch: self.batch_stats(p, batch, temperature)[0].logprob)

  def generate(
    self, requests: Sequence[Request], sampling: SamplingParams, model: str = "policy"
  ) -> list[Completion]:
    """Answers the requests, in order."""
    return self._sampler.generate(self.params[model], requests, sampling)

  def logprobs(self, episodes: Sequence[Episode], model: str = "policy") -> list[np.ndarray]:
    """Returns each episode's log-probs at the training temperature, shape [T]; 0 if not chosen."""
    bare = [dataclasses.replace(episode, columns={}) for episode in episodes]
    found: dict[int, np.ndarray] = {}
    for batch, places in pack(bare, np.zeros(len(bare)), self.row_tokens, self.rows):
      values = self._logprobs(self.params[model], shard_rows(self.mesh, batch))
      masked = np.where(batch.mask, values, 0)
      found |= {index: masked[place] for index, place in places.items()}
    return [found[index] for index in range(len(episodes))]
