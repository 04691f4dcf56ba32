"""Runs the tests on eight simulated CPU devices, with a compilation cache of their own."""

import os
import tempfile

_CACHE = tempfile.TemporaryDirectory(prefix="rl_lm_tests_")
os.environ.update(
  JAX_PLATFORMS="cpu",
  JAX_COMPILATION_CACHE_DIR=_CACHE.name,
  JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.1",
)

import jax  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
