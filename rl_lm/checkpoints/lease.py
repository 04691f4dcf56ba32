"""Keeps a second writer out of a workdir in a bucket, where no kernel holds a lock for us.

The holder rewrites an object every few seconds, and one that stays unchanged may be taken over.
Every write is conditional on the version last seen, so only one process wins, and no two clocks
are compared.
"""

import contextlib
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from absl import logging

from rl_lm.checkpoints import bucket
from rl_lm.errors import RunError, UserError

RENEW_SECONDS, EXPIRY_SECONDS = 5.0, 45.0


class _Lease:
  def __init__(self, lock: Path) -> None:
    import tensorstore

    context = tensorstore.Context({"gcs_request_retries": {"max_retries": 4}})
    self._store = tensorstore.KvStore.open(f"{lock.parent}/", context=context).result()
    self._lock, self._guard = lock, threading.Lock()
    self._text = f"{holder()}\n{uuid.uuid4()}".encode()
    self._version, self.renewed = b"", 0.0

  def acquire(self) -> None:
    seen = self._store.read(self._lock.name).result()
    other = seen.value.decode(errors="replace").partition("\n")[0]
    if seen.state == "value" and not _has_ended(other):
      logging.warning(
        "%s was locked by %s. Waiting up to %.0f s to see whether that is still running.",
        *(self._lock.parent, other, EXPIRY_SECONDS),
      )
      old, deadline = seen.stamp.generation, time.monotonic() + EXPIRY_SECONDS
      while seen.stamp.generation == old and time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 5)
        seen = self._store.read(self._lock.name).result()
      if seen.state == "value" and seen.stamp.generation != old:
        raise in_use(self._lock.parent, other)
    self._version = seen.stamp.generation
    if not self.renew():
      raise in_use(self._lock.parent, "another process")

  def renew(self) -> bool:
    """Returns whether the lease is ours."""
    with self._guard:
      started = time.monotonic()
      stamp = self._store.write(self._lock.name, self._text, if_equal=self._version).result()
      if not stamp.generation:  # It may be our own write, whose answer was lost.
        seen = self._store.read(self._lock.name).result()
        if seen.value != self._text:
          self.renewed = -EXPIRY_SECONDS
          return False
        stamp = seen.stamp
      self._version, self.renewed = stamp.generation, started
      return True

  def renew_until(self, done: threading.Event) -> None:
    while not done.wait(RENEW_SECONDS):
      with contextlib.suppress(ValueError):  # If the network stays down, `check` reports it.
        self.renew()

  def release(self) -> None:
    with contextlib.suppress(ValueError):  # It will expire.
      self._store.write(self._lock.name, None, if_equal=self._version).result()


_held: dict[Path, _Lease] = {}


@contextlib.contextmanager
def leased(lock: Path) -> Iterator[None]:
  """Holds the object `lock`, once its last holder has let go or fallen silent."""
  try:
    lease = _Lease(lock)
    lease.acquire()
  except UserError:
    raise
  except ValueError as error:  # TensorStore raises nothing else.
    cause = str(error).partition(" [")[0]
    raise UserError(
      f"Cannot write in the workdir {lock.parent}: {cause}\n{bucket.CREDENTIALS}"
    ) from None
  done = threading.Event()
  renewer = threading.Thread(target=lease.renew_until, args=[done], name="lease", daemon=True)
  renewer.start()
  _held[lock.parent] = lease
  try:
    yield
  finally:
    del _held[lock.parent]
    done.set()
    renewer.join()
    lease.release()


def check(path: Path) -> None:
  """Stops a write to `path` if this process stalled for so long that another took its workdir."""
  for folder, lease in list(_held.items()):
    in_doubt = time.monotonic() - lease.renewed > EXPIRY_SECONDS / 2
    if in_doubt and f"{path}/".startswith(f"{folder}/") and not lease.renew():
      raise RunError(f"Another process has taken over the workdir {folder}, so this one stops.")


def holder() -> str:
  """Returns the name by which a lock knows this process."""
  return f"process {os.getpid()} on {socket.gethostname()}"


class InUse(UserError):
  """Another process holds the folder."""


def in_use(folder: Path, other: str) -> InUse:
  """Returns the refusal of a second writer."""
  return InUse(
    f"The workdir {folder} is in use by {other}. Wait for it, stop it, or choose another workdir."
  )


def _has_ended(other: str) -> bool:
  """Whether `other` was a process on this machine, and is gone."""
  if found := re.fullmatch(rf"process (\d{{1,9}}) on {re.escape(socket.gethostname())}", other):
    try:
      os.getpgid(int(found[1]))
    except OSError as error:
      return isinstance(error, ProcessLookupError)
  return False
