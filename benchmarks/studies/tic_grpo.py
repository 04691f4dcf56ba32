"""The exact bias and variance of our objectives' gradients, as the horizon grows.

  python -m benchmarks.studies.tic_grpo FOLDER

A response is T bits, and each of its halves has one logit. It is right if both halves hold more
ones than the old policy expects. Everything then depends on the two counts alone, so all 2^T
responses can be enumerated. A seed draws the old policy, and how far each logit has risen since.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import rl_lm
from rl_lm.commands.resolve import objective_of
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures
from rl_lm.types import Batch, Layout, TokenStats

ESTIMATORS: dict[str, tuple[str, dict[str, Any]]] = {
  "tic_uncapped": ("tic_grpo", {"capped.cap": math.inf}),
  "tic": ("tic_grpo", {}),
  "tic_keep_gradient": ("tic_grpo", {"capped.keep_gradient": True}),
  "grpo2": ("grpo2", {}),
  "grpo": ("grpo", {}),
  "gspo": ("gspo", {}),
}
HORIZONS = {0.1: (2, 4, 16, 64, 256), 0.4: (2, 4, 16, 64)}  # By the logits' mean rise.
SEEDS = range(5)


@dataclasses.dataclass(frozen=True)
class Problem:
  """A horizon, and each half's chance of a one under the old and the current policy."""

  horizon: int
  old: np.ndarray
  current: np.ndarray

  @functools.cached_property
  def counts(self) -> np.ndarray:
    """The ones in each half, for every kind of response, shape [N, 2]."""
    return np.indices((self.horizon // 2 + 1,) * 2).reshape(2, -1).T

  @property
  def rewards(self) -> np.ndarray:
    return (self.counts > self.old * (self.horizon // 2)).all(axis=1)

  def chances(self, policy: np.ndarray) -> np.ndarray:
    """Returns the probability of each kind of response."""
    return stats.binom.pmf(self.counts, self.horizon // 2, policy).prod(axis=1)

  def true_gradient(self) -> np.ndarray:
    """Returns the slope of the current policy's expected reward in its two logits."""
    scores = self.counts - self.current * (self.horizon // 2)
    return (self.chances(self.current) * self.rewards) @ scores

  def estimates(self, slopes: Callable[[np.ndarray, Batch], jax.Array]) -> np.ndarray:
    """Returns the gradient that an objective makes of each kind of response, shape [N, 2]."""
    bits = np.arange(self.horizon // 2) < self.counts[..., None]  # [N, 2, T / 2]

    def logprob(policy: np.ndarray) -> np.ndarray:
      values = np.where(bits, np.log(policy)[:, None], np.log1p(-policy)[:, None])
      return values.reshape(len(bits), -1).astype(np.float32)

    old, baseline = logprob(self.old), self.chances(self.old) @ self.rewards
    ones, zeros = np.ones_like(old), np.zeros(old.shape, np.int32)
    layout = Layout(zeros + np.arange(len(bits), dtype=np.int32)[:, None], zeros, zeros)
    advantage = ones * (self.rewards - baseline).astype(np.float32)[:, None]
    columns = {"old_logprob": old, "sampler_logprob": old}
    # At one length all reductions are the same constant, so every token weighs 1.
    batch = Batch(zeros, zeros, layout, ones > 0, ones, advantage, columns)
    by_token = np.asarray(slopes(logprob(self.current), batch), np.float64).reshape(bits.shape)
    return -(by_token * (bits - self.current[:, None])).sum(axis=2)

  def moments(self, slopes: Callable[[np.ndarray, Batch], jax.Array]) -> tuple[np.ndarray, float]:
    """Returns the mean and the total variance of that gradient, over the old policy's responses."""
    estimates, chances = self.estimates(slopes), self.chances(self.old)
    mean = chances @ estimates
    return mean, float(chances @ ((estimates - mean) ** 2).sum(axis=1))


def slopes_of(name: str, keys: dict[str, Any]) -> Callable[[np.ndarray, Batch], jax.Array]:
  """Returns the gradient, in each token's log-prob, of the loss of a shipped config."""
  objective = objective_of(changed(rl_lm.load_config(name), keys))
  coefficients = {name: jnp.float32(x) for name, x in objective.coefficients.items()}

  def loss(logprob: jax.Array, batch: Batch) -> jax.Array:
    return objective.loss(TokenStats(logprob, 0 * logprob), batch, coefficients)[0]

  return jax.jit(jax.grad(loss))


def measure(slopes: Callable[..., jax.Array], rise: float, folder: Path, seed: int) -> Figures:
  """Returns the figures at each horizon, in units of the true gradient's length."""
  random, figures = np.random.default_rng(seed), dict[str, float | None]()
  old = random.uniform(0.2, 0.6, 2)
  current = special.expit(special.logit(old) + rise * random.uniform(0.5, 1.5, 2))
  for horizon in HORIZONS[rise]:
    problem = Problem(horizon, old, current)
    (mean, variance), truth = problem.moments(slopes), problem.true_gradient()
    figures[f"bias at {horizon}"] = math.dist(mean, truth) / math.hypot(*truth)
    figures[f"variance at {horizon}"] = variance / (truth @ truth)
    figures[f"progress at {horizon}"] = mean @ truth / (truth @ truth)
  return figures


def main(folder: Path) -> None:
  estimators = {name: slopes_of(*settings) for name, settings in ESTIMATORS.items()}
  for rise, horizons in HORIZONS.items():
    arms = {name: functools.partial(measure, x, rise) for name, x in estimators.items()}
    study = rl_lm.sweep("tic_grpo", folder / f"rise_{rise}", arms, SEEDS)
    for figure in ("bias", "progress", "variance"):
      table = study.table([f"{figure} at {horizon}" for horizon in horizons])
      print(f"With a rise of {rise}:\n\n{table}\n")


if __name__ == "__main__":
  main(Path(sys.argv[1]))
