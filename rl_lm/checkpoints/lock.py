"""Keeps a second writer out of a workdir. The kernel holds the lock, so a kill releases it."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from absl import logging

from rl_lm.errors import UserError

_held: set[int] = set()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
  """Creates and locks `folder`. If nothing is written there, no trace of either is left."""
  created = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
  lock = folder / ".lock"
  descriptor = _acquire(lock)
  _held.add(descriptor)
  try:
    with contextlib.suppress(OSError):  # Only the refusal's wording depends on it.
      os.ftruncate(descriptor, 0)
      os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
    yield
  finally:
    if descriptor in _held:
      _held.remove(descriptor)
      with contextlib.suppress(OSError):
        lock.unlink()
      os.close(descriptor)
      with contextlib.suppress(OSError):
        for path in created:
          path.rmdir()


def _acquire(lock: Path) -> int:
  while True:
    try:
      lock.parent.mkdir(parents=True, exist_ok=True)
      descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except OSError as error:
      raise UserError(
        f"Cannot write in the workdir {lock.parent}: {error.strerror}. Name a folder that you "
        "can write in."
      ) from None
    try:
      fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
      holder = os.read(descriptor, 200).decode(errors="replace") or "another process"
      os.close(descriptor)
      raise UserError(
        f"The workdir {lock.parent} is in use by {holder}. Wait for it, stop it, or choose "
        "another workdir."
      ) from None
    except OSError as error:
      logging.warning("Cannot lock %s (%s). Start only one process on it.", lock, error.strerror)
      return descriptor
    # The last holder may have removed the file between our opening and locking it.
    with contextlib.suppress(FileNotFoundError):
      if os.path.samestat(os.fstat(descriptor), lock.stat()):
        return descriptor
    os.close(descriptor)


def _forget() -> None:
  while _held:
    os.close(_held.pop())


# Or a reward's forked worker that outlived a killed run would keep its workdir locked.
os.register_at_fork(after_in_child=_forget)
