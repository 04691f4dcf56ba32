"""Runs one mode. Those that write the model or its results hold the workdir's lock."""

from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

import rl_lm
from rl_lm import hosts
from rl_lm.checkpoints.lock import locked
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import inspect_model
from rl_lm.commands.sweep import sweep
from rl_lm.commands.train import train
from rl_lm.commands.trained import find_trained
from rl_lm.evaluation.report import write_report


def run_mode(
  mode: str, config: ConfigDict, path: str | None, model_named: bool, /, **arguments: Any
) -> None:
  """`arguments` are the mode's own flags. Only `sample` and `cascade` need no workdir."""
  if mode == "cascade" and not path:
    from rl_lm.commands.cascade import print_answers

    print_answers(config, **arguments)
  elif mode in ("eval", "sample", "export") or not path:
    _use_model(mode, config, Workdir(path) if path else None, model_named, **arguments)
  elif mode == "train":
    train(config, path)
  elif mode == "report":
    _say(write_report(Workdir(path).path, **arguments))
  elif mode == "sweep":
    study = sweep(config, path, **arguments)
    report = write_report(Workdir(path).path)
    _say(f"{study.summary()}\n\nThe plot and the report are in {report.parent}")
  elif mode == "merge":
    rl_lm.merge(workdir=path, dtype=config.export.dtype, **arguments)
  elif mode == "diagnose":
    rl_lm.diagnose(workdir=path, dtype=config.export.dtype, **arguments)
  elif mode == "frontier":
    rl_lm.frontier(config, path, **arguments)
  else:
    rl_lm.cascade(config, path, **arguments)


def _use_model(
  mode: str,
  config: ConfigDict,
  workdir: Workdir | None,
  model_named: bool,
  checkpoint: str | None = None,
  prompts: Sequence[str] = (),
) -> None:
  if mode == "sample" or not workdir:
    inspect_model.sample(config, find_trained(config, workdir, model_named, checkpoint), prompts)
    return
  with locked(workdir.path):
    command = inspect_model.evaluate if mode == "eval" else inspect_model.export
    command(config, workdir, find_trained(config, workdir, model_named, checkpoint))


def _say(text: object) -> None:
  if hosts.is_first():
    print(text)
