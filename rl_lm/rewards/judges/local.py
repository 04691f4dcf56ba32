"""A judge that runs on our own sampler, on one of this host's devices."""

import collections
import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from rl_lm import hosts
from rl_lm.data.packing import pack
from rl_lm.errors import UserError
from rl_lm.judge_options import JudgeOptions
from rl_lm.media.encoders import Encoders
from rl_lm.media.marks import without_marks
from rl_lm.mesh import abstract_weights, make_mesh, shard_rows
from rl_lm.model.card import ModelCard
from rl_lm.model.decoder import Decoder
from rl_lm.model.fused_attention import attention_for
from rl_lm.model.hub import SCRATCH
from rl_lm.model.tensor_files import read_headers
from rl_lm.model.token_stats import batch_stats
from rl_lm.model.weights import DTYPES, check_headers, load_weights
from rl_lm.programs import shared
from rl_lm.rewards.judges.interface import (
  Failure,
  Prompt,
  Reply,
  Seed,
  before_stop,
  check_verdicts,
  seeds_for,
)
from rl_lm.rewards.judges.quoting import without_tokens
from rl_lm.sampling import Completion, Request, Sampler, SamplingParams
from rl_lm.sampling.sampler import cast_matrices
from rl_lm.types import Episode, Example, PyTree

_MAX_ROWS = 32
_ROW_TOKENS = 1024

# The token sequences that spell a verdict, each with that verdict's place.
_Spellings = Mapping[tuple[int, ...], int]


class LocalJudge:
  """A `Judge` that checks its model's files at once, and loads the weights on first use.

  Attributes:
    tokenizer: The model's.
    encoders: Likewise.
  """

  needs_timeout = False  # It cannot hang, and a limit would tie the scores to the machine's speed.

  def __init__(self, options: JudgeOptions, section: str = "judge") -> None:
    self._name, devices = options.model, jax.local_devices()
    if not 0 <= options.device < len(devices):
      raise UserError(
        f"{section}.device is {options.device}, but this host's are 0 to {len(devices) - 1}."
      )
    try:
      scratch = self._name == SCRATCH
      card = ModelCard.from_scratch(2, 32, 4) if scratch else ModelCard.load(self._name)
      self._decoder = Decoder(card.arch, DTYPES[options.dtype])
      self.encoders = Encoders(card, options.cache)
      if not scratch:
        check_headers(self._name, read_headers(self._name), self._decoder.abstract_params())
    except UserError as error:
      cause = str(error).replace("model.name", f"{section}.model")
      raise UserError(f"{section}.model: {cause}") from error
    self.tokenizer = card.tokenizer
    self._markers = _markers(self.tokenizer.backend)
    if self.tokenizer.has_chat_template:  # A verdict must come first, and not a thinking block.
      template = self.tokenizer.backend.get_chat_template()
      self.tokenizer.backend.chat_template = "{% set enable_thinking = false %}" + template
    with hosts.alone():
      self._mesh = make_mesh(devices=[devices[options.device]])
    decode = functools.partial(self.tokenizer.decode, keep_special=True)
    self._sampler = Sampler(self._decoder, self._mesh, decode, _MAX_ROWS, encoders=self.encoders)
    self._params: PyTree = None
    self._lock = threading.Lock()

  def load(self) -> None:
    """Loads the weights now, so that no timeout has to cover that."""
    with self._loaded():
      pass

  def unload(self) -> None:
    """Frees the device's memory. The next call loads the weights again."""
    with self._lock:
      self._params = None

  def generate(
    self,
    prompts: Sequence[Prompt],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    seeds: Sequence[Seed] | None = None,
    stop: Sequence[str] = (),
  ) -> list[Reply | Failure]:
    """See `Judge`."""
    seeds, ends = seeds_for(prompts, seeds), self.tokenizer.stop_ids
    sampling = SamplingParams(max_new_tokens, temperature, stop_ids=ends, stop_strings=tuple(stop))

    def reply(done: Completion) -> Reply:
      text = self.tokenizer.decode([token for token in done.tokens if token not in ends])
      return Reply(before_stop(text, stop), done.truncated)

    with self._loaded() as params:
      encoded = [self._encode(prompt, max_new_tokens) for prompt in prompts]
      requests = [
        Request(ids, tuple(seed))
        for ids, seed in zip(encoded, seeds, strict=True)
        if not isinstance(ids, Failure)
      ]
      replies = map(reply, self._sample(params, requests, sampling))
      return [ids if isinstance(ids, Failure) else next(replies) for ids in encoded]

  def complete(
    self, requests: Sequence[Request], sampling: SamplingParams
  ) -> list[Completion | Failure]:
    """Like `generate`, but in token ids, and so with an environment's replies between turns."""
    faults = [self._too_long(request.prompt, sampling.max_new_tokens) for request in requests]
    fit = [request for request, fault in zip(requests, faults, strict=True) if not fault]
    with self._loaded() as params:
      done = iter(self._sample(params, fit, sampling))
    return [fault or next(done) for fault in faults]

  def probabilities(
    self, prompts: Sequence[Prompt], verdicts: Sequence[str]
  ) -> list[np.ndarray | Failure]:
    """See `Judge`. A verdict counts with or without a space before it."""
    check_verdicts(verdicts)
    with self._loaded() as params:
      spellings = {
        self.tokenizer.encode(space + verdict): place
        for place, verdict in enumerate(verdicts)
        for space in ("", " ")
      }
      encoded = [self._encode(prompt, max(map(len, spellings))) for prompt in prompts]
      contexts = list(dict.fromkeys(ids for ids in encoded if not isinstance(ids, Failure)))
      found = dict(zip(contexts, self._logprobs(params, contexts, spellings), strict=True))
    return [
      ids if isinstance(ids, Failure) else _by_verdict(found[ids], spellings, len(verdicts))
      for ids in encoded
    ]

  @contextlib.contextmanager
  def _loaded(self) -> Iterator[PyTree]:
    """Hosts score different groups, so nothing in the block may wait for another host."""
    with self._lock, hosts.alone():
      if self._params is None:
        if self._name == SCRATCH:
          params = self._decoder.random_params_on(self._mesh, jax.random.key(0))
        else:
          abstract = abstract_weights(self._mesh, self._decoder.abstract_params())
          params = load_weights(self._name, abstract)
        self._params = cast_matrices(params, self._decoder.dtype)
        del params
      yield self._params

  def _encode(self, prompt: Prompt, reply_tokens: int) -> tuple[int, ...] | Failure:
    try:
      media = [] if isinstance(prompt, str) else [x for m in prompt for x in m.get("media", ())]
      if not isinstance(prompt, str):
        prompt = [{**m, "content": self._content(m, bool(media))} for m in prompt]
        if not self.tokenizer.has_chat_template:
          prompt = "".join(f"{message['content']}\n\n" for message in prompt)
      if media:
        ids = self.encoders.encode_prompt(self.tokenizer, prompt, media)
      else:
        ids = self.tokenizer.encode_prompt(prompt)
    except Exception as error:  # A chat template may raise anything at a chat it dislikes.
      return Failure(f"{self._name} cannot encode the prompt: {error!r}")
    return self._too_long(ids, reply_tokens) or ids

  def _content(self, message: Mapping[str, Any], marked: bool) -> str:
    text = without_tokens(message["content"], self._markers)
    marks = "".join(f"<{medium.kind}>" for medium in message.get("media", ()))
    return marks + without_marks(text) if marked else text

  def _too_long(self, ids: Sequence[int], reply_tokens: int) -> Failure | None:
    room = self._decoder.arch.context_length - reply_tokens
    if not 0 < len(ids) <= room:
      return Failure(f"The prompt has {len(ids)} tokens, but {self._name} takes 1 to {room}.")
    return None

  def _sample(
    self, params: PyTree, requests: Sequence[Request], sampling: SamplingParams
  ) -> list[Completion]:
    done: dict[int, Completion] = {}
    for index, completion in self._sampler.stream(params, _padded(requests), sampling):
      if index < len(requests):
        done[index] = completion
      if len(done) == len(requests):
        break
    return [done[index] for index in range(len(requests))]

  def _logprobs(
    self, params: PyTree, contexts: Sequence[tuple[int, ...]], spellings: _Spellings
  ) -> np.ndarray:
    """Shape [contexts, spellings]. Packing reads each context once, in rows of a few lengths."""
    episodes = [
      Episode(Example("", ""), context, np.array(ids), np.ones(len(ids), bool), np.zeros(len(ids)))
      for context in contexts
      for ids in spellings
    ]
    program, found = shared(_logprob_program, self._decoder, self._mesh), np.zeros(len(episodes))
    for batch, places in pack(
      episodes, found.copy(), _ROW_TOKENS, 1, len(spellings), self.encoders
    ):
      logprobs = np.asarray(program(params, shard_rows(self._mesh, batch)))
      for index, place in places.items():
        found[index] = logprobs[place].sum()
    return found.reshape(len(contexts), len(spellings))


