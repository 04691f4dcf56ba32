"""Trust Region Masking's bounds on the surrogate's error (arXiv 2512.23075), on the host."""

import math

import numpy as np


def error_bounds(
  length: int,
  max_kl: float,
  sequence_kl: float,
  *,
  max_tv: float | None = None,
  sequence_tv: float | None = None,
  mean_tv: np.ndarray | float | None = None,
) -> dict[str, float]:
  """Returns upper bounds on |J(policy) - J(sampler) - surrogate|, for rewards in [0, 1].

  Every KL is KL(sampler || policy). The maxima range over all reachable contexts, so bounds
  computed from a batch are only estimates.

  Args:
    length: The horizon T.
    max_kl: The largest KL at one token.
    sequence_kl: The KL between the distributions over whole responses.
    max_tv: The largest total variation at one token. Defaults to Pinsker's bound.
    sequence_tv: The total variation over whole responses. Defaults to Pinsker's bound.
    mean_tv: The expected total variation at each position under the sampler, a scalar or shape
      [T]. Defaults to `max_tv`.

  Returns:
    Each bound by name, and their minimum as `unified`.
  """
  if length < 1 or not (max_kl >= 0 and sequence_kl >= 0):
    raise ValueError(
      f"Expected length >= 1 and KLs >= 0, but got {length}, {max_kl} and {sequence_kl}."
    )
  pinsker = min(1.0, math.sqrt(max_kl / 2))
  sequence_pinsker = min(1.0, math.sqrt(sequence_kl / 2))
  max_tv = pinsker if max_tv is None else min(1.0, max_tv)
  sequence_tv = sequence_pinsker if sequence_tv is None else min(1.0, sequence_tv)
  mean_tv = max_tv if mean_tv is None else mean_tv

  # Two bounds on the total variation that builds up over the tokens after each position. Read
  # backwards they bound the tokens before it, so the sums serve for both.
  left = np.arange(length)[::-1]
  drift_kl = np.minimum(1, np.sqrt(left * max_kl / 2))
  drift_tv = np.minimum(1, left * max_tv)
  bounds = {
    "classical_kl": length * (length - 1) * max_kl,
    "classical_tv": 2 * length * (length - 1) * max_tv**2,
    "coupling": 4 * max_tv * drift_tv.sum(),
    "pinsker_marginal_kl": 4 * pinsker * drift_kl.sum(),
    "pinsker_marginal_tv": 4 * max_tv * drift_kl.sum(),
    "mixed_kl": 4 * length * pinsker * sequence_pinsker,
    "mixed_tv": 4 * length * max_tv * sequence_tv,
    "adaptive_kl": 4 * np.sum(mean_tv * drift_kl),
    "adaptive_tv": 4 * np.sum(mean_tv * drift_tv),
    "adaptive": 4 * np.sum(mean_tv * np.minimum(drift_kl, drift_tv)),
  }
  bounds["unified"] = min(bounds.values())
  return {name: float(bound) for name, bound in bounds.items()}
