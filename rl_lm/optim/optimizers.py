"""The named optimizers: AdamW, Muon, and ISO round either."""

import jax
import jax.numpy as jnp
import optax
from optax.contrib import MuonDimensionNumbers

from rl_lm.optim.iso import Frames, isospectral
from rl_lm.optim.roles import Parameter, Role, describe
from rl_lm.types import PyTree

OPTIMIZERS = ("adamw", "muon", "iso_adamw", "iso_muon")


class BoundedOptimizer(optax.GradientTransformationExtraArgs):
  """One whose step is bounded by its rate, so that a moderate gradient cannot give NaN."""


def make_optimizer(
  name: str,
  learning_rate: optax.ScalarOrSchedule,
  *,
  b1: float = 0.9,
  b2: float = 0.999,
  eps: float = 1e-8,
  weight_decay: float = 0.0,
  max_grad_norm: float = 0.0,
) -> BoundedOptimizer:
  """Returns clipping, then Adam's or Muon's direction, then weight decay, then the rate.

  Muon takes each layer's kernel, or under ISO each frame, on its own, with optax's momentum and
  scaling. Embeddings, heads, norms and biases always get AdamW.

  Args:
    name: One of `OPTIMIZERS`.
    learning_rate: A number or a schedule.
    b1: Decay of Adam's first moment.
    b2: Decay of Adam's second moment.
    eps: Added to Adam's denominator.
    weight_decay: Decoupled, and scaled by the rate. Skips norms, biases and ISO's frames.
    max_grad_norm: Limit on the global norm, or 0 for none. Under ISO the norm is that of the frame
      gradients and the dense leaves.
  """
  if name not in OPTIMIZERS:
    raise ValueError(f"Unknown optimizer {name!r}. Choose from {', '.join(OPTIMIZERS)}.")
  amounts = {"eps": eps, "weight_decay": weight_decay, "max_grad_norm": max_grad_norm}
  if isinstance(learning_rate, int | float):
    amounts["learning_rate"] = learning_rate
  for option, value in amounts.items():
    if not value >= 0:
      raise ValueError(f"{option} must be at least 0, got {value}.")
  if not (0 <= b1 < 1 and 0 <= b2 < 1):
    raise ValueError(f"b1 and b2 must be at least 0 and below 1, got {b1} and {b2}.")

  direction = optax.scale_by_adam(b1, b2, eps)
  if name.endswith("muon"):
    # Rate -1 gives the bare direction. Its own fallback is Nesterov Adam, so we route round it.
    muon = optax.contrib.muon(-1.0, muon_weight_dimension_numbers=_muon_axes)
    direction = optax.partition({"muon": muon, "adam": direction}, _muon_or_adam)
  optimizer = optax.chain(
    _clip(max_grad_norm) if max_grad_norm else optax.identity(),
    direction,
    optax.add_decayed_weights(weight_decay, _decays) if weight_decay else optax.identity(),
    optax.scale_by_learning_rate(learning_rate),
  )
  return BoundedOptimizer(*(isospectral(optimizer) if name.startswith("iso_") else optimizer))


def _clip(max_norm: float) -> optax.GradientTransformation:
  """`optax.clip_by_global_norm` as a single factor, for which XLA keeps no second gradient."""

  def clip(grads: PyTree, params: PyTree) -> PyTree:
    factor = jnp.minimum(max_norm / optax.tree.norm(grads), 1)
    return jax.tree.map(lambda g: g * factor.astype(g.dtype), grads)

  return optax.stateless(clip)


def _is_frames(node: object) -> bool:
  return isinstance(node, Frames)


def _decays(params: PyTree) -> PyTree:
  """Marks what weight decay applies to. The retraction would undo it on a frame."""

  def decays(about: Parameter | Frames) -> bool:
    return isinstance(about, Parameter) and len(about.shape) > 1 and about.role is not Role.VECTOR

  return jax.tree.map(decays, describe(params), is_leaf=_is_frames)


def _muon_or_adam(params: PyTree) -> PyTree:
  def label(about: Parameter | Frames) -> str:
    return "muon" if isinstance(about, Frames) or about.role is Role.KERNEL else "adam"

  return jax.tree.map(label, describe(params), is_leaf=_is_frames)


def _muon_axes(kernels: PyTree) -> PyTree:
  """Names the input and output axes, so that Muon treats the leading ones as a batch."""

  def axes(about: Parameter) -> MuonDimensionNumbers:
    split = -about.output_axes
    return MuonDimensionNumbers(range(split - about.input_axes, split), range(split, 0))

  return jax.tree.map(axes, describe(kernels))
