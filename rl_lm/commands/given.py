"""The seams that `rl_lm.train` was given in Python, which its config does not show."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from rl_lm.rollout.seams import Annotator, Hook


class Seams(NamedTuple):
  """The arguments of `train` describe each."""

  reward: Any = None
  advantage: Any = None
  objective: Any = None
  optimizer: Any = None
  source: Any = None
  environment: Any = None
  collector: Any = None
  generator: Any = None
  annotators: Sequence[Annotator] = ()
  hooks: Sequence[Hook] = ()

  def described(self) -> dict[str, str]:
    """Describes those that take the place of a config key, the same way in any process."""
    return {
      f"the argument {name}": _described(seam)
      for name, seam in self._asdict().items()
      if seam is not None and name not in ("annotators", "hooks")
    }


def _described(seam: Any) -> str:
  if isinstance(seam, str | int | float | None):
    return repr(seam)
  if type(seam) in (list, tuple):
    return f"[{', '.join(map(_described, seam))}]"
  if isinstance(seam, functools.partial):
    options = (f"{name}={_described(x)}" for name, x in sorted(seam.keywords.items()))
    return f"{_described(seam.func)}({', '.join(options)})"
  return getattr(seam, "__name__", type(seam).__name__)
