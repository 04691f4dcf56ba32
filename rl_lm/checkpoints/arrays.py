"""Trees of arrays to and from a folder. This is the only module that calls Orbax."""

from collections.abc import Mapping
from pathlib import Path

import orbax.checkpoint.experimental.v1 as ocp

from rl_lm.types import PyTree


def save(folder: Path, trees: Mapping[str, PyTree]) -> None:
  """Writes named trees into a new folder. The arrays must not be donated meanwhile."""
  context = ocp.Context()
  context.asynchronous.timeout_secs = 24 * 3600  # A slow disk is not a failure.
  # Floats hardly compress, and compressing would hold most of a second copy in memory.
  context.array.saving.use_compression = False
  context.array.saving.use_replica_parallel = False  # It would compute on this thread.
  with context:
    ocp.save_checkpointables(folder, dict(trees))
  for marker in folder.glob("commit_success.txt"):
    marker.write_text("")  # It names an absolute path, and workdirs get moved and shared.


def load(folder: Path, abstract: Mapping[str, PyTree]) -> dict[str, PyTree]:
  """Reads the named trees with the shardings of `abstract`, whatever devices wrote them."""
  return ocp.load_checkpointables(folder, dict(abstract))
