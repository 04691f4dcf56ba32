"""Times the command line from its start to the end of the first RL step, on a million rows.

    python -m benchmarks.million_rows --format jsonl --words 45

The model is `scratch`, and the compilation cache is empty. One prompt in a thousand is too long.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_WORDS = ("Ava", "buys", "sells", "apples", "for", "each", "and", "then", "how", "many", "is", "of")


def _rows(count: int, words: int) -> Iterator[dict[str, Any]]:
  pick = random.Random(0)
  for number in range(count):
    story = " ".join(pick.choices(_WORDS, k=words if number % 1000 else 400))
    yield {"question": f"{story} {number} + 1?", "answer": str(number + 1)}


def write_data(path: Path, rows: Iterator[dict[str, Any]]) -> None:
  """Writes JSON Lines, CSV, or Parquet in verl's layout."""
  if path.suffix == ".parquet":
    import pyarrow
    import pyarrow.parquet

    nested = [
      {
        "prompt": [{"role": "user", "content": row["question"]}],
        "reward_model": {"style": "rule", "ground_truth": row["answer"]},
      }
      for row in rows
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(nested), path)
    return
  with path.open("w", newline="") as file:
    if path.suffix == ".csv":
      writer = csv.DictWriter(file, ["question", "answer"])
      writer.writeheader()
      writer.writerows(rows)
    else:
      file.writelines(f"{json.dumps(row)}\n" for row in rows)


def note_first_step(run: Any, metrics: Mapping[str, float]) -> None:
  """A hook that prints what the run has used so far."""
  status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
  print(
    f"First step done: {time.time() - float(os.environ['STARTED']):.1f} s wall, "
    f"{time.process_time():.1f} s CPU, {int(status['VmHWM'].split()[0]) / 1e3:.0f} MB at the peak"
  )


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
  parser.add_argument("--rows", type=int, default=1_000_000)
  parser.add_argument("--words", type=int, default=45, help="in a prompt")
  parser.add_argument("--format", choices=("jsonl", "csv", "parquet"), default="jsonl")
  parser.add_argument("flags", nargs="*", help="more flags for rl_lm.main, after --")
  args = parser.parse_args()
  with tempfile.TemporaryDirectory() as folder:
    data = Path(folder) / f"train.{args.format}"
    write_data(data, _rows(args.rows, args.words))
    print(f"{args.rows} rows, {data.stat().st_size / 1e6:.0f} MB", flush=True)
    settings = {
      "model.name": "scratch",
      "data.train": data,
      "rl.steps": 1,
      "rl.hooks": "benchmarks.million_rows:note_first_step",
      "rollout.max_new_tokens": 16,
    }
    command = [sys.executable, "-m", "rl_lm.main", "--config=grpo", f"--workdir={folder}/run"]
    command += [*(f"--config.{key}={value}" for key, value in settings.items()), *args.flags]
    extra = {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache", "STARTED": str(time.time())}
    subprocess.run(command, env={**os.environ, **extra}, check=True)


if __name__ == "__main__":
  main()
