"""How the hosts share the work on one workdir.

The first host reads and writes for all, so all decide alike even while it changes files. Unlike
those in `rl_lm.hosts`, these functions nest: one that is called within another simply runs.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import ParamSpec, TypeVar

from rl_lm import hosts

P = ParamSpec("P")
T = TypeVar("T")


class _State(threading.local):
  alone = False


_state = _State()


def each(function: Callable[[], T]) -> list[T]:
  """Returns every host's result. If it raises on any host, it raises on all."""
  if _state.alone:
    return [function()]
  _state.alone = True
  try:
    return hosts.on_each(function)
  finally:
    _state.alone = False


def first(function: Callable[[], T]) -> T:
  """Runs `function` on the first host, and gives every host its result or its error."""
  runs_here = _state.alone or hosts.is_first()
  return each(function if runs_here else lambda: None)[0]  # type: ignore[return-value]


def by_first(function: Callable[P, T]) -> Callable[P, T]:
  """Decorates a function that every host calls and the first one runs."""

  @functools.wraps(function)
  def shared(*args: P.args, **kwargs: P.kwargs) -> T:
    return first(lambda: function(*args, **kwargs))

  return shared


@contextlib.contextmanager
def held_by_first(manager: contextlib.AbstractContextManager[T]) -> Iterator[T]:
  """Enters and leaves `manager` on the first host, round a block that every host runs.

  After an error no host waits for another, since the others may not have had it.
  """
  with contextlib.ExitStack() as stack:
    yield first(lambda: stack.enter_context(manager))
    first(stack.close)


def spread(function: Callable[[str], T], sizes: Mapping[str, int]) -> dict[str, T]:
  """Returns `function` of each name, in order. Each host takes about the same total size."""
  loads, here = ([0], 0) if _state.alone else ([0] * hosts.count(), hosts.index())
  mine = []
  for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
    host = loads.index(min(loads))
    loads[host] += sizes[name] + 1
    if host == here:
      mine.append(name)
  shares = each(lambda: {name: function(name) for name in mine})
  found = {name: result for share in shares for name, result in share.items()}
  return {name: found[name] for name in sizes}
