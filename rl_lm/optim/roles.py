"""Tells the kernels, tables and vectors of a parameter tree apart, by name and shape."""

import dataclasses
import enum
import math
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rl_lm.types import PyTree

_Shape = tuple[int, ...]

_VECTOR = re.compile(r"(.*_)?(bias|biases|scale)|gamma|beta|offset")
_NORM = re.compile(r".*norm(_?\d+)?|ln(_\w+|\d+)?")
_TABLE = re.compile(r".*embed.*|emb|wte|wpe|(.*_)?head(_?\d+)?|logits(_dense)?|classifier")
_CONVOLUTION = re.compile(r"conv(transpose|\dd)?(_?\d+)?")


class Role(enum.Enum):
  """What a parameter is for."""

  KERNEL = "a projection, [in, out], or a stack of them by layer, expert or both"
  TABLE = "an embedding or an output head"
  VECTOR = "a bias or a norm's scale, or a stack of them"
  OTHER = "a scalar, a convolution, integers, or more axes than we can read"


@dataclasses.dataclass(frozen=True)
class Parameter:
  """One leaf of a tree, read as [*layers, *inputs, *outputs].

  Attributes:
    name: Its key path, joined by slashes.
    shape: Its shape.
    role: What it is for.
    input_axes: How many axes make up the input. Flax's attention gives the heads their own axis.
    output_axes: How many make up the output.
  """

  name: str
  shape: _Shape
  role: Role
  input_axes: int = 1
  output_axes: int = 1

  @property
  def matrix_shape(self) -> _Shape:
    """Its shape as [*layers, in, out]."""
    start, split = -self.input_axes - self.output_axes, -self.output_axes
    return (*self.shape[:start], math.prod(self.shape[start:split]), math.prod(self.shape[split:]))


def path_name(path: tuple[Any, ...]) -> str:
  """Returns a key path as text, such as `layers/q_proj/kernel`."""
  if path and path[-1] == jax.tree_util.GetAttrKey("value"):  # Flax's boxes round an array.
    path = path[:-1]
  return jax.tree_util.keystr(path, simple=True, separator="/")


def describe(params: PyTree) -> PyTree:
  """Returns the tree with a `Parameter` in place of each array. Reads no values."""
  shapes = {path_name(path): np.shape(x) for path, x in jax.tree.leaves_with_path(params)}

  def describe_leaf(path: tuple[Any, ...], leaf: Any) -> Parameter:
    name, shape = path_name(path), np.shape(leaf)
    if not shape or 0 in shape or not jnp.issubdtype(leaf.dtype, jnp.floating):
      return Parameter(name, shape, Role.OTHER)
    if axes := _attention_axes(name, shapes):
      return Parameter(name, shape, Role.KERNEL, *axes)
    return Parameter(name, shape, _role(name, shapes))

  return jax.tree.map_with_path(describe_leaf, params)


def _role(name: str, shapes: Mapping[str, _Shape]) -> Role:
  shape = shapes[name]
  *_, module, leaf = ["", *re.split(r"[/.]", name.lower())]
  in_norm = leaf != "kernel" and (_NORM.fullmatch(module) or _NORM.fullmatch(leaf))
  # Haiku's names. Unless it fits a stacked `w`, a 2-D `b` is just somebody's second matrix.
  partner = shapes.get(name[:-1] + "w", ()) if leaf == "b" else ()
  stacked_bias = partner[:-2] + partner[-1:] == shape
  if len(shape) == 1 or _VECTOR.fullmatch(leaf) or in_norm or stacked_bias:
    return Role.VECTOR
  if _TABLE.fullmatch(module) or _TABLE.fullmatch(leaf):
    return Role.TABLE
  stacked_experts = len(shape) == 4 and "experts" in re.split(r"[/.]", name.lower())
  if (len(shape) > 3 and not stacked_experts) or (
    len(shape) == 3 and _CONVOLUTION.fullmatch(module)
  ):
    return Role.OTHER
  return Role.KERNEL


def _attention_axes(name: str, shapes: Mapping[str, _Shape]) -> tuple[int, int] | None:
  """Recognises Flax's attention: [D, heads, d] going in and [heads, d, D] coming out."""
  match = re.fullmatch(r"(.*/|)(query|key|value|out)/kernel", name)
  if not match:
    return None
  value, out = (shapes.get(f"{match[1]}{part}/kernel", ()) for part in ("value", "out"))
  if len(out) < 3 or value[-2:] != out[-3:-1]:
    return None
  return (2, 1) if match[2] == "out" else (1, 2)
