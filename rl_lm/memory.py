"""Returns freed host memory. glibc holds on to small blocks, which large arrays cannot reuse."""

import ctypes
import functools

import jax


def return_freed_memory() -> None:
  """Does nothing with another C library."""
  if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
    trim(0)


@functools.cache
def return_compilers_memory() -> None:
  """From now on, returns what each long compilation has freed, before its program runs."""

  def after(event: str, duration_secs: float, **_: str | int) -> None:
    if event.endswith("backend_compile_duration") and duration_secs > 1:
      return_freed_memory()

  jax.monitoring.register_event_duration_secs_listener(after)
