"""Answers requests, running the device programs as the scheduler directs."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from rl_lm import hosts
from rl_lm import mesh as meshes
from rl_lm.buckets import bucket
from rl_lm.media.encoders import Encoders, Inputs
from rl_lm.memory import return_freed_memory
from rl_lm.model.attention import BLOCK
from rl_lm.model.decoder import Decoder
from rl_lm.model.fused_attention import attention_for
from rl_lm.model.unstacked import with_unstacked_kernels
from rl_lm.programs import Program, device_bytes, shared
from rl_lm.sampling import steps
from rl_lm.sampling.logits import BanFirstToken, SamplingParams
from rl_lm.sampling.rows import Completion, Request, Row
from rl_lm.sampling.scheduler import STEPS, Scheduler
from rl_lm.sampling.steps import Cache, Drawn
from rl_lm.types import PyTree

_PREFILL_TOKENS = 1024

# The share of a device's memory that a gathered copy of the weights may take.
_ROOM_FOR_COPY = 1 / 3


class Sampler:
  """Writes responses with a decoder, on a mesh.

  Args:
    decoder: The model.
    mesh: Rows are split over its data and fsdp axes, heads and vocabulary over its tensor axis.
    decode: Turns token ids into text, to find stop strings.
    max_rows: The most responses in progress at once. It bounds the cache's memory.
    usual_rows: Calls with fewer requests than this, such as refills, are padded to a power of two,
      so that each count does not compile programs of its own.
    encoders: The model's, for prompts with media.
  """

  def __init__(
    self,
    decoder: Decoder,
    mesh: Mesh,
    decode: Callable[[Sequence[int]], str],
    max_rows: int = 64,
    usual_rows: int = 0,
    encoders: Encoders | None = None,
  ) -> None:
    self._usual_rows, self._encoders = usual_rows, encoders
    self._decoder, self._mesh, self._decode_text, self._max_rows = decoder, mesh, decode, max_rows
    self._devices = meshes.device_count(mesh, meshes.ROWS)
    self._cast = functools.partial(cast_matrices, dtype=decoder.dtype)
    self._programs = shared(_Programs, decoder, mesh)
    # A user's processor may read a variable that has changed since another run traced it.
    self._own_decode = _Programs(decoder, mesh).decode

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
    start = max(len(request.prompt) - request.spent for request in requests)
    self._decoder.arch.check_fits("A request", start, sampling.max_new_tokens)
    prepare = self._programs.gather if self.gathers_once(params) else self._cast
    params = prepare(params)
    decoding = self._for_decoding(params, sampling)
    if sampling.guide:
      decoding = decoding | {"guide": prepare(sampling.guide.weights)}
      sampling = sampling.with_guide_weights(None)  # What is left is a static argument.
    scheduler = self._scheduler(requests, sampling)
    longest = max(len(request.prompt) - 1 for request in requests)
    prefixes = self._new_cache(scheduler.slots, _prefix_bucket(longest))
    cache = self._new_cache(len(scheduler.rows), scheduler.cache_length)
    built_in = all(isinstance(processor, BanFirstToken) for processor in sampling.processors)
    decode = self._programs.decode if built_in else self._own_decode
    while scheduler.busy:
      hosts.check_stop()
      prefixes = self._fill(params, prefixes, scheduler.admit())
      if not scheduler.skip_to_next_reply():
        if (kept := scheduler.shrink()) is not None:
          cache = self._programs.keep_rows(cache, kept)
        if scheduler.grow():
          cache = self._programs.lengthen(cache, scheduler.cache_length)
        cache, *results = decode(sampling, decoding, prefixes, cache, scheduler.inputs())
        self._extend(scheduler.rows, *hosts.fetch(results))
      for row in scheduler.release():
        yield row.index, row.completion()
    if decoding is not params:
      del decoding, prefixes, cache
      return_freed_memory()

  def programs(
    self, params: PyTree, requests: Sequence[Request], sampling: SamplingParams
  ) -> list[Program]:
    """Describes what `stream` runs at its largest, given weights that are only described."""
    scheduler = self._scheduler(requests, sampling)
    gather = self.gathers_once(params)
    copy = self._copy(params, gather)
    if not gather:  # What is already of the right type is not copied.
      copy = jax.tree.map(lambda old, new: old if old.dtype == new.dtype else new, params, copy)
    count, limit = len(scheduler.rows), sampling.max_new_tokens
    length = _prefix_bucket(max(len(request.prompt) - 1 for request in requests))
    prefixes = self._abstract_cache(scheduler.slots, length)
    cache = self._abstract_cache(count, limit)
    tokens = np.zeros((self._prefill_batch(prefixes), length), np.int32)
    held = {"sampler's weights": copy, "prefix cache": prefixes, "response cache": cache}
    gathering = Program(
      "gather the sampler's weights", self._programs.gather, (params,), makes=copy
    )
    programs = [gathering] if gather else []
    programs += [
      Program("prefill", self._programs.prefill, (copy, prefixes, tokens, tokens[:, 0]), held),
      Program(
        "decode",
        self._programs.decode,
        (sampling, copy, prefixes, cache, scheduler.inputs()),
        held,
        positions=count,
      ),
    ]
    if smaller := scheduler.smaller_size(count):
      kept = np.zeros(smaller, np.int32)
      programs.append(Program("drop finished rows", self._programs.keep_rows, (cache, kept), held))
    if (before := scheduler.cache_length) < limit:
      while 2 * before < limit:
        before *= 2
      cache = self._abstract_cache(count, before)
      held = held | {"response cache": cache}
      programs.append(Program("lengthen the cache", self._programs.lengthen, (cache, limit), held))
    return programs

  def gathers_once(self, params: PyTree) -> bool:
    """Whether to join the fsdp shards before decoding, rather than for every token."""
    if self._mesh.shape["fsdp"] == 1:
      return False
    memory = meshes.device_memory(self._mesh.devices.flat[0])
    return not memory or device_bytes(self._copy(params, True)) <= _ROOM_FOR_COPY * memory

  def _extend(self, rows: Sequence[Row | None], drawn: Drawn, taken: int) -> None:
    waiting = [row for row in rows if row and row.awaited]
    for place, row in enumerate(rows):
      if row and not row.awaited:
        own = Drawn._make(x if x is None else x[:taken, place] for x in drawn)
        row.extend(own, self._decode_text)
    for row in waiting:  # Last, since this may block, and new calls should be running meanwhile.
      row.wait(int(taken))

  def _scheduler(self, requests: Sequence[Request], sampling: SamplingParams) -> Scheduler:
    return Scheduler(requests, sampling, self._max_rows, self._devices, self._usual_rows)

  def _copy(self, params: PyTree, gathered: bool) -> PyTree:
    return meshes.abstract_weights(self._mesh, jax.eval_shape(self._cast, params), gathered)

  def _for_decoding(self, params: PyTree, sampling: SamplingParams) -> PyTree:
    """Copies the kernels only where that pays: on a CPU, for responses of some length."""
    if self._mesh.devices.flat[0].platform != "cpu" or sampling.max_new_tokens <= STEPS:
      return params
    whole = self._mesh.shape["fsdp"] == self._mesh.shape["tensor"] == 1
    return with_unstacked_kernels(params) if whole else params

  def _fill(self, params: PyTree, prefixes: Cache, by_slot: Mapping[int, Sequence[int]]) -> Cache:
    """Prefills in batches of one size, and the remainder a row for each device: two programs."""
    full, waiting = self._prefill_batch(prefixes), list(by_slot)
    while waiting:
      count = full if len(waiting) >= full else self._devices
      # A device with no prompt of its own repeats one.
      slots, waiting = np.resize(waiting[:count], count).astype(np.int32), waiting[count:]
      inputs = Inputs((count, prefixes.keys.shape[3]), self._encoders)
      for row, slot in enumerate(slots.tolist()):
        inputs.write(row, 0, by_slot[slot])
      media = meshes.shard_rows(self._mesh, inputs.media)
      prefixes = self._programs.prefill(params, prefixes, inputs.ids, slots, media)
    return prefixes

  def _prefill_batch(self, prefixes: Cache) -> int:
    _, slot_count, _, length, _ = prefixes.keys.shape
    return min(max(_PREFILL_TOKENS // length, 1) * self._devices, slot_count)

  def _new_cache(self, count: int, length: int) -> Cache:
    abstract = self._abstract_cache(count, length)
    return Cache(*(jnp.zeros(x.shape, x.dtype, device=x.sharding) for x in abstract))

  def _abstract_cache(self, count: int, length: int) -> PyTree:
    arch, dtype = self._decoder.arch, self._decoder.dtype
    shape = arch.layers, count, arch.kv_heads, length, arch.head_dim
    sharding = meshes.sharding(self._mesh, shape, steps.CACHE_AXES)
    halves: PyTree = (jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for _ in range(2))
    return Cache(*halves)


class _Programs:
  """The jitted functions, which all samplers of one decoder on one mesh share."""

  def __init__(self, decoder: Decoder, mesh: Mesh) -> None:
    self._decoder, self._mesh = decoder, mesh
    cast = functools.partial(cast_matrices, dtype=decoder.dtype)
    self.gather = jax.jit(lambda params: meshes.gather_weights(mesh, params, cast))
    self.prefill = jax.jit(self._prefill_program, donate_argnames="prefixes")
    self.decode = jax.jit(self._decode_program, static_argnums=0, donate_argnames="cache")
    self.keep_rows = jax.jit(lambda cache, kept: self._pin(steps.keep_rows(cache, kept)))
    self.lengthen = jax.jit(self._lengthen_program, static_argnums=1)

  def _prefill_program(
    self, params: PyTree, prefixes: Cache, tokens: jax.Array, slots: jax.Array, media: PyTree = None
  ) -> Cache:
    model = self._decoder, attention_for(self._decoder, self._mesh), params
    return self._pin(steps.prefill(*model, prefixes, tokens, slots, media))

  def _decode_program(
    self,
    sampling: SamplingParams,
    params: PyTree,
    prefixes: Cache,
    cache: Cache,
    rows: steps.RowInputs,
  ) -> tuple[Cache, Drawn, jax.Array]:
    cache, drawn, taken = steps.decode(self._decoder, sampling, params, prefixes, cache, rows)
    # Every host reads them all.
    return self._pin(cache), jax.tree.map(lambda x: meshes.constrain(self._mesh, x), drawn), taken

  def _lengthen_program(self, cache: Cache, length: int) -> Cache:
    room = [(0, 0)] * 3 + [(0, length - cache.keys.shape[3]), (0, 0)]
    return self._pin(Cache(*(jnp.pad(x, room) for x in cache)))

  def _pin(self, cache: Cache) -> Cache:
    """Keeps the cache's sharding, since a changed one would compile the next call again."""
    sharding = meshes.sharding(self._mesh, cache.keys.shape, steps.CACHE_AXES)
    return jax.lax.with_sharding_constraint(cache, sharding)


def _prefix_bucket(length: int) -> int:
  """Long prefixes fill whole attention blocks."""
  return bucket(length, BLOCK if length > BLOCK else 32)


def cast_matrices(params: PyTree, dtype: jnp.dtype) -> PyTree:
  """Casts once what the decoder would cast at every token. Norms' scales stay float32."""
  cast = functools.partial(jnp.asarray, dtype=dtype)
  return jax.tree.map_with_path(lambda path, x: x if path[-1].key == "scale" else cast(x), params)
