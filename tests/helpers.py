"""Small models and episodes for the tests."""

import dataclasses
import functools
import importlib
import importlib.util
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rl_lm.extras import package_folder
from rl_lm.mesh import make_mesh
from rl_lm.model import lora
from rl_lm.model.architecture import read_architecture
from rl_lm.model.attention import plain_attention
from rl_lm.model.card import ModelCard
from rl_lm.model.decoder import Decoder
from rl_lm.training.run import Run
from rl_lm.types import Episode, Example, Layout, Score

# With these keys, `tiny_decoder` is a mixture of experts.
EXPERTS = {
  "model_type": "qwen3_moe",
  "architectures": ["Qwen3MoeForCausalLM"],
  "num_experts": 8,
  "num_experts_per_tok": 2,
  "moe_intermediate_size": 24,
  "norm_topk_prob": True,
}


def needs_extra(module):
  """Skips a user's test if the module is missing. It is not imported."""
  if not package_folder(module) and not os.environ.get("CI"):
    pytest.skip(f"{module} is not installed")


def needs_program(name):
  """Does the same for a program on the PATH."""
  if not shutil.which(name) and not os.environ.get("CI"):
    pytest.skip(f"{name} is not installed")


def oracle(name="torch"):
  """Returns PyTorch, or another library to compare with. A user without it skips; CI may not."""
  return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)


@functools.cache
def tiny_card():
  return ModelCard.from_scratch(layers=2, width=32, heads=4)


def tiny_decoder(dtype=jnp.float32, remat=False, lora_rank=0, **config):
  arch = read_architecture({**tiny_card().config, "num_key_value_heads": 2, **config})
  adapters = lora.choose_lora(arch.projections, lora_rank, 2.0 * lora_rank, ())
  return Decoder(dataclasses.replace(arch, lora=adapters), dtype, remat)


def random_params(decoder, seed=0):
  """Weights in which no norm is 1, and no bias or adapter 0, so that a mix-up shows."""
  random, adapters = np.random.default_rng(seed), decoder.arch.lora
  params = jax.tree.map_with_path(
    lambda path, leaf: np.float32(random.normal(path[-1].key == "scale", 0.15, leaf.shape)),
    decoder.abstract_params(),
  )
  for name in adapters.targets:
    params["layers"][name]["scale"][:] = adapters.alpha / adapters.rank
  return params


def tiny_run(decoder=None, mesh=(1, 1, 1), **options):
  run = Run(decoder or tiny_decoder(), tiny_card().tokenizer, make_mesh(*mesh), **options)
  shardings = jax.tree.map(lambda leaf: leaf.sharding, run.abstract_params)
  run.params["policy"] = jax.device_put(random_params(run.decoder), shardings)
  return run


def episode(context, tokens, reward=0.0, **columns):
  tokens = np.asarray(tokens, np.int32)
  return Episode(
    Example("test:1", "prompt"),
    tuple(map(int, context)),
    tokens,
    chosen=np.ones(len(tokens), bool),
    turns=np.zeros(len(tokens), np.int32),
    score=Score(reward),
    columns={name: np.full(len(tokens), value, np.float32) for name, value in columns.items()},
  )


@functools.partial(jax.jit, static_argnums=0)
def plain_logits(decoder, params, ids):
  """One sequence by itself: no packing, sharing, cache, blocks or chunks. Shape [len, vocab]."""
  positions = jnp.arange(len(ids))[None]
  attend = plain_attention(Layout(0 * positions, 0 * positions, positions))
  hidden = decoder.forward(params, ids[None], positions, attend).hidden[0]
  return hidden.astype(jnp.float32) @ decoder.head(params).astype(jnp.float32).T


def plain_logprobs(decoder, params, context, tokens, temperature=1.0):
  """The distribution before each response token, shape [T, vocab]."""
  ids = np.array([*context, *tokens], np.int32)
  padded = np.pad(ids, (0, -len(ids) % 64))  # Few shapes; what follows a token cannot affect it.
  logits = plain_logits(decoder, params, padded)[len(context) - 1 : len(ids) - 1]
  return jax.nn.log_softmax(logits / temperature)


def picked(logprobs, tokens):
  return logprobs[np.arange(len(tokens)), np.asarray(tokens)]


def relative_error(tree, expected):
  a, b = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (tree, expected))
  return np.linalg.norm(a - b) / np.linalg.norm(b)