def _logprob_program(decoder: Decoder, mesh: Mesh) -> Any:
  attention = attention_for(decoder, mesh)
  return jax.jit(lambda params, batch: batch_stats(decoder, attention, params, batch, 1.0)[0][0])


def _markers(backend: Any) -> list[str]:
  """Returns the tokens that only a chat template may write."""
  template = str(backend.chat_template)
  return [
    token.content
    for token in backend.added_tokens_decoder.values()
    if len(token.content.strip()) > 1 and (token.special or token.content in template)
  ]


def _padded(requests: Sequence[Request]) -> list[Request]:
  """Adds idle prompts up to a power of two, since each count would be another program."""
  sharing = collections.Counter(request.prompt for request in requests)
  if not requests or len(sharing) > _MAX_ROWS:
    return list(requests)
  ((width, _),) = collections.Counter(sorted(sharing.values())).most_common(1)
  idle = range(2 ** (len(sharing) - 1).bit_length() - len(sharing))
  return [*requests, *(Request((0, token), (0,)) for token in idle for _ in range(width))]


def _by_verdict(logprobs: np.ndarray, spellings: _Spellings, count: int) -> np.ndarray | Failure:
  if not np.isfinite(logprobs.max()):
    return Failure("The model's probabilities are not finite.")
  mass = dict(zip(spellings, np.exp(logprobs - logprobs.max()), strict=True))
  # A reply that opens with the tokens of 10 also opens with that of 1, which must not count it.
  for ids in sorted(spellings, key=len, reverse=True):
    mass[ids] -= sum(mass[other] for other in spellings if other != ids == other[: len(ids)])
  totals = np.bincount(list(spellings.values()), np.maximum(list(mass.values()), 0), count)
  return totals / totals.sum()
