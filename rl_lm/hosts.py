"""What the hosts of one run tell each other. With one host, each function does the obvious.

Every host runs the same program on the same values, so most of the code never asks where it is.
The functions that exchange values must be called by all hosts, in the same order. Each thread name
has an order of its own, so a background writer and the main loop cannot get in each other's way.
"""

import collections
import contextlib
import pickle
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from jax._src import distributed  # JAX has no public name for its key-value store.
from jax.sharding import NamedSharding

from rl_lm import signals
from rl_lm.errors import RunError, UserError
from rl_lm.types import PyTree

T = TypeVar("T")

# A slow host is waited for. A dead one is noticed by its heartbeat.
_FOREVER_MS = 30 * 24 * 3600 * 1000
_PROMPTLY_MS = 10_000

_rounds: collections.Counter[str] = collections.Counter()


class _Thread(threading.local):
  alone = False


_thread = _Thread()


@contextlib.contextmanager
def alone() -> Iterator[None]:
  """Within the block this thread acts as the only host, for work on its own devices."""
  outer, _thread.alone = _thread.alone, True
  try:
    yield
  finally:
    _thread.alone = outer


def count() -> int:
  """Returns how many hosts there are."""
  return 1 if _thread.alone else distributed.global_state.num_processes


def index() -> int:
  """Returns this host's number, from 0."""
  return 0 if _thread.alone else distributed.global_state.process_id


def is_first() -> bool:
  """Whether this is the host that writes logs and prints."""
  return index() == 0


def store() -> Any:
  """Returns the key-value store that the coordinator keeps."""
  return distributed.global_state.client


def gather(value: T) -> list[T]:
  """Returns every host's value, by host. No device takes part."""
  if count() == 1:
    return [value]
  thread = threading.current_thread().name
  _rounds[thread] = number = _rounds[thread] + 1
  folder = f"rl_lm/{thread}/{number}"
  store().key_value_set_bytes(f"{folder}/{index()}", pickle.dumps(value))
  store().wait_at_barrier(folder, _FOREVER_MS)
  values = dict(store().key_value_dir_get_bytes(folder))
  if is_first() and number > 1:  # Everyone has come this far, and so has read the last round.
    store().key_value_delete(f"rl_lm/{thread}/{number - 1}")
  return [pickle.loads(values[f"{folder}/{host}"]) for host in range(count())]


def on_each(function: Callable[[], T]) -> list[T]:
  """Returns every host's result. If it raises on any host, it raises on all."""
  if count() == 1:
    return [function()]
  try:
    result = function()
  except Exception as error:
    kind = UserError if isinstance(error, UserError) else RunError
    cause = str(error) if isinstance(error, UserError | RunError) else repr(error)
    gather((None, kind(f"On host {index()}: {cause}")))
    raise
  results, errors = zip(*gather((result, None)), strict=True)
  for failure in filter(None, errors):
    raise failure
  return list(results)


def on_first(function: Callable[[], T]) -> T:
  """Runs `function` on the first host alone, and gives every host its result or its error."""
  return on_each(function if is_first() else lambda: None)[0]  # type: ignore[return-value]


def check_same(what: str, value: Callable[[], Any]) -> None:
  """Refuses to go on if the hosts differ in something that they must all have alike."""
  if count() > 1:
    first, *others = gather(value())
    for host, other in enumerate(others, 1):
      if other != first:
        raise UserError(f"Hosts 0 and {host} differ in {what}")


def all_arrive(place: str) -> bool:
  """Whether every host gets to `place` within seconds. Not all may have seen an error."""
  if count() > 1:
    try:
      store().wait_at_barrier(f"rl_lm/{place}", _PROMPTLY_MS)
    except jax.errors.JaxRuntimeError:
      return False
  return True


def check_stop() -> None:
  """Raises on every host if any has been asked to stop. All do so at the same call."""
  if signals.needs_agreement() and not _thread.alone:  # Alone, it must not stop ahead of the rest.
    signals.agree(max(gather(signals.pending())))
  signals.check()


def put(tree: PyTree, shardings: PyTree) -> PyTree:
  """Lays NumPy arrays that are the same on every host out on the devices."""
  if count() == 1:
    return jax.device_put(tree, shardings)
  return jax.tree.map(
    lambda x, where: jax.make_array_from_callback(x.shape, where, x.__getitem__), tree, shardings
  )


def fetch(tree: PyTree) -> PyTree:
  """Returns arrays as NumPy's, whole on every host. Call it from the thread that dispatches."""

  def whole(x: Any) -> Any:
    with contextlib.suppress(AttributeError):  # It may be a NumPy array already.
      if not (x.is_fully_addressable or x.is_fully_replicated):
        return jax.device_put(x, NamedSharding(x.sharding.mesh, jax.P()))
    return x

  return jax.device_get(jax.tree.map(whole, tree))
