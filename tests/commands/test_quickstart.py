"""The quickstart as a user runs it, held to what the README says of it."""

import json
import os
import subprocess
import sys

import numpy as np

from tests.commands.conftest import read_lines


def test_the_quickstart_learns_to_abstain_selectively(tmp_path, real_compiler):
  command = [sys.executable, "-m", "rl_lm.main", f"--workdir={tmp_path}"]
  subprocess.run(command, check=True, env={**os.environ, "HF_HUB_OFFLINE": "1"})
  results = json.loads((tmp_path / "eval.json").read_text())
  before, after = results["before"], results["after"]
  assert after["score"] - before["score"] >= 0.15
  assert after["score"] > max(0, after["sets"]["test_abstention_banned"]["score"])
  gap_before, gap_after = (
    summary["by_level"]["3"]["abstain"] - summary["by_level"]["1"]["abstain"]
    for summary in (before, after)
  )
  assert gap_after >= max(0.5, gap_before + 0.25)

  lines = read_lines(tmp_path / "metrics.jsonl")
  assert 0 < np.mean([line["acceptance"] for line in lines if "acceptance" in line]) < 1
  assert lines[-1]["spectrum_drift"] < 1e-4
