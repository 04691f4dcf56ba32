"""Refuses to train where that would overwrite files, or mix two runs."""

import json
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from rl_lm.checkpoints.workdir import Workdir
from rl_lm.config import flatten, load_config
from rl_lm.errors import UserError

# These change the weights by rounding at most, and `rl.steps` only adds to the run.
_FREE = (
  *("rl.steps", "rl.microbatch_tokens", "rollout.max_rows", "model.remat", "mesh."),
  *("checkpoint.", "log.", "export.", "eval.every", "optimizer.measure_spectrum_every"),
)
# Until RL has a checkpoint, only what shaped the warm start is fixed.
_WARM_START = (
  *("seed", "recipe", "model.", "supervised.", "data.chat", "data.system_prompt"),
  *("data.instruction", "rollout.max_prompt_tokens", "reward.answer_format", "eval.level_field"),
)


def check_can_train(workdir: Workdir, config: ConfigDict) -> None:
  """Checks that the folder is free, or holds a run of this config."""
  if not workdir.has_checkpoint:
    _check_is_free(workdir)
    return
  _check_unchanged(workdir, dict(flatten(load_config(workdir.config))), dict(flatten(config)))
  reached = max(workdir.saved_steps("rl"), default=0)
  if reached > config.rl.steps:
    raise UserError(
      f"rl.steps is {config.rl.steps}, but {workdir.path} has reached step {reached}. "
      "Raise it, or choose a new workdir."
    )


def check_same_inputs(workdir: Workdir, inputs: Mapping[str, str]) -> None:
  """Checks what the config does not show: the data's contents, and the seams given in Python."""
  if workdir.has_checkpoint:
    _check_unchanged(workdir, json.loads(workdir.inputs.read_text()), inputs)


def _check_is_free(workdir: Workdir) -> None:
  results = [workdir.hf, *workdir.evaluations.glob("test-[1-9]*.json")]
  if not any(workdir.evaluations.glob("eval-*.json")):  # `--mode=eval` keeps its result there too.
    results.append(workdir.eval)
  # A run that stopped before its first checkpoint leaves these, and may start again.
  leftovers = ("config.json", "metrics.jsonl", "samples.jsonl", "report.html", "supervised")
  if not workdir.inputs.exists():
    results += [workdir.checkpoints, *(workdir.path / name for name in leftovers)]
  if taken := [path for path in results if path.exists()]:
    raise UserError(f"Training would overwrite {taken[0]}. Choose a new workdir.")


def _check_unchanged(workdir: Workdir, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
  fixed = "" if workdir.saved_steps("rl") else _WARM_START
  changes = [
    f"{key} was {saved.get(key)!r} and is now {now.get(key)!r}"
    for key in {**saved, **now}
    if key.startswith(fixed)
    and not key.startswith(_FREE)
    and json.dumps(saved.get(key)) != json.dumps(now.get(key))
  ]
  if changes:
    raise UserError(
      f"{workdir.path} holds another run: {'; '.join(changes)}. "
      "Resume it as it was started, or choose a new workdir."
    )
