"""Refuses to train where that would overwrite files, or mix two runs."""

import collections
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from rl_lm.checkpoints import bucket, sharing
from rl_lm.checkpoints.export import read_origin
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.config import default_config, flatten
from rl_lm.errors import UserError
from rl_lm.judge_options import operational_keys
from rl_lm.model.hub import SCRATCH

# These change the weights by rounding at most, add to the run, or get it past a failing reward.
_FREE = (
  *(
    "rl.steps",
    "rl.microbatch_tokens",
    "rollout.max_rows",
    "rollout.reply_wait_tokens",
    "model.remat",
    "mesh.",
  ),
  *("checkpoint.", "log.", "export.", "eval.every", "optimizer.measure_spectrum_every"),
  *(
    "reward.timeout",
    "reward.patience",
    "reward.allow_none",
    "tools.timeout",
    "tools.workers",
    "code.workers",
    "verifier.workers",
    "verifier.cache",
    "retrieval.cache",
    "media.cache",
  ),
)
# Until a later stage has a checkpoint, only what shaped the warm start is fixed.
WARM_START = (
  *("seed", "recipe", "model.", "supervised.", "data.chat", "data.system_prompt"),
  *("data.instruction", "rollout.max_prompt_tokens", "reward.answer_format", "eval.level_field"),
  *("media.", "tools.", "rollout.environment", "rollout.max_observation_tokens"),
)
# What a run leaves if it stops before its first checkpoint. It may then start again.
_LEFTOVERS = (
  *("config.json", "metrics.jsonl", "samples.jsonl", "report.html", "supervised/*.jsonl"),
  *("checkpoints/*", "evaluations/test-*.json", "evaluations/validation-*.json"),
)
_BETWEEN_PATHS = r"\s*[,=]\s*|@\w+\s*(?=,|$)|\bcollection:"
_OUR_NAMES = re.compile(
  r"(hf|checkpoints|config\.json|eval\.json|metrics\.jsonl|samples\.jsonl)(\.partial)?"
  r"|synthetic_pairs|selected_pairs"
  r"|judge_labels|self_feedback"
)


@sharing.by_first
def check_can_train(workdir: Workdir, config: ConfigDict) -> None:
  """Checks that the folder is free, or holds a run of this config."""
  check_inputs_are_safe(workdir, config)
  if not workdir.has_checkpoint:
    _check_is_free(workdir)
    return
  # A key that is newer than the run was at its default.
  saved = dict(flatten(default_config())) | dict(flatten(workdir.read_identity()["config"]))
  _check_unchanged(workdir, saved, dict(flatten(config)))
  reached = max(workdir.store.steps("rl"), default=0)
  if reached > config.rl.steps:
    raise UserError(
      f"rl.steps is {config.rl.steps}, but {workdir.path} has reached step {reached}. "
      "Raise it, or choose a new workdir."
    )
  if (finished := _finished_step(workdir)) > reached and not _rl_was_damaged(workdir):
    raise UserError(
      f"{workdir.path} holds a finished run whose checkpoints/rl/{finished} is gone. Training "
      "would overwrite its logs. Choose a new workdir."
    )
  held = collections.Counter(checkpoint.path.parent for checkpoint in workdir.store.all())
  # One more than `keep` is usual, as the best is kept too.
  if config.checkpoint.keep < min(saved["checkpoint.keep"], max(held.values()) - 1):
    raise UserError(
      f"checkpoint.keep was {saved['checkpoint.keep']} and is now {config.checkpoint.keep}, which "
      f"would delete checkpoints in {workdir.checkpoints}. Set it back, or delete them yourself."
    )


@sharing.by_first
def check_same_inputs(workdir: Workdir, inputs: Mapping[str, str]) -> None:
  """Checks what the config does not show: the data's contents, and the seams given in Python."""
  if workdir.has_checkpoint:
    saved = workdir.read_identity()["inputs"]
    # Some workdirs say only that a seam was given, and not which.
    saved |= {key: now for key, now in inputs.items() if saved.get(key) == "given"}
    _check_unchanged(workdir, saved, inputs)


@sharing.by_first
def check_inputs_are_safe(workdir: Workdir, config: ConfigDict) -> None:
  """Checks that neither the model nor a data file lies where the workdir's own files go."""
  if bucket.holds(workdir.path):
    return  # Models and data are never read from there.
  root = workdir.path.resolve()
  for key, source in local_inputs(config):
    place = os.path.relpath(os.path.realpath(source), root).partition(os.sep)[0]
    if _OUR_NAMES.fullmatch(place) or (place, key) == (".", "model.name"):
      raise UserError(
        f"{key} is {source}, where the workdir {workdir.path} keeps its own files, so the run "
        "would overwrite it. Choose a new workdir."
      )


def local_inputs(config: ConfigDict) -> Iterator[tuple[str, str]]:
  """Yields each local model and data file that the config names, after its key."""
  for key in ("model.name", "data.train", "data.eval", "data.validation", "supervised.data"):
    for source in filter(os.path.exists, map(os.path.expanduser, _parts(config[key]))):
      yield key, source


def _parts(value: str) -> list[str]:
  """Returns what might be a path in a value such as `near=a.csv@test,far=b.csv`."""
  return [] if value == SCRATCH else [value, *re.split(_BETWEEN_PATHS, value)]


def _check_is_free(workdir: Workdir) -> None:
  patterns = ["hf", "evaluations/test-[1-9]*.json"]
  if not any(workdir.evaluations.glob("eval-*.json")):  # `--mode=eval` keeps its result there too.
    patterns.append("eval.json")
  if not workdir.identity.exists():
    patterns += _LEFTOVERS
  for pattern in patterns:
    for path in workdir.path.glob(pattern):
      if path.name != f"{workdir.identity.name}.partial":
        raise UserError(f"Training would overwrite {path}. Choose a new workdir.")


def _finished_step(workdir: Workdir) -> int:
  """Returns the last RL step that was exported or tested, or 0."""
  paths = [*workdir.exports.glob("*"), *workdir.evaluations.glob("test-*.json")]
  names = [str(read_origin(workdir).get("source")), *(path.name for path in paths)]
  found = (re.match(r"(?:rl|test)[-/](\d+)", name) for name in names)
  return max((int(match[1]) for match in found if match), default=0)


def _rl_was_damaged(workdir: Workdir) -> bool:
  return any(workdir.checkpoints.glob("rl/*.damaged-*"))


def _is_past_warm_start(workdir: Workdir) -> bool:
  stages = {checkpoint.path.parent.name for checkpoint in workdir.store.all()}
  return bool(stages - {"supervised"}) or _rl_was_damaged(workdir)


def _check_unchanged(workdir: Workdir, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
  fixed = "" if _is_past_warm_start(workdir) else WARM_START
  operational = operational_keys({**saved, **now})
  changes = [
    f"{key} was {_shown(saved.get(key))} and is now {_shown(now.get(key))}"
    for key in {**saved, **now}
    if key.startswith(fixed)
    and not key.startswith(_FREE)
    and key not in operational
    and _shown(saved.get(key)) != _shown(now.get(key))
  ]
  if changes:
    raise UserError(
      f"{workdir.path} holds another run: {'; '.join(changes)}. "
      "Resume it as it was started, or choose a new workdir."
    )


def _shown(value: Any) -> str:
  """Writes a value the same way before and after JSON has turned its tuples into lists."""
  return repr(json.loads(json.dumps(value)))
