"""From logits to a token: temperature, top-k, top-p and the draw, none of them with a sort."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

# (logits [R, vocab], previous token [R], position in the response [R]) -> logits. Runs under `jit`.
LogitProcessor: TypeAlias = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

_BLOCK = 128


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
    processors: Applied in order, before the temperature.
    keep_hidden: Whether to return the final hidden states, which rebuild the distributions.
  """

  max_new_tokens: int
  temperature: float = 1.0
  top_k: int = 0
  top_p: float = 1.0
  stop_ids: tuple[int, ...] = ()
  stop_strings: tuple[str, ...] = ()
  processors: tuple[LogitProcessor, ...] = ()
  keep_hidden: bool = False

  @property
  def follows_policy(self) -> bool:
    """Whether tokens come from the model's whole distribution, which the learner assumes."""
    return self.temperature > 0 and not self.top_k and self.top_p == 1 and not self.processors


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
    least = jax.lax.top_k(logits, params.top_k)[0][:, -1:]
    logits = jnp.where(logits >= least, logits, -jnp.inf)
  if params.top_p < 1:
    logits = jnp.where(_nucleus(jax.nn.softmax(logits), params.top_p), logits, -jnp.inf)
  return jax.nn.log_softmax(logits)


def _nucleus(probs: jax.Array, top_p: float) -> jax.Array:
  """Finds the highest cut that keeps `top_p`, bit by bit: floats above 0 order as their bits do."""
  bits = jax.lax.bitcast_convert_type(probs, jnp.int32)

  def try_bit(i: jax.Array, cut: jax.Array) -> jax.Array:
    higher = cut | (1 << (29 - i))
    kept = jnp.sum(probs, axis=-1, where=bits >= higher, keepdims=True)
    return jnp.where(kept >= top_p, higher, cut)

  return bits >= jax.lax.fori_loop(0, 30, try_bit, jnp.zeros_like(bits[:, :1]))


def draw(probs: jax.Array, uniforms: jax.Array) -> jax.Array:
  """Draws a token for each row of `probs` [R, vocab], given `uniforms` [R, 2].

  It picks a block of the vocabulary, then a token in it. Short running sums are quick, and rare
  tokens do not vanish in their rounding.
  """
  padded = jnp.pad(probs, [(0, 0), (0, -probs.shape[-1] % _BLOCK)])
  blocks = padded.reshape(len(probs), -1, _BLOCK)
  block = _inverse_cdf(blocks.sum(-1), uniforms[:, :1])
  inside = jnp.take_along_axis(blocks, block[:, None, None], axis=1)[:, 0]
  return block * _BLOCK + _inverse_cdf(inside, uniforms[:, 1:])


def _inverse_cdf(mass: jax.Array, uniform: jax.Array) -> jax.Array:
  running = jnp.cumsum(mass, axis=-1)
  # A parallel sum can step up at an entry of no mass, which must still never be drawn.
  running = jnp.where(mass > 0, running, -1)
  return jnp.argmax(running >= uniform * running.max(-1, keepdims=True), axis=-1)
