"""A residual-quantised autoencoder: it turns each of N vectors into L codes, coarse to fine.

An MLP encodes a vector as z. Level k takes the entry of its codebook that is nearest to what the
levels before it have left of z, and an MLP decodes the sum of those entries.
"""

import dataclasses
import functools
import math
import warnings
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike
from scipy.cluster.vq import kmeans2

from rl_lm.errors import UserError
from rl_lm.types import Array, PyTree

_COMMITMENT = 0.25
_TEMPERATURE = 0.1
_KMEANS_POINTS = 20_000
_CODING_BATCH = 8192


@dataclasses.dataclass(frozen=True)
class RqVae:
  """The model's sizes, and how it is trained.

  Attributes:
    levels: How many codes a vector gets.
    codes: The entries of each level's codebook.
    hidden: The width of both MLPs.
    latent: The width of z.
    ema_decay: Entries are moving averages of their residuals. With 0 the optimizer trains them.
    reset_after: An entry that is unused for this many batches running moves. 0 is never.
    diversity: The weight of the loss that evens out the use of the entries.
    contrastive: The weight of the loss that draws given pairs together.
  """

  levels: int = 4
  codes: int = 256
  hidden: int = 256
  latent: int = 32
  steps: int = 1000
  batch_size: int = 256
  learning_rate: float = 1e-3
  ema_decay: float = 0.99
  reset_after: int = 20
  diversity: float = 0.0
  contrastive: float = 0.0

  def __post_init__(self) -> None:
    for name in (field.name for field in dataclasses.fields(RqVae)):
      least = {"levels": 2, "codes": 2, "hidden": 1, "latent": 1, "batch_size": 2}.get(name, 0)
      below = {"levels": 27, "ema_decay": 1}.get(name, math.inf)  # A level is named by a letter.
      if not least <= (value := getattr(self, name)) < below:
        limit = "finite" if below == math.inf else f"below {below}"
        raise UserError(
          f"semantic_ids.{name} is {value}, but must be at least {least} and {limit}."
        )


class Quantised(NamedTuple):
  """Each level's codes [L, B], the residuals that it was given [L, B, D], and its entries."""

  codes: jax.Array
  residuals: jax.Array
  entries: jax.Array


class Codebook(NamedTuple):
  """Entries [C, D], their moving counts [C], and for how many batches each has been unused."""

  entries: jax.Array
  counts: jax.Array
  idle: jax.Array


def squared_distances(points: jax.Array, entries: jax.Array) -> jax.Array:
  """Returns shape [B, C] for points [B, D] and entries [C, D]."""
  products = jnp.matmul(points, entries.T, precision="highest")
  return jnp.sum(points**2, 1, keepdims=True) - 2 * products + jnp.sum(entries**2, 1)


def quantise(latents: jax.Array, codebooks: jax.Array) -> Quantised:
  """Codes latents [B, D] with codebooks [L, C, D]. Ties go to the lowest index."""

  def level(residual: jax.Array, book: jax.Array) -> tuple[jax.Array, Quantised]:
    codes = squared_distances(residual, book).argmin(1)
    return residual - jax.lax.stop_gradient(book[codes]), Quantised(codes, residual, book[codes])

  return jax.lax.scan(level, latents, codebooks)[1]


def quantisation_losses(found: Quantised) -> tuple[jax.Array, jax.Array]:
  """Returns the batch mean of sum_k |r_k - q_k|^2 twice: to train the entries, and the encoder."""
  stop = jax.lax.stop_gradient
  gaps = stop(found.residuals) - found.entries, found.residuals - stop(found.entries)
  codebook, commitment = (jnp.sum(gap**2, (0, 2)).mean() for gap in gaps)
  return codebook, commitment


def diversity_loss(residuals: jax.Array, entries: jax.Array) -> jax.Array:
  """Returns one level's C sum_j p_j^2, where p is the batch's mean soft choice of an entry."""
  use = jax.nn.softmax(-squared_distances(residuals, entries) / _TEMPERATURE).mean(0)
  return len(entries) * jnp.sum(use**2)


def contrastive_loss(anchors: jax.Array, positives: jax.Array) -> jax.Array:
  """Returns InfoNCE on cosines, for which the other rows' positives are the negatives."""
  a, b = (x * jax.lax.rsqrt(jnp.sum(x**2, 1, keepdims=True) + 1e-12) for x in (anchors, positives))
  return -jnp.diag(jax.nn.log_softmax(a @ b.T / _TEMPERATURE)).mean()


def moving_average(
  book: Codebook, codes: jax.Array, residuals: jax.Array, decay: float
) -> Codebook:
  """Sets each entry to M / N, the moving sum of its residuals over their moving count."""
  given = jax.nn.one_hot(codes, len(book.entries))
  counts = decay * book.counts + (1 - decay) * given.sum(0)
  sums = decay * book.counts[:, None] * book.entries + (1 - decay) * given.T @ residuals
  # The count of an entry that is never used would end as 0.
  entries = jnp.where(given.any(0)[:, None], sums / counts[:, None], book.entries)
  return book._replace(entries=entries, counts=counts)


def reset_dead(book: Codebook, codes: jax.Array, residuals: jax.Array, after: int) -> Codebook:
  """Moves the entries that have been idle for `after` batches to the worst-quantised residuals."""
  idle = (book.idle + 1).at[codes].set(0)
  turn = jnp.cumsum(idle >= after) - 1
  dead = (idle >= after) & (turn < len(residuals))  # Each takes a residual of its own.
  worst = jnp.argsort(-jnp.sum((residuals - book.entries[codes]) ** 2, 1))
  entries = jnp.where(dead[:, None], residuals[worst[turn]], book.entries)
  return Codebook(entries, jnp.where(dead, 1, book.counts), jnp.where(dead, 0, idle))


