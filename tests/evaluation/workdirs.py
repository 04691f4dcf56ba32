"""Writes the files of runs that never happened, for the report to read."""

import json

from rl_lm.checkpoints.files import write_json


def write_lines(path, records, tail=""):
  path.parent.mkdir(parents=True, exist_ok=True)
  path.write_text("".join(json.dumps(record) + "\n" for record in records) + tail)


def write_run(folder, metrics=(), samples=(), **files):
  """`evaluations__test_0={...}` writes evaluations/test-0.json."""
  write_lines(folder / "metrics.jsonl", metrics)
  write_lines(folder / "samples.jsonl", samples)
  for name, content in files.items():
    write_json(folder / f"{name.replace('__', '/').replace('_', '-')}.json", content)
  return folder


def sample(step=1, **fields):
  return {"step": step, "example": "t:1", "prompt": "p", "completion": "c", "reward": 1.0} | fields
