"""The policy and value networks.

They compute in the library of their inputs: JAX for training, and NumPy for acting, where one
observation takes less time than a dispatch to a device would.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from rl_lm.types import Array, PyTree

# Finite, because the entropy multiplies a masked action's log-prob by its probability of 0.
_MASKED_LOGIT = -1e9


def initial_params(inputs: int, hidden: Sequence[int], actions: int, seed: int) -> PyTree:
  """Returns orthogonal weights, with which the policy is close to uniform."""
  rng = np.random.default_rng(seed)

  def layer(rows: int, columns: int, gain: float) -> dict[str, np.ndarray]:
    q, r = np.linalg.qr(rng.normal(size=(max(rows, columns), min(rows, columns))))
    kernel = gain * q * np.sign(np.diag(r))
    kernel = np.ascontiguousarray(kernel if rows >= columns else kernel.T, np.float32)
    return {"kernel": kernel, "bias": np.zeros(columns, np.float32)}

  def network(outputs: int, gain: float) -> list[dict[str, np.ndarray]]:
    trunk = [layer(*shape, 2**0.5) for shape in itertools.pairwise([inputs, *hidden])]
    return [*trunk, layer(hidden[-1], outputs, gain)]

  return {"policy": network(actions, 0.01), "value": network(1, 1.0)}


def masked_logprobs(logits: Array, mask: Array) -> Array:
  """Returns the log of M_a exp(l_a) / sum_b M_b exp(l_b). All shapes are [..., actions]."""
  xp = logits.__array_namespace__()
  logits = xp.where(mask, logits, _MASKED_LOGIT)
  logits = logits - logits.max(axis=-1, keepdims=True)
  return logits - xp.log(xp.exp(logits).sum(axis=-1, keepdims=True))


def entropy(logprobs: Array) -> Array:
  """Returns the entropy over the last axis, in nats."""
  return -(logprobs.__array_namespace__().exp(logprobs) * logprobs).sum(axis=-1)


def action_logprobs(params: PyTree, observations: Array, mask: Array) -> Array:
  """Maps observations of shape [..., inputs] to log-probs of shape [..., actions]."""
  return masked_logprobs(_mlp(params["policy"], observations), mask)


def state_values(params: PyTree, observations: Array) -> Array:
  """Maps observations of shape [..., inputs] to values of shape [...]."""
  return _mlp(params["value"], observations)[..., 0]


def _mlp(layers: PyTree, x: Array) -> Array:
  xp = x.__array_namespace__()
  for layer in layers[:-1]:
    x = xp.tanh(x @ layer["kernel"] + layer["bias"])
  return x @ layers[-1]["kernel"] + layers[-1]["bias"]