def learn_codes(
  vectors: np.ndarray, model: RqVae, seed: tuple[int, ...], pairs: ArrayLike = ()
) -> tuple[np.ndarray, float]:
  """Trains on vectors [N, E]. Returns their codes [N, L], and the share of variance that is lost.

  `pairs` [P, 2] are places of vectors that belong together, for the contrastive loss.
  """
  pairs = np.array(pairs, int).reshape(-1, 2)
  if model.contrastive and not len(pairs):
    raise ValueError("contrastive needs pairs of items that were chosen together.")
  random, centred = np.random.default_rng(seed), vectors - vectors.mean(0)
  # With a mean square of 1, the weights and temperatures suit any embedder.
  data = (centred / (np.sqrt(np.sum(centred**2, 1).mean()) or 1)).astype(np.float32)
  params = _initial(model, jax.random.key(random.integers(2**31)), data[:1])
  sample = data[random.permutation(len(data))[:_KMEANS_POINTS]]
  params["codebooks"] = _k_means(np.asarray(_encode(model, params, sample)), model, random)
  shape = model.levels, model.codes
  state = params, _optimizer(model).init(params), np.ones(shape, "f"), np.zeros(shape, "i")
  for _ in range(model.steps):
    batch = random.choice(len(data), min(model.batch_size, len(data)), replace=False)
    together = random.choice(pairs, len(batch) if model.contrastive else 0)
    state = _step(model, *state, data[batch], data[together])
  starts = range(0, len(data), _CODING_BATCH)
  coded = [_code(model, state[0], data[start : start + _CODING_BATCH]) for start in starts]
  codes, errors = (np.concatenate(parts) for parts in zip(*coded, strict=True))
  if not np.isfinite(errors).all():
    raise ValueError(f"learning_rate is {model.learning_rate}, and training diverged. Lower it.")
  return codes, float(errors.mean())


def _mlp(model: RqVae, outputs: int) -> nn.Module:
  return nn.Sequential([nn.Dense(model.hidden), nn.silu, nn.Dense(outputs)])


def _optimizer(model: RqVae) -> optax.GradientTransformation:
  return optax.adam(optax.cosine_decay_schedule(model.learning_rate, max(model.steps, 1)))


_jit = functools.partial(jax.jit, static_argnums=0)


@_jit
def _initial(model: RqVae, key: jax.Array, data: Array) -> PyTree:
  first, second = jax.random.split(key)
  return {
    "encoder": _mlp(model, model.latent).init(first, data),
    "decoder": _mlp(model, data.shape[1]).init(second, jnp.zeros((1, model.latent))),
  }


@_jit
def _encode(model: RqVae, params: PyTree, data: Array) -> PyTree:
  return _mlp(model, model.latent).apply(params["encoder"], data)


def _k_means(residuals: np.ndarray, model: RqVae, random: np.random.Generator) -> np.ndarray:
  books = []
  for _ in range(model.levels):
    start = residuals[np.resize(random.permutation(len(residuals)), model.codes)]
    with warnings.catch_warnings(action="ignore"):  # Of empty clusters, which `reset_dead` moves.
      book, codes = kmeans2(residuals, start, minit="matrix")
    books.append(book)
    residuals = residuals - book[codes]
  return np.stack(books)


def _autoencode(model: RqVae, params: PyTree, data: Array) -> tuple[Quantised, jax.Array]:
  latents = _encode(model, params, data)
  found = quantise(latents, params["codebooks"])
  passed = latents + jax.lax.stop_gradient(found.entries.sum(0) - latents)
  decoded: PyTree = _mlp(model, data.shape[1]).apply(params["decoder"], passed)
  return found, jnp.sum((decoded - data) ** 2, 1)


@_jit
def _code(model: RqVae, params: PyTree, data: Array) -> tuple[jax.Array, jax.Array]:
  found, errors = _autoencode(model, params, data)
  return found.codes.T, errors


def _loss(params: PyTree, model: RqVae, data: Array, pairs: Array) -> tuple[jax.Array, Quantised]:
  found, errors = _autoencode(model, params, data)
  codebook, commitment = quantisation_losses(found)
  loss = errors.mean() + codebook + _COMMITMENT * commitment
  if model.diversity:
    loss += model.diversity * jax.vmap(diversity_loss)(found.residuals, params["codebooks"]).sum()
  if model.contrastive:
    latents = _encode(model, params, pairs)
    loss += model.contrastive * contrastive_loss(latents[:, 0], latents[:, 1])
  return loss, found


@_jit
def _step(
  model: RqVae, params: PyTree, state: PyTree, counts: Array, idle: Array, data: Array, pairs: Array
) -> tuple[PyTree, PyTree, PyTree, PyTree]:
  gradient, found = jax.grad(_loss, has_aux=True)(params, model, data, pairs)
  updates, state = _optimizer(model).update(gradient, state)
  trained: PyTree = optax.apply_updates(params, updates)
  entries = (params if model.ema_decay else trained)["codebooks"]
  books = Codebook(entries, jnp.asarray(counts), jnp.asarray(idle))
  codes, residuals, _ = found
  if model.ema_decay:
    books = jax.vmap(moving_average, (0, 0, 0, None))(books, codes, residuals, model.ema_decay)
  if model.reset_after:
    books = jax.vmap(reset_dead, (0, 0, 0, None))(books, codes, residuals, model.reset_after)
  return trained | {"codebooks": books.entries}, state, books.counts, books.idle
