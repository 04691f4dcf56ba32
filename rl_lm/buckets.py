"""Rounds sizes up to a few values, so that `jit` compiles few programs."""


def round_up(size: int, multiple: int) -> int:
  """Returns the least multiple of `multiple` that holds `size`."""
  return -(-size // multiple) * multiple


def bucket(size: int, smallest: int) -> int:
  """Rounds up to `smallest` times 1, 2, ..., 8, 10, 12, 14, 16, 20, ...: four sizes an octave."""
  step = smallest
  while size > 8 * step:
    step *= 2
  return round_up(max(size, 1), step)
