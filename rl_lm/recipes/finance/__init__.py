"""Three ways to join a language model and RL, on one walk-forward trading benchmark.

The model gives features, shapes the reward, or is the policy. See docs/finance.md.
"""

import datetime
from typing import Any

from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.agents import PpoOptions
from rl_lm.checkpoints import files
from rl_lm.checkpoints.export import export_model
from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.model.hub import SCRATCH
from rl_lm.options import from_options
from rl_lm.recipes.finance import causality, language, results
from rl_lm.recipes.finance.folds import Folds
from rl_lm.recipes.finance.market import Market
from rl_lm.recipes.finance.options import LEARNERS, RULES, FinanceOptions, MarketOptions
from rl_lm.recipes.finance.reading import parsed
from rl_lm.recipes.finance.walk import Trail, Walker
from rl_lm.training.job import Job

_LESSON_KEYS = ("tone_prompt", "policy_prompt", "tone_words", "action_words", "tone_share", "lags")


class Finance:
  """The recipe: a warm start, the causality check's rerun, and then each agent on each fold."""

  makes_examples = True

  def __init__(self, *, config: ConfigDict, **options: Any) -> None:
    self._config, self._options = config, from_options(FinanceOptions, "finance", options)
    self._ppo = from_options(PpoOptions, "agent", options_of(config, "agent"))
    self._agents = [name for name in (*RULES, *LEARNERS) if name in self._options.agents]
    self._check_config()
    cutoff = self._options.knowledge_cutoff
    self._cutoff = parsed("finance.knowledge_cutoff", datetime.date, cutoff) if cutoff else None
    self._source = from_options(MarketOptions, "market", options_of(config, "market"))
    self._market = self._source.open(config.seed)
    folds = from_options(Folds, "folds", options_of(config, "folds"))
    self._folds = folds.over(len(self._market.closes) - 1)
    self._blocks: list[range] = [getattr(fold, self._options.block) for fold in self._folds]

  def resume_inputs(self) -> dict[str, str]:
    """More steps would not reach the folds that have traded."""
    inputs = {"the market": self._market.digest(), "the budget": f"{self._config.rl.steps} steps"}
    if self._config.supervised.steps:  # Named so, they are fixed once the warm start has begun.
      for key in _LESSON_KEYS:
        inputs[f"supervised.data's setting finance.{key}"] = str(getattr(self._options, key))
    return inputs

  def __call__(self, job: Job) -> dict[str, Any]:
    options, days = self._options, self._seen(self._market).days
    for words in (options.tone_words, options.action_words):
      language.first_tokens(job.run, words)  # A clash shows now, and not after the small agents.
    if {"auxiliary", "feature"} & {*self._agents}:
      language.check_texts_fit(job, options, [text for day in days for text in day.texts])
    frozen, last = language.starting_model(job, options), f"fold_{len(self._folds) - 1}"
    walker = Walker(
      job, options, self._ppo, frozen, language.ToneReader(job, frozen, options), last
    )
    reruns = self._rerun(walker) if options.check_causality else {}
    trails: dict[str, list[Trail]] = {agent: [] for agent in self._agents}
    for number, (fold, block) in enumerate(zip(self._folds, self._blocks, strict=True)):
      for agent, own in trails.items():
        own.append(walker.walk(agent, f"fold_{number}", days, fold.train, block))
    if "policy" not in trails:
      source = f"supervised/{job.config.supervised.steps}"
      export_model(job.workdir, job.card, frozen.params["policy"], job.config.export.dtype, source)
    differences = {
      agent: causality.first_difference(trails[agent][0].records, rerun.records)
      for agent, rerun in reruns.items()
    }
    return self._report(job, trails, differences)

  def _seen(self, market: Market) -> Market:
    return causality.with_leak(market, self._config.seed) if self._options.plant_leak else market

  def _rerun(self, walker: Walker) -> dict[str, Trail]:
    """Fits the first fold and trades the first day of its block, with noise after that day.

    With a later day, fitting on the traded days before it would pass.
    """
    block = self._blocks[0][:1]
    other = self._seen(causality.with_other_future(self._market, block[-1], self._config.seed))
    train = self._folds[0].train
    return {agent: walker.walk(agent, "rerun", other.days, train, block) for agent in self._agents}

  def _report(
    self, job: Job, trails: dict[str, list[Trail]], differences: dict[str, str | None]
  ) -> dict[str, Any]:
    agents = {agent: results.summary(own) for agent, own in trails.items()}
    traded = [self._market.closes[day] for block in self._blocks for day in block]
    cautions = list(results.agent_cautions(agents, self._options.plausible_sharpe))
    if not self._source.is_synthetic and self._config.model.name != SCRATCH:
      cautions += results.memory_cautions(traded, self._cutoff)
    found = {
      "block": self._options.block,
      "days": len(traded),
      "agents": agents,
      "causality": {agent: difference or "passed" for agent, difference in differences.items()},
      "cautions": cautions,
    }
    files.write_json(job.workdir.path / "finance.json", found)
    ratios = {f"{agent} sharpe": own["sharpe"] for agent, own in agents.items()}
    files.write_json(job.workdir.path / "figures.json", ratios)
    if hosts.is_first():
      print(results.table(found))
      for caution in cautions:
        logging.warning("%s", caution)
    if leaks := [f"for {agent}, {what}" for agent, what in differences.items() if what]:
      raise UserError(
        f"The causality check failed: with only later data replaced, {'; '.join(leaks)}. So the "
        f"results look ahead. Compare rerun and fold_0 in {job.workdir.path / 'audit'}."
      )
    return found

  def _check_config(self) -> None:
    config, size = self._config, self._ppo.rollout_steps
    if unread := [key for key in ("train", "eval", "validation") if config.data[key]]:
      raise UserError(
        f"The recipe finance does not read data.{unread[0]}. Name your files in market.prices and "
        "market.texts."
      )
    if not {*LEARNERS} & {*self._agents}:
      raise UserError(f"finance.agents has none that learns. Add one of {', '.join(LEARNERS)}.")
    if config.rollout.max_new_tokens != 1:
      raise UserError("An action is one token. Set rollout.max_new_tokens=1.")
    budget = config.rl.steps * config.rollout.prompts_per_step * config.rollout.group_size
    if budget % size:
      raise UserError(
        f"Every agent trains on rl.steps x rollout.prompts_per_step x rollout.group_size = "
        f"{budget} days, which must be a multiple of agent.rollout_steps ({size})."
      )
