"""Learning-rate schedules that waste no update."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

# Progress through the decay, from 0 to 1 -> the share of the way from the final rate to the peak.
_SHAPES: dict[str, Callable[[jax.Array], jax.Array]] = {
  "constant": jnp.ones_like,
  "linear": lambda progress: 1 - progress,
  # Equals (1 + cos(pi p)) / 2, which would round to zero before the end of a long run.
  "cosine": lambda progress: jnp.sin(jnp.pi / 2 * (1 - progress)) ** 2,
}
DECAYS = tuple(_SHAPES)


def make_schedule(
  peak: float,
  total_steps: int,
  *,
  warmup_steps: int = 0,
  decay: str = "constant",
  final_fraction: float = 0.0,
) -> optax.Schedule:
  """Returns the rate of update t, counted from 0: a linear warm-up, then a decay.

  Warm-up gives peak * (t + 1) / warmup_steps. The decay starts from the peak at t = warmup_steps
  and reaches its end at t = total_steps, just after the last update. So no update has rate zero.

  Args:
    peak: The highest rate.
    total_steps: How many updates there will be.
    warmup_steps: How many of them warm up. A run shorter than this never reaches the peak.
    decay: One of `DECAYS`.
    final_fraction: Where the decay ends, as a fraction of the peak.
  """
  if decay not in DECAYS:
    raise ValueError(f"Unknown decay {decay!r}. Choose from {', '.join(DECAYS)}.")
  for name, value in {
    "peak": peak,
    "total_steps": total_steps,
    "warmup_steps": warmup_steps,
  }.items():
    if not value >= 0:
      raise ValueError(f"{name} must be at least 0, got {value}.")
  if not 0 <= final_fraction <= 1:
    raise ValueError(f"final_fraction must be between 0 and 1, got {final_fraction}.")

  def schedule(count: jax.typing.ArrayLike) -> jax.Array:
    step = jnp.asarray(count, jnp.float32)
    warmup = jnp.minimum((step + 1) / max(warmup_steps, 1), 1)
    progress = jnp.clip((step - warmup_steps) / max(total_steps - warmup_steps, 1), 0, 1)
    return peak * warmup * (final_fraction + (1 - final_fraction) * _SHAPES[decay](progress))

  return schedule
