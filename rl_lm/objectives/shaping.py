"""Terms added to the reward, on the host."""

import numpy as np


def overlong_penalty(lengths: np.ndarray, max_new_tokens: int, buffer: int) -> np.ndarray:
  """Returns DAPO's length term (arXiv 2503.14476), in the shape of `lengths`.

  It falls from 0 to -1 over the last `buffer` tokens: min(0, (limit - buffer - length) / buffer).
  """
  if not 0 < buffer <= max_new_tokens:
    raise ValueError(f"buffer must be from 1 to max_new_tokens ({max_new_tokens}), not {buffer}.")
  return np.minimum(0, (max_new_tokens - buffer - np.asarray(lengths)) / buffer)
