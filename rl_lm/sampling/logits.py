"""From logits to a token: temperature, top-k, top-p and the draw, none of them with a sort.

On a mesh, the vocabulary stays cut along the tensor axis throughout.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from rl_lm import mesh as meshes
from rl_lm.types import PyTree

# (logits [R, vocab], previous token [R], position in the response [R]) -> logits. Runs under `jit`.
LogitProcessor: TypeAlias = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

_BLOCK = 128


@dataclasses.dataclass(frozen=True)
class Guide:
  """Steers decoding with weights of its own, which read the model's final hidden state.

  Attributes:
    apply: (weights, logits [R, vocab], hidden states [R, width]) -> logits. It runs under `jit`
      and is traced once for all runs, so whatever may change belongs in the weights.
    weights: Nested dicts of arrays. They are cast and laid out as a model's are: a leaf named
      `scale` stays float32, and a matrix named `lm_head` is cut by vocabulary.
  """

  apply: Callable[[PyTree, jax.Array, jax.Array], jax.Array]
  weights: PyTree = None


@dataclasses.dataclass(frozen=True)
class SamplingParams:
  """How to draw responses.

  Attributes:
    max_new_tokens: The longest response, with forced and appended tokens.
    temperature: Divides the logits; 0 takes the likeliest token.
    top_k: Keeps this many of the likeliest tokens; 0 keeps all.
    top_p: Then keeps the fewest likeliest tokens that hold this much probability.
    stop_ids: Tokens that end a turn. The response includes the one that did.
    stop_strings: Texts that end a turn, with the token that completes them.
    processors: Applied in order, before the temperature. Equal ones are traced once.
    keep_hidden: Whether to return the final hidden states, which rebuild the distributions.
    guide: Changes the logits before the processors do.
    keep_top: How many of the likeliest tokens to return for each position, with their
      probabilities before the temperature, top-k and top-p.
  """

  max_new_tokens: int
  temperature: float = 1.0
  top_k: int = 0
  top_p: float = 1.0
  stop_ids: tuple[int, ...] = ()
  stop_strings: tuple[str, ...] = ()
  processors: tuple[LogitProcessor, ...] = ()
  keep_hidden: bool = False
  guide: Guide | None = None
  keep_top: int = 0

  @property
  def follows_policy(self) -> bool:
    """Whether tokens come from the model's whole distribution, which the learner assumes."""
    changed = self.top_k or self.top_p < 1 or self.processors or self.guide
    return self.temperature > 0 and not changed

  def with_guide_weights(self, weights: PyTree) -> "SamplingParams":
    """Returns a copy whose guide has these weights."""
    assert self.guide is not None
    return dataclasses.replace(self, guide=Guide(self.guide.apply, weights))


@dataclasses.dataclass(frozen=True)
class BanFirstToken:
  """A logit processor that keeps a response from opening with `token`."""

  token: int

  def __call__(self, logits: jax.Array, previous: jax.Array, position: jax.Array) -> jax.Array:
    banned = (position[:, None] == 0) & (jnp.arange(logits.shape[-1]) == self.token)
    return jnp.where(banned, -jnp.inf, logits)


def sampling_logprobs(logits: jax.Array, params: SamplingParams) -> jax.Array:
  """Returns the distribution that tokens are drawn from, shape [R, vocab]. Ties are all kept."""
  if params.temperature == 0:
    likeliest = jnp.argmax(logits, axis=-1, keepdims=True)
    return jnp.where(jnp.arange(logits.shape[-1]) == likeliest, 0.0, -jnp.inf)
  logits = logits / params.temperature
  if 0 < params.top_k < logits.shape[-1]:
    logits = jnp.where(_top_k(logits, params.top_k), logits, -jnp.inf)
  if params.top_p < 1:
    probs = jax.nn.softmax(logits)
    logits = jnp.where(_likeliest(probs, probs, params.top_p), logits, -jnp.inf)
  return jax.nn.log_softmax(logits)


def top_tokens(logits: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
  """Returns the likeliest tokens in order, and their probabilities, each of shape [R, count]."""

  def take(left: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    token = jnp.argmax(left, axis=-1)
    rest = jnp.where(jnp.arange(left.shape[-1]) == token[:, None], -jnp.inf, left)
    return by_vocabulary(rest), (token, left.max(-1))

  _, (tokens, peaks) = jax.lax.scan(take, logits, length=count)  # `top_k` would gather them.
  return tokens.T, jnp.exp(peaks - jax.nn.logsumexp(logits, axis=-1)).T


def _top_k(logits: jax.Array, k: int) -> jax.Array:
  if _vocabulary_shards(logits) > 1:  # `top_k` would gather them.
    return _likeliest(jax.nn.softmax(logits), jnp.ones_like(logits), k)
  return logits >= jax.lax.top_k(logits, k)[0][:, -1:]


def _likeliest(probs: jax.Array, worth: jax.Array, wanted: float) -> jax.Array:
  """Marks the fewest likeliest tokens that are together worth `wanted`.

  It finds the cut bit by bit: floats above 0 order as their bits do.
  """
  bits = jax.lax.bitcast_convert_type(probs, jnp.int32)

  def try_bit(i: jax.Array, cut: jax.Array) -> jax.Array:
    higher = cut | (1 << (29 - i))
    kept = jnp.sum(worth, axis=-1, where=bits >= higher, keepdims=True)
    return jnp.where(kept >= wanted, higher, cut)

  return bits >= jax.lax.fori_loop(0, 30, try_bit, jnp.zeros_like(bits[:, :1]))


def draw(probs: jax.Array, uniforms: jax.Array) -> jax.Array:
  """Draws a token for each row of `probs` [R, vocab], given `uniforms` [R, 2].

  It picks a block of the vocabulary, then a token in it. Short running sums are quick, and rare
  tokens do not vanish in their rounding.
  """
  # Each device gets whole blocks. Empty ones at the end change no draw.
  padded = jnp.pad(probs, [(0, 0), (0, -probs.shape[-1] % (_BLOCK * _vocabulary_shards(probs)))])
  blocks = by_vocabulary(by_vocabulary(padded).reshape(len(probs), -1, _BLOCK))
  masses = meshes.constrain(meshes.mesh_of(probs), blocks.sum(-1), meshes.ROWS)
  block = _inverse_cdf(masses, uniforms[:, :1])
  return block * _BLOCK + _inverse_cdf(pick(blocks, block), uniforms[:, 1:])


def pick(x: jax.Array, index: jax.Array) -> jax.Array:
  """Returns x[r, index[r]] for each row r, leaving the second axis on its devices."""
  index = index.reshape(-1, *[1] * (x.ndim - 1))
  if _vocabulary_shards(x) == 1:
    return jnp.take_along_axis(x, index, axis=1)[:, 0]
  return jnp.where(jax.lax.broadcasted_iota(index.dtype, x.shape, 1) == index, x, 0).sum(1)


def by_vocabulary(x: jax.Array) -> jax.Array:
  """Keeps [R, vocab, ...] cut by rows and along the tensor axis."""
  return meshes.constrain(meshes.mesh_of(x), x, meshes.ROWS, "tensor")


def _vocabulary_shards(x: jax.Array) -> int:
  return meshes.mesh_of(x).shape["tensor"]


def _inverse_cdf(mass: jax.Array, uniform: jax.Array) -> jax.Array:
  running = jnp.cumsum(mass, axis=-1)
  # A parallel sum can step up at an entry of no mass, which must still never be drawn.
  running = jnp.where(mass > 0, running, -1)
  return jnp.argmax(running >= uniform * running.max(-1, keepdims=True), axis=-1)
