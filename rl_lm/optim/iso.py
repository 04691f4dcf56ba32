"""ISO: trains the singular vectors of each weight matrix and keeps its singular values.

Zhu et al., "ISO: An RLVR-Native Optimization Stack", arXiv 2607.19331. See docs/iso.md.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from rl_lm.optim import roles
from rl_lm.optim.batching import in_batches, map_matrices
from rl_lm.optim.retraction import Report, matmul, retract
from rl_lm.optim.spreading import matrix_shardings
from rl_lm.optim.svd import quick_svd
from rl_lm.types import PyTree


class Frames(NamedTuple):
  """What the inner optimizer sees in place of a kernel W = u diag(spectrum) v^T.

  Attributes:
    u: Shape [*layers, in, q], with q = min(in, out).
    v: Shape [*layers, out, q].
  """

  u: jax.Array
  v: jax.Array


class IsoState(NamedTuple):
  """The state of `isospectral`. Its trees mirror the parameters, with None at dense leaves.

  Attributes:
    frames: The current `Frames`.
    spectrum: The singular values at `init`, shape [*layers, q].
    residual: What rounding left of the first weights, W0 - u0 diag(spectrum) v0^T.
    inner: The inner optimizer's state.
    drift: The last step's largest estimated error in a singular value, relative to the top one.
    iterations: The last step's mean count of Newton-Schulz iterations per frame.
    fallbacks: How many retractions have needed an SVD since `init`.
  """

  frames: PyTree
  spectrum: PyTree
  residual: PyTree
  inner: optax.OptState
  drift: jax.Array
  iterations: jax.Array
  fallbacks: jax.Array


def isospectral(
  inner: optax.GradientTransformation, *, select: Callable[[str, jax.Array], bool] | None = None
) -> optax.GradientTransformationExtraArgs:
  """Wraps an optimizer so that the selected matrices keep their singular values.

  `init` factors each of them as W = U S V^T + E. From the weight gradient G, a step is

    dU, dV = inner(G V S, G^T U S)
    U, V   = polar(U + dU), polar(V + dV)
    update = U S V^T + E - W

  with S and E fixed, so rounding never accumulates in W. Other leaves go through `inner` as they
  are. The update is final: put clipping and the learning rate in `inner`, and nothing after.

  >>> params = {"w": jnp.diag(jnp.array([2.0, 1.0]))}
  >>> optimizer = isospectral(optax.sgd(0.1))
  >>> grads = {"w": jnp.array([[1.0, 2.0], [-3.0, 4.0]])}
  >>> updates, state = optimizer.update(grads, optimizer.init(params), params)
  >>> w = optax.apply_updates(params, updates)["w"]
  >>> [round(float(s), 4) for s in jnp.linalg.svd(w, compute_uv=False)]
  [2.0, 1.0]

  Args:
    inner: Any optimizer. It sees the parameter tree with `Frames` in place of selected leaves.
    select: Says from a leaf's name (`layers/q_proj/kernel`) and shape whether to factor it. Leading
      axes count as layers. By default, every kernel but embeddings and output heads.

  Raises:
    ValueError: From `init`, if nothing is selected or a weight is narrower than float32; from
      `update`, if `params` is missing.
  """
  inner_with_args = optax.with_extra_args_support(inner)

  def init(params: PyTree) -> IsoState:
    _check_dtypes(params)
    tree: Any = jax.tree.structure(params)
    weights, shapes = tree.flatten_up_to(params), _selected_shapes(params, select)
    kernels = {i: (weights[i].reshape(shape),) for i, shape in enumerate(shapes) if shape}
    frames, spectrum, residual = map_matrices(_factor, kernels, matrix_shardings(params))
    residual = {i: x.reshape(weights[i].shape) for i, x in residual.items()}
    frames, spectrum, residual = (_tree_of(tree, part) for part in (frames, spectrum, residual))
    return IsoState(
      frames,
      spectrum,
      residual,
      inner.init(_with_frames(params, frames)),
      drift=jnp.zeros((), jnp.float32),
      iterations=jnp.zeros((), jnp.float32),
      fallbacks=jnp.zeros((), jnp.int32),
    )

  def update(
    updates: PyTree, state: IsoState, params: PyTree = None, **extra_args: Any
  ) -> tuple[PyTree, IsoState]:
    if params is None:
      raise ValueError("isospectral needs the weights: call update(grads, state, params).")
    tree: Any = jax.tree.structure(params)
    weights, grads, frames, spectrum, residual = map(
      tree.flatten_up_to, (params, updates, state.frames, state.spectrum, state.residual)
    )
    shapes = {i: (*f.u.shape[:-1], f.v.shape[-2]) for i, f in enumerate(frames) if f is not None}
    shardings = matrix_shardings(params)

    kernels = {i: (grads[i].reshape(shape), frames[i], spectrum[i]) for i, shape in shapes.items()}
    (frame_grads,) = map_matrices(_frame_gradients, kernels, shardings)
    steps, inner_state = inner_with_args.update(
      _tree_of(tree, frame_grads, grads),
      state.inner,
      _with_frames(params, state.frames),
      **extra_args,
    )

    steps = tree.flatten_up_to(steps)
    kernels = {
      i: (
        weights[i].reshape(shape),
        residual[i].reshape(shape),
        optax.apply_updates(frames[i], steps[i]),
        spectrum[i],
      )
      for i, shape in shapes.items()
    }
    changes, moved, reports = map_matrices(_move, kernels, shardings)
    changes = {i: x.reshape(weights[i].shape) for i, x in changes.items()}
    report = jax.tree.map(lambda *xs: jnp.vstack([x.reshape(-1, 2) for x in xs]), *reports.values())
    return _tree_of(tree, changes, steps), state._replace(
      frames=_tree_of(tree, moved),
      inner=inner_state,
      # A defect of e in a frame scales singular values by at most 1 + e / 2.
      drift=report.error.mean(axis=1).max().astype(jnp.float32),
      iterations=report.iterations.mean(dtype=jnp.float32),
      fallbacks=state.fallbacks + report.fallbacks.sum(dtype=jnp.int32),
    )

  return optax.GradientTransformationExtraArgs(init, update)


def _check_dtypes(params: PyTree) -> None:
  for path, leaf in jax.tree.leaves_with_path(params):
    dtype = jnp.result_type(leaf)
    if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32:
      raise ValueError(
        f"isospectral needs weights in float32 or wider, but {roles.path_name(path)!r} is {dtype}, "
        "which rounds small steps away. Keep float32 weights and cast them inside the model."
      )


def _selected_shapes(
  params: PyTree, select: Callable[[str, jax.Array], bool] | None
) -> list[tuple[int, ...] | None]:
  """Returns, for each leaf, its shape as [*layers, in, out], or None if it stays dense."""
  described = jax.tree.leaves(roles.describe(params))
  shapes = []
  for about, leaf in zip(described, jax.tree.leaves(params), strict=True):
    chosen = select(about.name, leaf) if select else about.role is roles.Role.KERNEL
    if chosen and len(about.shape) < 2:
      raise ValueError(f"select chose {about.name!r}, but shape {about.shape} is not a matrix.")
    shapes.append(about.matrix_shape if chosen else None)
  if not any(shapes):
    found = ", ".join(f"{about.name!r} {about.shape}" for about in described[:8])
    raise ValueError(
      f"isospectral selected no matrix among {len(described)} leaves ({found}). "
      "Pass select=lambda name, leaf: ... that is true for at least one."
    )
  return shapes


def _with_frames(params: PyTree, frames: PyTree) -> PyTree:
  return jax.tree.map(lambda w, f: w if f is None else f, params, frames)


def _tree_of(tree: Any, chosen: Mapping[int, PyTree], others: Sequence[PyTree] = ()) -> PyTree:
  """Fills a tree with the `chosen` leaves by number, and elsewhere with `others` or None."""
  others = others or [None] * tree.num_leaves
  return tree.unflatten(chosen.get(i, other) for i, other in enumerate(others))


def _rebuild(frames: Frames, spectrum: jax.Array) -> jax.Array:
  """Returns U S V^T. Here and below, every array has one leading axis of matrices."""
  u, v = frames
  scale = spectrum[:, None]
  # Scaling makes a copy, so it goes on the smaller frame.
  return matmul(u * scale, v.mT) if u.size < v.size else matmul(u, (v * scale).mT)


@jax.jit
def _factor(weight: jax.Array) -> tuple[Frames, jax.Array, jax.Array]:
  """Returns the frames, spectrum and residual."""
  u, spectrum, v = quick_svd(weight)
  return Frames(u, v), spectrum, weight - _rebuild(Frames(u, v), spectrum)


@jax.jit
def _frame_gradients(grad: jax.Array, frames: Frames, spectrum: jax.Array) -> tuple[Frames]:
  """Returns G V S and G^T U S, the gradients through W = U S V^T."""

  def for_one(g: jax.Array, u: jax.Array, v: jax.Array, sigma: jax.Array) -> tuple[Frames]:
    g = g.astype(u.dtype)
    return (Frames(matmul(g, v) * sigma[None], matmul(g.T, u) * sigma[None]),)

  return in_batches(for_one, grad, *frames, spectrum)


@jax.jit
def _move(
  weight: jax.Array, residual: jax.Array, stepped: Frames, spectrum: jax.Array
) -> tuple[jax.Array, Frames, Report]:
  """Retracts the frames. Returns the weight's update, them, and reports with u and v last."""
  (u, left), (v, right) = map(retract, stepped)
  update = (_rebuild(Frames(u, v), spectrum) - weight) + residual
  return update, Frames(u, v), jax.tree.map(lambda *pair: jnp.stack(pair, -1), left, right)
