"""Trust Region Masking's bounds on the surrogate's error (arXiv 2512.23075), on the host."""

import math
from collections.abc import Sequence

import numpy as np

from rl_lm.objectives.ratios import MAX_LOG_RATIO

# These say something even if nothing is known of the largest divergence at one token.
_WITHOUT_MAXIMA = ("mixed_kl", "mixed_tv", "adaptive", "unified")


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
    max_kl: The largest KL at one token, or infinity if it is unknown.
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
  for name, tv in dict(max_tv=max_tv, sequence_tv=sequence_tv, mean_tv=mean_tv).items():
    if tv is not None and not np.all(np.greater_equal(tv, 0)):
      raise ValueError(f"{name} must be at least 0, but is {tv}.")
  if np.ndim(mean_tv) and np.shape(mean_tv) != (length,):  # type: ignore[arg-type]
    raise ValueError(f"mean_tv must be a scalar, or have a value for each of {length} positions.")
  pinsker = min(1.0, math.sqrt(max_kl / 2))
  sequence_pinsker = min(1.0, math.sqrt(sequence_kl / 2))
  max_tv = pinsker if max_tv is None else min(1.0, max_tv)
  sequence_tv = sequence_pinsker if sequence_tv is None else min(1.0, sequence_tv)
  mean_tv = max_tv if mean_tv is None else mean_tv

  # Two bounds on the total variation that builds up over the tokens after each position. Read
  # backwards they bound the tokens before it, so the sums serve for both.
  left = np.arange(length)[::-1]
  drift_kl = np.minimum(1, np.sqrt(left) * pinsker)
  drift_tv = np.minimum(1, left * max_tv)
  bounds = {
    "classical_kl": length * (length - 1) * max_kl if length > 1 else 0,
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


def estimate_bounds(
  log_ratios: Sequence[np.ndarray],
  kls: Sequence[np.ndarray] | None = None,
  tvs: Sequence[np.ndarray] | None = None,
) -> dict[str, float]:
  """Estimates `error_bounds` from episodes that the sampler drew. They certify nothing.

  The horizon is the longest episode, and a shorter one has no divergence after its end. One sampled
  token says little about the divergence of its context, so without `kls` and `tvs` the maxima are
  taken at their worst, and the bounds that rest on them alone are left out.

  Args:
    log_ratios: For each episode, log policy - log sampler at the tokens that were chosen.
    kls: The exact KL(sampler || policy) at the same tokens.
    tvs: The exact total variation there.

  Returns:
    `bound/NAME` for each bound, and `divergence/NAME` for each scalar that they were made from.
    Nothing if there is no token, or a value is not finite.
  """
  if (kls is None) != (tvs is None):
    raise ValueError("Give both kls and tvs, or neither.")
  log_ratio = _padded(log_ratios)
  kl, tv = (_padded(x or ()).clip(0) for x in (kls, tvs))  # Rounding can leave a KL below 0.
  if not log_ratio.size or not all(np.isfinite(x).all() for x in (log_ratio, kl, tv)):
    return {}
  known = {"sequence_tv": float(_sampled_tv(log_ratio.sum(axis=1)))}
  if exact := kls is not None:
    known |= {"max_kl": float(kl.max()), "max_tv": float(tv.max())}
    mean_tv = tv.mean(axis=0)
  else:
    capped = np.minimum(log_ratio, MAX_LOG_RATIO)
    kl, mean_tv = np.expm1(capped) - capped, _sampled_tv(log_ratio)
  known["sequence_kl"] = float(kl.sum(axis=1).mean())
  bounds = error_bounds(len(mean_tv), mean_tv=mean_tv, **{"max_kl": math.inf} | known)
  return {
    **{f"bound/{name}": bounds[name] for name in (bounds if exact else _WITHOUT_MAXIMA)},
    **{f"divergence/{name}": value for name, value in known.items()},
  }


def _padded(episodes: Sequence[np.ndarray]) -> np.ndarray:
  table = np.zeros((len(episodes), max(map(len, episodes), default=0)))
  for row, values in zip(table, episodes, strict=True):
    row[: len(values)] = values
  return table


def _sampled_tv(log_ratio: np.ndarray) -> np.ndarray:
  """Estimates the total variation from draws along the first axis, erring upwards.

  Both means are unbiased, but the first is 0 if no ratio happens to be below 1, and the second
  stops at a half when the large ratios are too rare to be drawn. So this takes the larger.
  """
  excess = np.expm1(np.minimum(log_ratio, MAX_LOG_RATIO))
  return np.maximum((-excess).clip(0).mean(axis=0), np.abs(excess).mean(axis=0) / 2).clip(max=1)
