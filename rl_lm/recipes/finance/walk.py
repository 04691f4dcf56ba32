"""Fits an agent on one fold and trades the days after it, once, with an audit trail."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rl_lm.agents import PpoOptions
from rl_lm.checkpoints import files, sharing
from rl_lm.errors import UserError
from rl_lm.evaluation.studies import read_metric
from rl_lm.recipes.finance.language import ToneReader
from rl_lm.recipes.finance.market import Day
from rl_lm.recipes.finance.options import RULES, FinanceOptions
from rl_lm.recipes.finance.policy_agent import fit_policy_agent
from rl_lm.recipes.finance.small_agents import fit_small_agent
from rl_lm.recipes.finance.trading import rule, trade
from rl_lm.recipes.parts import write_rows
from rl_lm.training.job import Job
from rl_lm.training.run import Run


class Trail(NamedTuple):
  """One agent's fold: how it was fitted, and a record of each decision."""

  card: dict[str, Any]
  records: list[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Walker:
  """What all agents and folds share.

  Attributes:
    frozen: The language model after the warm start.
    last: The name of the last fold. Its policy-based agent is the run's RL stage, and is exported.
  """

  job: Job
  options: FinanceOptions
  ppo: PpoOptions
  frozen: Run
  reader: ToneReader
  last: str

  def walk(self, agent: str, fold: str, days: Sequence[Day], train: range, block: range) -> Trail:
    """Returns the trail in `audit/FOLD/`, which it first makes unless an earlier command did."""
    folder = self.job.workdir.path / "audit" / fold
    card, log = folder / f"{agent}.json", folder / f"{agent}.jsonl"
    # A rule has no checkpoint, and so nothing holds its settings fixed.
    if agent not in RULES and files.exists(card) and files.exists(log):
      return Trail(files.read_json(card), _read_records(log))
    trail = self._fit_and_trade(agent, fold, days, train, block)
    write_rows(log, trail.records)
    self.reader.save()
    files.write_json(card, trail.card)  # This comes last, as it marks the trail as whole.
    return trail

  def _fit_and_trade(
    self, agent: str, fold: str, days: Sequence[Day], train: range, block: range
  ) -> Trail:
    job, options, config = self.job, self.options, self.job.config
    if agent in RULES:
      records = trade(rule(agent, config.seed), days, block, options.lags, options.cost)
      return Trail({"lm_calls": 0, "seconds": 0.0}, records)
    past = days[train.start : train.stop + 1]
    if agent == "policy":
      stage = job.stage("rl" if fold == self.last else f"{fold}_{agent}", config.rl.steps)
      trader = fit_policy_agent(past, stage, job, self.frozen, options)
      if stage.name == "rl":
        job.finish()
    else:
      budget = config.rl.steps * config.rollout.prompts_per_step * config.rollout.group_size
      stage = job.stage(f"{fold}_{agent}", budget // self.ppo.rollout_steps)
      trader = fit_small_agent(agent, past, stage, self.reader, options, self.ppo, config.seed)
    logs = job.workdir.path if stage.name == "rl" else job.workdir.path / stage.name
    card = {
      "version": trader.version,
      "checkpoint": f"{stage.name}/{stage.steps}",
      "language_model": config.model.name,
      "trained_from": past[0].close.isoformat(),
      "trained_to": past[-1].close.isoformat(),
      "fitted": trader.fitted,
      "lm_calls": trader.lm_calls,
      "seconds": sharing.first(lambda: sum(read_metric(logs, "step_seconds").values())),
    }
    return Trail(card, trade(trader, days, block, options.lags, options.cost))


@sharing.by_first
def _read_records(path: Path) -> list[dict[str, Any]]:
  try:
    return [json.loads(line) for line in path.read_bytes().splitlines()]
  except ValueError as error:
    raise UserError(f"{path} is damaged: {error}. Delete it, and it is made again.") from None
