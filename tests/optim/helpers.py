"""Trees and training loops that the optimizer tests share."""

import jax
import numpy as np
import optax


def gaussian(*shape, seed=0, dtype=np.float32):
  return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def like(tree, seed):
  rng = np.random.default_rng(seed)
  return jax.tree.map(lambda x: rng.standard_normal(x.shape).astype(x.dtype), tree)


def decoder_tree():
  """Two stacked layers, named as the decoder's are."""
  shapes = {
    "embed": {"embedding": np.empty((12, 8), np.float32)},
    "layers": {
      "q_proj": {"kernel": np.empty((2, 8, 4), np.float32), "bias": np.empty((2, 4), np.float32)},
      "up_proj": {"kernel": np.empty((2, 8, 12), np.float32)},
      "input_layernorm": {"scale": np.empty((2, 8), np.float32)},
    },
    "norm": {"scale": np.empty(8, np.float32)},
    "lm_head": {"embedding": np.empty((12, 8), np.float32)},
  }
  return like(shapes, seed=0)


def stepper(optimizer):
  def step(params, state, grads):
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state

  return step


def train(optimizer, params, gradients):
  """Applies each gradient in turn. Returns the weights and the state."""
  step, state = jax.jit(stepper(optimizer)), optimizer.init(params)
  for grads in gradients:
    params, state = step(params, state, grads)
  return params, state


def singular_values(w):
  return np.linalg.svd(np.asarray(w, np.float64), compute_uv=False)


def drift(w, w0):
  now, before = singular_values(w), singular_values(w0)
  return np.max(np.abs(now - before) / before[..., :1])


def defect(frame):
  frame = np.asarray(frame, np.float64)
  return np.abs(np.linalg.eigvalsh(frame.swapaxes(-1, -2) @ frame) - 1).max()


def nearest_frame(x):
  u, _, vt = np.linalg.svd(np.asarray(x, np.float64), full_matrices=False)
  return u @ vt
