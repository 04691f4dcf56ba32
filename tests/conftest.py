"""Runs the tests on eight simulated CPU devices, set up to compile fast rather than to run fast.

The processes that tests start inherit all of this but the device count.
"""

import functools
import gc
import importlib.metadata
import os
import sys
import tempfile
from pathlib import Path

import pytest

_TESTS = Path(__file__).parent
_SLOWEST = ("test_hosts.py", "test_quickstart.py", "test_plan.py")
_XLA_FLAGS = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag it has dropped.
  _XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"

if "PYTEST_XDIST_WORKER" not in os.environ:  # The workers inherit it too, and so share one cache.
  _CACHE = tempfile.TemporaryDirectory(prefix="rl_lm_tests_")
  os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_COMPILATION_CACHE_DIR=_CACHE.name,
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    XLA_FLAGS=_XLA_FLAGS,
    OPENBLAS_NUM_THREADS="1",
    PYTHONPATH=os.pathsep.join(map(str, (_TESTS / "subprocesses", _TESTS.parent))),
  )
else:
  sys.modules.pop("torch", None)  # sitecustomize.py hides it, but a worker needs the oracle.
  if hasattr(os, "sched_setaffinity"):
    # XLA's threads spin while they wait for one another, so each worker keeps to its own cores.
    _PLACE = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
    _CORES, _WORKERS = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, _CORES[_PLACE % _WORKERS :: _WORKERS] or _CORES)
gc.set_threshold(100_000)  # Imports and tracing make millions of objects, and few cycles.

import jax  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture
def real_compiler(monkeypatch):
  """Makes the processes that a test starts compile as a user's do."""
  monkeypatch.delenv("XLA_FLAGS")


@pytest.fixture
def own_programs(monkeypatch):
  """Keeps the test's programs apart from those that the process shares."""
  monkeypatch.setattr("rl_lm.programs._kept", functools.cache(lambda make, *args: make(*args)))


@pytest.fixture
def quick_warm_starts(monkeypatch):
  """For `:tiny` runs, whose warm start is most of their cost. See warm_starts.py."""
  from tests import warm_starts

  warm_starts.share(monkeypatch)


def pytest_collection_modifyitems(items):
  """Starts with the slowest files, so that neither worker is left with one at the end."""
  items.sort(key=lambda item: item.path.name not in _SLOWEST)
