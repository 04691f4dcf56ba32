"""A workdir may come from anyone, so its saved config runs no code and calls no server unasked."""

from pathlib import Path

from absl import flags
from ml_collections import ConfigDict

from rl_lm.config import SEAM_KEYS, flatten
from rl_lm.errors import UserError
from rl_lm.judge_options import keys_needing_trust

_SAMPLED = (
  *("rollout.environment", "tools.functions", "visit.user"),
  *("data.row_function", "timed_lines.counter"),
)
_REWARDS_OWN = ("retrieval.retriever", "retrieval.ranker", "homura.embedder")
# The keys that can name code, among those that each mode reads.
_CODE_KEYS = {
  "eval": ("reward.name", "reward.checker", "eval.figures", *_REWARDS_OWN, *_SAMPLED),
  "cascade": ("reward.checker", *_SAMPLED),
  "sample": _SAMPLED,
}
_PLANNED = ("advantage.name", "rollout.collector", "optimizer.name", "supervised.optimizer.name")
_EVALUATION_SEAMS = ("eval.collector", "objective.", "best_of_n.")


def check_trust(saved: Path, mode: str, config: ConfigDict, overridden: flags.FlagValues) -> None:
  """Refuses what a workdir's own config would have this mode run or call, unless a flag sets it."""
  settings, code_keys = dict(flatten(config)), _CODE_KEYS.get(mode, ())
  if mode == "plan":
    code_keys = (*(key for key in SEAM_KEYS if key.startswith("objective.")), *_PLANNED)
  elif config.eval.collector:  # It may need the objective's heads, in any mode that loads weights.
    code_keys += tuple(key for key in SEAM_KEYS if key.startswith(_EVALUATION_SEAMS))
    # A scorer is built as a reward.
    code_keys += ("reward.checker", *_REWARDS_OWN) if mode == "sample" else ()
  code_keys += ("model.new_tokens",)  # Any mode may open a model that has no checkpoint.
  risks = {key: "names code as" for key in code_keys if ":" in str(settings.get(key))}
  if mode == "eval" or (mode == "sample" and config.eval.collector):
    risks |= dict.fromkeys(keys_needing_trust(settings), "sets")
  elif config.data.row_function and "data.row_function" in code_keys:  # It may ask a model too.
    risks |= {key: "sets" for key in keys_needing_trust(settings) if not key.startswith("judge.")}
  for key, does in risks.items():
    if f"config.{key}" not in overridden:
      raise UserError(
        f"{saved} {does} {key}: {config[key]!r}. A workdir's code never runs unasked, nor does it "
        f"choose where your keys and texts go. If you trust it, add --config={saved}, or set "
        f"--config.{key} yourself."
      )
