"""The seams that `rl_lm.train` was given in Python, which its config does not show."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from rl_lm.commands.names import with_options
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

  def showing_attributes(self) -> "Seams":
    """Returns them with each partial's attributes in view, such as `needs_reference`."""
    return Seams(*map(_showing_attributes, self))


def _showing_attributes(seam: Any) -> Any:
  if type(seam) in (list, tuple):
    return type(seam)(map(_showing_attributes, seam))
  if isinstance(seam, functools.partial) and not inspect.isclass(seam.func):
    bound = with_options(seam.func, *seam.args, **seam.keywords)
    vars(bound).update(vars(seam))
    return bound
  return seam


def _described(seam: Any) -> str:
  if isinstance(seam, str | int | float | None):
    return repr(seam)
  if type(seam) in (list, tuple):
    return f"[{', '.join(map(_described, seam))}]"
  if isinstance(seam, functools.partial):
    # This is saved and shown in reports, and a text might be a password or one host's address.
    shown = {k: x if isinstance(x, int | float | None) else "..." for k, x in seam.keywords.items()}
    return f"{_described(seam.func)}({', '.join(f'{k}={shown[k]}' for k in sorted(shown))})"
  return getattr(seam, "__name__", type(seam).__name__)
