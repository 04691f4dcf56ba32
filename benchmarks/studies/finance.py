"""The three paradigms and their controls, on synthetic markets with a signal and without.

  python -m benchmarks.studies.finance FOLDER [validation]

A seed has its own markets, all start from one warm start, and every agent trains on as many days.
Settings were chosen on validation days of seed 0, whose markets are not tested. `strong` was
included once the test results of `signal` were known, as the controls learn little there.
"""

import functools
import sys
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import rl_lm
from rl_lm.checkpoints.files import read_json
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.evaluation.studies import Figures
from rl_lm.recipes.finance.folds import Folds
from rl_lm.recipes.finance.measures import sharpe
from rl_lm.recipes.finance.options import LEARNERS, RULES
from rl_lm.recipes.finance.synthetic import draw_regimes, synthetic_market

SEEDS = {"validation": (0,), "test": (1, 2, 3, 4, 5)}
SHARED: dict[str, Any] = {
  "model.scratch": {"layers": 2, "width": 32, "heads": 4},
  "supervised": {"steps": 500, "batch_size": 16},
  "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2, "decay": "cosine"},
  "supervised.optimizer.warmup_steps": 10,
  "finance": {"agents": (*RULES, *LEARNERS), "lags": 5, "check_causality": False},
  # An order ends as a question about tone does, so that what is learnt of one serves the other.
  "finance.policy_prompt": "{returns}{position:.1} {texts}?",
  "finance.tone_share": 0.3,
  "market.days": 4260,
  "folds": {"count": 2, "train": 2000, "validation": 250},
  "rollout": {"prompts_per_step": 64, "max_rows": 256},
  "rl": {"steps": 64, "microbatch_tokens": 1024},
  "agent.rollout_steps": 512,
  "optimizer.learning_rate": 3e-3,
  "checkpoint.every": 0,
  "log.groups": 0,
}
MARKETS: dict[str, dict[str, Any]] = {
  "signal": {"market.drift": 0.002, "finance.check_causality": True},
  "strong": {"market.drift": 0.005, "finance.plausible_sharpe": 8.0},
  "null": {"market.drift": 0.0},
  "leak": {
    **{"market.drift": 0.0, "folds.count": 1, "market.days": 2760, "rl.steps": 16},
    "finance": {"agents": LEARNERS, "plant_leak": True, "check_causality": True},
  },
}
_UNTRAINED = {"rl.steps": 0, "finance.agents": ("policy",), "finance.check_causality": False}
COSTS = ("turnover", "drawdown", "training_seconds", "lm_calls_training", "lm_calls_trading")
PAIRS = (("feature", "prices"), ("auxiliary", "words"), ("policy", "untrained"))


def references(config: ConfigDict) -> Figures:
  """Returns the Sharpe ratios of two rules that are told the truth, on the traded days."""
  days, folds = config.market.days, Folds(**config.folds).over(config.market.days)
  changes = synthetic_market(days, config.market.drift, config.seed).changes
  blocks = [np.array(getattr(fold, config.finance.block)) for fold in folds]

  def ratio(positions: np.ndarray) -> float:
    costs = (config.finance.cost * abs(np.diff(positions[b], prepend=0)) for b in blocks)
    gains = [positions[b] * changes[b + 1] - cost for b, cost in zip(blocks, costs, strict=True)]
    return sharpe(np.concatenate(gains))

  regimes, tones, _ = draw_regimes(days + 1, config.seed)
  return {"true tone": ratio(tones), "true regime": ratio(regimes)}


def trial(config: ConfigDict, workdir: Path, seed: int) -> Figures:
  """An agent's name alone stands for its Sharpe ratio."""
  config = changed(config, {"seed": seed})
  try:
    rl_lm.train(config, workdir)
  except UserError:
    if not (config.finance.plant_leak and (workdir / "finance.json").exists()):
      raise
  results = read_json(workdir / "finance.json")
  agents = results["agents"]
  found = {name: agent["sharpe"] for name, agent in agents.items()}
  if config.market.drift:
    untrained = rl_lm.train(changed(config, _UNTRAINED), workdir / "untrained")
    found["untrained"] = untrained["agents"]["policy"]["sharpe"]
    found |= {f"{a} - {b}": found[a] - found[b] for a, b in PAIRS} | {**references(config)}
  if verdicts := results["causality"].values():
    found["failed the check"] = sum(verdict != "passed" for verdict in verdicts)
  for key in COSTS:
    found |= {f"{name} {key}": agents[name][key] for name in LEARNERS}
  return found


def main(folder: Path, split: str = "test") -> None:
  config = changed(rl_lm.load_config("finance:tiny"), SHARED)
  only_warm = {"rl.steps": 0, "finance.agents": ("prices",), "finance.block": "validation"}
  rl_lm.train(changed(config, only_warm), folder / "warm")
  warm = {"model.name": str(folder / "warm/hf"), "supervised.steps": 0, "finance.block": split}
  config = changed(config, warm)
  arms = {name: functools.partial(trial, changed(config, keys)) for name, keys in MARKETS.items()}
  study = rl_lm.sweep(config, folder / split, arms, SEEDS[split])
  print(study.table([name for name in study.names if not name.endswith(COSTS)]))
  for cost in COSTS:
    print(study.table([f"{name} {cost}" for name in LEARNERS]))


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
