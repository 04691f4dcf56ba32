"""Joins the hosts of a run, and sees that they also end together."""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Iterator

import jax
from absl import logging

from rl_lm import hosts, signals
from rl_lm.errors import RunError, UserError

# How long a host may be silent before the others take it for dead.
_HEARTBEAT_SECONDS = 30
_ENDED = "rl_lm/ended"


def join(address: str | None, count: int | None, index: int | None, detect: bool) -> None:
  """Connects to the other hosts, if the flags name any. JAX must not have used a device yet."""
  given = [value is not None for value in (address, count, index)]
  if not (detect or any(given)):
    return
  if not (detect or all(given)):
    raise UserError(
      "Several hosts need --coordinator_address, --num_processes and --process_id together, or "
      "--distributed to have TPU or Slurm supply what is missing."
    )
  if address is not None and not address.rpartition(":")[2].isdecimal():
    raise UserError(f"--coordinator_address is {address!r}, but must be HOST:PORT.")
  if count is not None and index is not None and not 0 <= index < count:
    raise UserError(f"--process_id is {index}, but with {count} hosts it is from 0 to {count - 1}.")
  loopback = address is not None and address.startswith(("127.", "localhost:", "[::1]:"))
  jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
  try:
    # Joining can take minutes and cannot be interrupted, and there is nothing to save yet.
    with signals.unhandled():
      jax.distributed.initialize(
        address,
        count,
        index,
        cluster_detection_method="deactivate" if all(given) else None,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        coordinator_bind_address=address if loopback else None,
      )
  except ValueError as error:
    raise UserError(
      f"Cannot join the other hosts: {error} Outside a TPU slice or Slurm, pass "
      "--coordinator_address, --num_processes and --process_id."
    ) from None
  except RuntimeError as error:
    raise RunError(f"Cannot join the other hosts: {error}") from None
  if not hosts.is_first():
    logging.set_verbosity(logging.ERROR)  # Its warnings would repeat the first host's.


@contextlib.contextmanager
def together() -> Iterator[None]:
  """Within the block, hosts stop only by agreement, and one's failure ends the others."""
  if hosts.count() == 1 or signals.needs_agreement():
    yield
    return
  done = threading.Event()
  watchdog = threading.Thread(target=_watch, args=[done], name="watchdog", daemon=True)
  watchdog.start()
  try:
    with signals.by_agreement():
      yield
      hosts.gather(None)  # Or a host could report success while another is about to fail.
  except BaseException as error:
    end_all(error)
    raise
  finally:
    done.set()
    watchdog.join(5)


def end_all(error: BaseException) -> None:
  """Has every host that is still running in a few seconds print `error`, and exit."""
  cause = str(error) if isinstance(error, UserError | RunError) else repr(error)
  with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another host may have been first.
    hosts.store().key_value_set(_ENDED, json.dumps([hosts.index(), cause]))


def leave(status: int) -> None:
  """Ends one of several hosts after a failure. JAX's own exit would wait minutes for a dead one."""
  if hosts.count() == 1:
    return
  for stream in (sys.stdout, sys.stderr):
    with contextlib.suppress(OSError):
      stream.flush()
  hosts.all_arrive("exit")
  if hosts.is_first():
    time.sleep(1)  # A host that loses the coordinator aborts, and its status would be lost.
  os._exit(status)


def _watch(done: threading.Event) -> None:
  """Ends this host when another has failed, as the main thread may be waiting for that one."""
  while not done.wait(1):
    try:
      host, cause = json.loads(hosts.store().key_value_try_get(_ENDED))
    except jax.errors.JaxRuntimeError:  # There is no such key yet.
      continue
    if not done.wait(3):  # This host may be ending by itself, for the same cause.
      print(f"\nerror: Host {host} failed, which ends the run: {cause}", file=sys.stderr)
      leave(1)
