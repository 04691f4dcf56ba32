"""What each of two processes runs for test_shared_workdir.py. It reports what it saw as JSON."""

import contextlib
import errno
import io
import json
import os
import sys
import threading
from pathlib import Path
from unittest import mock

import jax
import numpy as np

HOST, ADDRESS = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}"
jax.distributed.initialize(
  ADDRESS, 2, HOST, cluster_detection_method="deactivate", coordinator_bind_address=ADDRESS
)

import orbax.checkpoint as ocp  # noqa: E402

from rl_lm import cluster, hosts  # noqa: E402
from rl_lm.checkpoints import checksums, export  # noqa: E402
from rl_lm.checkpoints.workdir import Workdir  # noqa: E402
from rl_lm.main import main  # noqa: E402
from rl_lm.mesh import make_mesh  # noqa: E402
from tests.commands.conftest import Script, command  # noqa: E402


def run(*flags, **keys):
  out, err = io.StringIO(), io.StringIO()
  with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
    status = main(command(*flags, mesh__fsdp=2, **keys))
  # A failure is on record for good, and would end the next command too.
  hosts.gather(None)
  hosts.on_first(lambda: hosts.store().key_value_delete(cluster._ENDED))
  return {"status": status, "out": out.getvalue(), "err": err.getvalue()}


@contextlib.contextmanager
def full_disk(host, owner, name, when):
  """On one host, makes a function fail after its work if `when` is in its arguments."""
  function = getattr(owner, name)

  def failing(*args, **kwargs):
    function(*args, **kwargs)
    if host == HOST and any(when in str(x) for x in args if isinstance(x, os.PathLike)):
      raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

  with mock.patch.object(owner, name, failing):
    yield


def save_and_load(path):
  """Saves arrays by rows and loads them by columns, noting what the writer computes and hashes."""
  mesh, whole = make_mesh(1, 2), np.arange(2**16, dtype=np.float32).reshape(256, -1)
  rows, columns = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in (["fsdp"], [None, "fsdp"]))
  trees = {"model": {"weights": hosts.put(whole, rows)}}
  store, compiled = Workdir(path).store, []
  jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: "compile" in event and compiled.append(threading.current_thread().name)
  )
  with mock.patch.object(checksums, "_sha256", wraps=checksums._sha256) as hashed:
    record = {"step": 1, "best": {"step": None}}
    store.save("rl", trees, record, 1, attachments={"queue": b"of %d" % HOST}).result()
    checkpoint = store.recover()
  abstract = jax.ShapeDtypeStruct(whole.shape, whole.dtype, sharding=columns)
  loaded = checkpoint.load({"model": {"weights": abstract}})["model"]
  return {
    "compiled": list(compiled),
    "equal": all(
      np.array_equal(s.data, whole[s.index]) for s in loaded["weights"].addressable_shards
    ),
    "attachment": checkpoint.attachment("queue").decode(),
    "hashed": [str(call.args[0]).partition("/arrays/")[2] for call in hashed.call_args_list],
    "fingerprints": [export.fingerprint(tree) for tree in (trees, loaded)],
  }


# Or JAX would wait minutes for the other host.
sys.excepthook = lambda *error: (sys.__excepthook__(*error), os._exit(1))
# Flat groups spare compiling the learner. test_hosts.py compares real training with one host's.
Script.reward = lambda step, completions, **_: [1.0] * len(completions)
seen = {"disk": save_and_load("arrays"), "bucket": save_and_load("gs://bucket/arrays")}
seen["different"] = run(f"--workdir=own{HOST}")
with contextlib.chdir(f"host{HOST}"):  # One path, which leads each host to a folder of its own.
  seen["unshared"] = run("--workdir=/proc/self/cwd/run")
  seen["unshared run"] = run("--workdir=/proc/self/cwd/whole", "--mode=sample")
with full_disk(1, ocp.PyTreeCheckpointHandler, "save", "rl/4"):
  seen["last save"] = run()
seen["left"] = sorted(os.listdir("run/checkpoints/rl")) if hosts.is_first() else None
with full_disk(0, export, "save_weights", "hf"):
  seen["export fails"] = run()
seen["resume"] = run()
for mode in ("eval", "sample", "export", "report"):
  seen[mode] = run(f"--mode={mode}", "--workdir=gs://bucket/run", export__dtype="bfloat16")
seen["in bucket"] = run("--workdir=gs://bucket/run", rl__steps=5)
Path(f"seen{HOST}.json").write_text(json.dumps(seen))
