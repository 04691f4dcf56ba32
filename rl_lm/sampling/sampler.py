"""Answers requests, running the device programs as the scheduler directs."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from rl_lm import hosts
from rl_lm import mesh as meshes
from rl_lm.buckets import bucket
from rl_lm.model.attention import BLOCK
from rl_lm.model.block import with_unstacked_kernels
from rl_lm.model.decoder import Decoder
from rl_lm.model.fused_attention import attention_for
from rl_lm.sampling import steps
from rl_lm.sampling.logits import SamplingParams
from rl_lm.sampling.rows import Completion, Request
from rl_lm.sampling.scheduler import STEPS, Scheduler
from rl_lm.sampling.steps import Cache, Drawn
from rl_lm.types import PyTree

_PREFILL_TOKENS = 1024


class Sampler:
  """Writes responses with a decoder, on a mesh.

  Args:
    decoder: The model.
    mesh: Rows are split over its data and fsdp axes, and heads over its tensor axis.
    decode: Turns token ids into text, to find stop strings.
    max_rows: The most responses in progress at once. It bounds the cache's memory.
  """

  def __init__(
    self, decoder: Decoder, mesh: Mesh, decode: Callable[[Sequence[int]], str], max_rows: int = 64
  ) -> None:
    self._decoder, self._mesh, self._decode_text, self._max_rows = decoder, mesh, decode, max_rows
    self._prefill = jax.jit(self._prefill_program, donate_argnames="prefixes")
    self._decode = jax.jit(self._decode_program, static_argnums=0, donate_argnames="cache")
    self._keep_rows = jax.jit(lambda cache, kept: self._pin(Cache(*(x[:, kept] for x in cache))))
    self._lengthen = jax.jit(self._lengthen_program, static_argnums=1)

  def generate(
    self, params: PyTree, requests: Sequence[Request], sampling: SamplingParams
  ) -> list[Completion]:
    """Returns a completion for each request, in order."""
    return [done for _, done in sorted(self.stream(params, requests, sampling))]

  def stream(
    self, params: PyTree, requests: Sequence[Request], sampling: SamplingParams
  ) -> Iterator[tuple[int, Completion]]:
    """Yields each request's index and completion as it ends."""
    if not requests:
      return
    if not all(r.prompt and len(r.forced) <= sampling.max_new_tokens for r in requests):
      raise ValueError("A request needs a prompt, and may force at most max_new_tokens tokens.")
    devices = meshes.device_count(self._mesh, meshes.ROWS)
    scheduler = Scheduler(requests, sampling, self._max_rows, devices)
    params = cast_matrices(params, self._decoder.dtype)
    decoding = self._for_decoding(params, sampling)
    longest = max(len(request.prompt) - 1 for request in requests)
    prefixes = self._new_cache(scheduler.slots, _prefix_bucket(longest))
    cache = self._new_cache(len(scheduler.rows), scheduler.cache_length)
    while scheduler.busy:
      hosts.check_stop()
      prefixes = self._fill(params, prefixes, scheduler.admit())
      if (kept := scheduler.shrink()) is not None:
        cache = self._keep_rows(cache, kept)
      if scheduler.grow():
        cache = self._lengthen(cache, scheduler.cache_length)
      cache, *results = self._decode(sampling, decoding, prefixes, cache, scheduler.inputs())
      drawn, taken = hosts.fetch(results)
      for place, row in enumerate(scheduler.rows):
        if row:
          own = Drawn._make(x if x is None else x[:taken, place] for x in drawn)
          row.extend(own, self._decode_text)
          if row.done:
            scheduler.rows[place] = None
            yield row.index, row.completion()
    if decoding is not params:
      del decoding, prefixes, cache
      _return_freed_memory()

  def _for_decoding(self, params: PyTree, sampling: SamplingParams) -> PyTree:
    """Copies the kernels only where that pays: on a CPU, for responses of some length."""
    if self._mesh.devices.flat[0].platform != "cpu" or sampling.max_new_tokens <= STEPS:
      return params
    return with_unstacked_kernels(params)

  def _fill(self, params: PyTree, prefixes: Cache, by_slot: Mapping[int, Sequence[int]]) -> Cache:
    """Prefills in batches of one size, and the remainder singly: two programs and no idle rows."""
    _, slot_count, _, length, _ = prefixes.keys.shape
    full = min(max(_PREFILL_TOKENS // length, 1), slot_count)
    waiting = list(by_slot)
    while waiting:
      count = full if len(waiting) >= full else 1
      slots, waiting = waiting[:count], waiting[count:]
      tokens = np.zeros((count, length), np.int32)
      for row, slot in zip(tokens, slots, strict=True):
        row[: len(by_slot[slot])] = by_slot[slot]
      prefixes = self._prefill(params, prefixes, tokens, np.array(slots, np.int32))
    return prefixes

  def _prefill_program(
    self, params: PyTree, prefixes: Cache, tokens: jax.Array, slots: jax.Array
  ) -> Cache:
    attention = attention_for(self._decoder, self._mesh)
    return self._pin(steps.prefill(self._decoder, attention, params, prefixes, tokens, slots))

  def _decode_program(
    self,
    sampling: SamplingParams,
    params: PyTree,
    prefixes: Cache,
    cache: Cache,
    rows: steps.RowInputs,
  ) -> tuple[Cache, Drawn, jax.Array]:
    cache, drawn, taken = steps.decode(self._decoder, sampling, params, prefixes, cache, rows)
    return self._pin(cache), drawn, taken

  def _lengthen_program(self, cache: Cache, length: int) -> Cache:
    room = [(0, 0)] * 3 + [(0, length - cache.keys.shape[3]), (0, 0)]
    return self._pin(Cache(*(jnp.pad(x, room) for x in cache)))

  def _new_cache(self, count: int, length: int) -> Cache:
    arch = self._decoder.arch
    shape = arch.layers, count, arch.kv_heads, length, arch.head_dim
    where = self._cache_sharding(shape)
    return Cache(*(jnp.zeros(shape, self._decoder.dtype, device=where) for _ in range(2)))

  def _pin(self, cache: Cache) -> Cache:
    """Keeps the cache's sharding, since a changed one would compile the next call again."""
    return jax.lax.with_sharding_constraint(cache, self._cache_sharding(cache.keys.shape))

  def _cache_sharding(self, shape: Sequence[int]) -> NamedSharding:
    return meshes.sharding(self._mesh, shape, [None, meshes.ROWS, "tensor"])


def _return_freed_memory() -> None:
  """glibc holds on to small freed blocks, which the learner's large arrays cannot reuse."""
  if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
    trim(0)


def _prefix_bucket(length: int) -> int:
  """Long prefixes fill whole attention blocks."""
  return bucket(length, BLOCK if length > BLOCK else 32)


def cast_matrices(params: PyTree, dtype: jnp.dtype) -> PyTree:
  """Casts once what the decoder would cast at every token. Norms' scales stay float32."""
  cast = functools.partial(jnp.asarray, dtype=dtype)
  return jax.tree.map_with_path(lambda path, x: x if path[-1].key == "scale" else cast(x), params)
