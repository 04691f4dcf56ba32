"""Adds tokens to a model: to its tokenizer, and rows for them to its embedding and its head."""

import copy
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from rl_lm.errors import UserError
from rl_lm.mesh import abstract_weights
from rl_lm.model.card import ModelCard
from rl_lm.model.tokenizer import Tokenizer
from rl_lm.model.weights import load_weights
from rl_lm.types import PyTree

_TABLES = ("embed", "lm_head")
_ROW_MULTIPLE = 64  # Or the tensor axis could not share the rows out.
_SPREAD = 0.1


def with_tokens(card: ModelCard, tokens: Sequence[str]) -> ModelCard:
  """Describes the model with those of `tokens` that it lacks. They are decoded, as words are."""
  import tokenizers

  if not isinstance(tokens, list | tuple) or not all(isinstance(t, str) and t for t in tokens):
    raise UserError(f"model.new_tokens gave {tokens!r:.80}. Return a list of non-empty strings.")
  known = card.tokenizer.backend.get_vocab()
  if not (new := [token for token in dict.fromkeys(tokens) if token not in known]):
    return card
  if card.vision:
    raise UserError("model.new_tokens cannot grow a vision-language model. Name a model of text.")
  if card.lora.rank:
    raise UserError(
      f"model.new_tokens adds {len(new)} tokens, which could learn nothing, as LoRA freezes the "
      "embeddings. Set model.lora.rank to 0, or name a model that has been trained with them."
    )
  backend = copy.deepcopy(card.tokenizer.backend)
  backend.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in new])
  size, needed = card.arch.vocab_size, max(backend.convert_tokens_to_ids(new)) + 1
  config = {
    **card.config,
    "vocab_size": size if needed <= size else needed + -needed % _ROW_MULTIPLE,
  }
  tokenizer = Tokenizer(backend, card.tokenizer.stop_ids)
  return dataclasses.replace(card, config=config, tokenizer=tokenizer)


def load_grown(name: str | Path, abstract: PyTree, tokenizer: Tokenizer, key: jax.Array) -> PyTree:
  """Like `load_weights`, for a model to which `with_tokens` has given this tokenizer.

  A new row starts near the mean of the old ones, so its token is about as unlikely as an average
  one, and the model's predictions hardly change. A little noise tells the new tokens apart.
  """
  card, tables = ModelCard.load(name), [table for table in _TABLES if table in abstract]
  old_ids = set(card.tokenizer.backend.get_vocab().values())
  if not (new_ids := set(tokenizer.backend.get_vocab().values()) - old_ids):
    return load_weights(name, abstract)
  old_size, grown = card.arch.vocab_size, abstract["embed"]["embedding"]
  rows = np.arange(grown.shape[0])[:, None]
  # Some models have spare rows, which new tokens take first.
  is_token, is_new = np.isin(rows, list(old_ids)), np.isin(rows, list(new_ids)) | (rows >= old_size)

  def grow(table: jax.Array, key: jax.Array) -> jax.Array:
    table = jnp.pad(table, ((0, len(rows) - old_size), (0, 0)))
    mean, spread = (of(table, 0, where=is_token & ~is_new) for of in (jnp.mean, jnp.std))
    return jnp.where(is_new, mean + _SPREAD * spread * jax.random.normal(key, table.shape), table)

  stored = {t: {"embedding": jax.ShapeDtypeStruct((old_size, grown.shape[1]), "f")} for t in tables}
  params = load_weights(name, abstract | abstract_weights(grown.sharding.mesh, stored))
  program = jax.jit(grow, out_shardings=grown.sharding)
  for table, own in zip(tables, jax.random.split(key, len(tables)), strict=True):
    params[table]["embedding"] = program(params[table]["embedding"], own)
  return params
