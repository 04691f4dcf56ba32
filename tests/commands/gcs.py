"""A stand-in for Cloud Storage. It lasts as long as the process, as its clients do."""

import contextlib
import functools
import os

import fsspec

from benchmarks import fake_gcs

_NEVER_CLOSED = contextlib.ExitStack()


@functools.cache
def _server():
  store = _NEVER_CLOSED.enter_context(fake_gcs.serving())
  os.environ.update(fake_gcs.client_environment(store.address))
  fsspec.config.set_conf_env(fsspec.config.conf)  # It read its variables on import.
  return store


def empty_bucket():
  store = _server()
  for part in (store.objects, store.history, store.uploaded, store.refusals):
    part.clear()
  return store
