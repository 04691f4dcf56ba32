"""Runs coroutines for code that is not `async`, from any thread."""

import asyncio
import os
import threading
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")

_loops: dict[tuple[str, int], asyncio.AbstractEventLoop] = {}
_lock = threading.Lock()


def event_loop(name: str) -> asyncio.AbstractEventLoop:
  """One loop a name and process: clients stay bound to it, and a notebook's own is already busy."""
  key = name, os.getpid()
  with _lock:
    if key not in _loops:
      _loops[key] = loop = asyncio.new_event_loop()
      threading.Thread(target=loop.run_forever, name=f"{name}-{key[1]}", daemon=True).start()
    return _loops[key]


def wait_for(result: Awaitable[T], loop: str) -> T:
  """Returns the result, once the loop of that name has it."""

  async def wait() -> T:
    try:
      return await result
    except (SystemExit, KeyboardInterrupt) as error:  # These would end the loop itself.
      raise RuntimeError(f"It raised {error!r}.") from error

  future = asyncio.run_coroutine_threadsafe(wait(), event_loop(loop))
  try:
    return future.result()
  finally:
    future.cancel()  # If we were interrupted, it is still running.
