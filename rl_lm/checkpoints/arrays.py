"""Trees of arrays to and from a folder. This is the only module that calls Orbax."""

import json
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as v0
import orbax.checkpoint.experimental.v1 as ocp
from etils import epath

from rl_lm import hosts
from rl_lm.checkpoints import bucket, files, sharing
from rl_lm.types import PyTree


def save(folder: Path, trees: Mapping[str, PyTree]) -> None:
  """Writes named trees into a new folder. The arrays must not be donated meanwhile."""
  context = ocp.Context()
  context.asynchronous.timeout_secs = 24 * 3600  # A slow disk is not a failure.
  # Floats hardly compress, and compressing would hold most of a second copy in memory.
  context.array.saving.use_compression = False
  context.array.saving.use_replica_parallel = False  # It would compute on this thread.
  if hosts.count() > 1:
    _save_shards(folder, trees, context)
  else:
    with context:
      ocp.save_checkpointables(folder, dict(trees))
  # What Orbax writes there names an absolute path, and workdirs get moved and shared.
  files.write_bytes(folder / "commit_success.txt", b"")


def load(folder: Path, abstract: Mapping[str, PyTree]) -> dict[str, PyTree]:
  """Reads this host's shards of the named trees, whatever devices wrote them."""
  context = ocp.Context()
  # Or it would wait for the other hosts, even for one that has failed.
  context.multiprocessing.active_processes = {hosts.index()}
  context.multiprocessing.primary_host = hosts.index()
  with context:
    return ocp.load_checkpointables(folder, dict(abstract))


def _save_shards(folder: Path, trees: Mapping[str, PyTree], context: ocp.Context) -> None:
  """Writes what `save_checkpointables` does, through the handler beneath it.

  On several hosts that function runs a device program, which would cross those of the main thread,
  and after one host's failure it leaves the others waiting. The handler does neither.
  """
  options, types = context.array.saving, v0.type_handlers
  on_device = types.ArrayHandler(
    use_replica_parallel=options.use_replica_parallel,
    array_metadata_store=options.array_metadata_store,
  )
  registry = types.create_type_handler_registry(
    (jax.Array, on_device),
    (np.ndarray, types.NumpyHandler()),
    *((kind, types.ScalarHandler()) for kind in (int, float, np.number)),
  )
  handler = v0.PyTreeCheckpointHandler(
    use_zarr3=options.use_zarr3,
    use_compression=options.use_compression,
    type_handler_registry=registry,
    enable_pinned_host_transfer=False,
  )

  def write() -> None:
    with files.writing(folder):
      for name, tree in trees.items():
        if not bucket.holds(folder):
          (folder / name).mkdir(parents=True, exist_ok=True)
        handler.save(epath.Path(folder / name), args=v0.args.PyTreeSave(tree))

  def merge() -> None:
    with files.writing(folder):
      for name in trees:
        handler.finalize(epath.Path(folder / name))
    kind = ocp.handlers.PyTreeHandler
    handlers = dict.fromkeys(trees, f"{kind.__module__}.{kind.__qualname__}")
    metadata = json.dumps({"item_handlers": handlers}).encode()
    files.write_bytes(folder / "_CHECKPOINT_METADATA", metadata)
    files.write_bytes(folder / "orbax.checkpoint", b"")

  sharing.each(write)
  sharing.first(merge)
