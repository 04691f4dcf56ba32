"""Runs one mode. Those that write the model or its results hold the workdir's lock."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.checkpoints.lock import locked
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import inspect_model
from rl_lm.commands.train import train
from rl_lm.commands.trained import find_trained
from rl_lm.evaluation.report import write_report


def run_mode(
  mode: str,
  config: ConfigDict,
  path: str | None,
  model_named: bool,
  checkpoint: str | None,
  prompts: Sequence[str],
) -> None:
  """Only `sample` works without a workdir."""
  workdir = Workdir(path) if path else None
  if mode == "sample" or not workdir:
    inspect_model.sample(config, find_trained(config, workdir, model_named, checkpoint), prompts)
  elif mode == "train":
    train(config, workdir.path)
  elif mode == "report":
    report = write_report(workdir.path)
    if hosts.is_first():
      print(report)
  else:
    with locked(workdir.path):
      command = inspect_model.evaluate if mode == "eval" else inspect_model.export
      command(config, workdir, find_trained(config, workdir, model_named, checkpoint))
