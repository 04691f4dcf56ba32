"""Low-rank adapters, which lie in the weights' tree beside the kernels that they adapt.

An adapted projection multiplies by kernel + scale * lora_a @ lora_b (Hu et al., arXiv 2106.09685).
The scale, alpha / rank, is a frozen leaf, so a tree is enough to merge or export it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from rl_lm.errors import UserError, suggest
from rl_lm.model.tensor_names import GPT2_MODULES, PROJECTORS
from rl_lm.types import PyTree

ADAPTERS = ("lora_a", "lora_b")


@dataclasses.dataclass(frozen=True)
class Lora:
  """Which projections have adapters, and of what rank. By default, none."""

  rank: int = 0
  alpha: float = 0.0
  targets: tuple[str, ...] = ()


def choose_lora(
  projections: Sequence[str], rank: int, alpha: float, targets: Sequence[str]
) -> Lora:
  """Reads the `model.lora` keys for a model that has these projections."""
  if not rank:
    if targets:
      raise UserError("model.lora.targets does nothing while model.lora.rank is 0. Set it.")
    return Lora()
  for name in targets:
    if name not in projections:
      raise UserError(
        f"model.lora.targets names {name!r}, which is not a projection that this model can adapt. "
        f"{suggest(name, projections)}"
      )
  return Lora(rank, float(alpha), tuple(p for p in projections if p in targets or not targets))


def initial_a(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
  """Uniform within 1 / sqrt(inputs), as in PEFT, so that its learning rates carry over."""
  return jax.random.uniform(key, shape, jnp.float32, -1, 1) * shape[0] ** -0.5


def peft_config(
  lora: Lora, base: str | None, gpt2: bool = False, vision: bool = False
) -> dict[str, Any]:
  """Returns the `adapter_config.json` of adapters on the model `base`."""
  config = {
    "peft_type": "LORA",
    "task_type": "CAUSAL_LM",
    "base_model_name_or_path": base,
    "r": lora.rank,
    "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
    "target_modules": list(lora.targets),
    "lora_dropout": 0.0,
    "bias": "none",
    "inference_mode": True,
  }
  if gpt2:
    config |= {"target_modules": [GPT2_MODULES[t] for t in lora.targets], "fan_in_fan_out": True}
  if vision:  # Its image encoder has projections of the same names.
    config["target_modules"] = rf".*text_model.*\.({'|'.join(lora.targets)})"
  return config


def split(params: PyTree) -> tuple[PyTree, PyTree]:
  """Returns the weights that are trained, and the frozen ones. Without adapters, none is frozen."""
  leaves = flatten_dict(params)
  adapters = {path: leaf for path, leaf in leaves.items() if path[-1] in ADAPTERS}
  if not adapters:
    return params, {}
  trained = adapters | {path: leaf for path, leaf in leaves.items() if path[0] in PROJECTORS}
  frozen = {path: leaf for path, leaf in leaves.items() if path not in trained}
  return unflatten_dict(trained), unflatten_dict(frozen)


def detach(params: PyTree) -> tuple[PyTree, PyTree]:
  """Returns the adapters with their scales, and the base model's own weights."""
  leaves = flatten_dict(params)
  added = {
    path: leaf
    for path, leaf in leaves.items()
    if path[-1] in (*ADAPTERS, "scale") and (*path[:-1], "lora_a") in leaves
  }
  base = {path: leaf for path, leaf in leaves.items() if path not in added}
  return unflatten_dict(added), unflatten_dict(base)


def join(trained: PyTree, frozen: PyTree) -> PyTree:
  """The inverse of `split`, and of `detach`."""
  return unflatten_dict(flatten_dict(frozen) | flatten_dict(trained))
