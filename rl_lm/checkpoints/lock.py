"""Keeps a second writer out of a workdir. The kernel holds the lock, so a kill releases it."""

import contextlib
import fcntl
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from absl import logging

from rl_lm import hosts
from rl_lm.checkpoints import bucket, files, lease, sharing
from rl_lm.errors import UserError

_held: set[int] = set()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
  """Creates and locks `folder`, which every host must see. Unused, it leaves no trace."""
  hold = lease.leased if bucket.holds(folder) else _flocked
  with sharing.held_by_first(hold(folder / ".lock")):
    if hosts.count() > 1:
      probe = folder / f".shared-{sharing.first(uuid.uuid4)}"
      with sharing.held_by_first(_placed(probe)):
        check_shared(folder, probe)
    yield


def check_shared(folder: Path, path: Path) -> None:
  """Checks that all hosts see the file `path` in the workdir `folder`, or that none does."""
  seen = sharing.each(lambda: path.exists() if bucket.holds(path) else os.path.exists(path))
  if len(set(seen)) > 1:
    raise UserError(
      f"The workdir {folder} is not shared: host {seen.index(False)} cannot see the files that "
      f"host {seen.index(True)} has there. Use a disk that every host mounts, or a gs:// bucket."
    )


@contextlib.contextmanager
def _placed(path: Path) -> Iterator[None]:
  files.write_bytes(path, b"")
  try:
    yield
  finally:
    path.unlink(missing_ok=True)


@contextlib.contextmanager
def _flocked(lock: Path) -> Iterator[None]:
  created = [path for path in lock.parents if not os.path.lexists(path)]
  descriptor = _acquire(lock)
  _held.add(descriptor)
  try:
    with contextlib.suppress(OSError):  # Only the refusal's wording depends on it.
      os.ftruncate(descriptor, 0)
      os.write(descriptor, lease.holder().encode())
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
      raise lease.in_use(lock.parent, holder) from None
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
