"""Resumes a `gs://` workdir from every state that a kill could leave, on a stand-in for the store.

  python -m benchmarks.bucket_kills [--every=10]

An object appears whole or not at all, so those states are the prefixes of an unbroken run's
changes. From each, the same command must end as that run did.
"""

import argparse
import contextlib
import io
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import fake_gcs, kills

WORKDIR = f"gs://{fake_gcs.BUCKET}/run"
_KEYS = (
  *("supervised.steps=0", "optimizer.name=adamw", "objective.kl_coefficient=0"),
  *("rl.steps=3", "eval.every=3", "checkpoint.every=2", "checkpoint.keep=1"),
)


def replay(store: fake_gcs.Store, changes: Sequence[tuple[str, bytes | None]]) -> None:
  """Leaves only what these changes made, less the lock, whose expiry would take a while."""
  store.objects.clear()
  for name, content in changes:
    store.set(name, None if name.endswith("/.lock") else content)


def download(store: fake_gcs.Store, folder: Path) -> Path:
  """Copies the bucket into a new folder, and returns the workdir there."""
  for name, (_, content) in store.objects.items():
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content)
  return folder / "run"


def _main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--every", type=int, default=10, help="Among Orbax's files, try every Nth.")
  every = parser.parse_args().every
  with fake_gcs.serving() as store, tempfile.TemporaryDirectory() as name:
    os.environ.update(fake_gcs.client_environment(store.address))
    os.environ.update(JAX_COMPILATION_CACHE_DIR=f"{name}/cache")
    os.environ.update(JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    from rl_lm.main import main

    flags = [f"--config={kills.write_inputs(Path(name))}", f"--workdir={WORKDIR}"]
    flags += [f"--config.{key}" for key in _KEYS]

    def train(label: str) -> Path:
      with contextlib.redirect_stdout(io.StringIO()):
        if status := main(flags):
          raise SystemExit(f"The run {label} ended with status {status}.")
      return download(store, Path(name, label))

    whole = train("unbroken")
    changes = [change for change in store.history if not change[0].endswith("/.lock")]
    counts = [n for n, (key, _) in enumerate(changes, 1) if "/arrays/" not in key or n % every == 0]
    wrong = 0
    for count in counts:
      replay(store, changes[:count])
      if found := kills.differences(train(f"after change {count}"), whole):
        wrong += 1
        print(f"After change {count}, to {changes[count - 1][0]}: {found}", flush=True)
    print(f"{len(counts)} of {len(changes)} states resumed, and {wrong} ended differently.")
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
  _main()
