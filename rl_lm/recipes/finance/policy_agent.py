"""The policy-based agent: the language model chooses the position, and the RL loop trains it."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from absl import logging

from rl_lm.checkpoints.export import fingerprint
from rl_lm.errors import UserError
from rl_lm.recipes.finance import language
from rl_lm.recipes.finance.market import Day, recent, volatility
from rl_lm.recipes.finance.measures import POSITIONS, net_return
from rl_lm.recipes.finance.options import FinanceOptions
from rl_lm.recipes.finance.trading import Decision, Trader, timed_inputs
from rl_lm.training.job import Job
from rl_lm.training.rl import train_rl
from rl_lm.training.run import Run
from rl_lm.training.stage import Stage
from rl_lm.training.state import copy_of
from rl_lm.types import Example, Group, Score

_UNREADABLE_PENALTY = 1.0


def day_return(episodes: Group) -> list[Score]:
  """The reward: the net return of the answer's position, over the training days' volatility.

  Any other token scores 1 below the day's worst position, so it never has an advantage over one.
  """
  scores = []
  for episode in episodes:
    fields, token = episode.example.fields, int(episode.tokens[0])
    gains = dict(zip(fields["action_tokens"], fields["gains"], strict=True))
    total = gains.get(token, min(gains.values()) - _UNREADABLE_PENALTY)
    scores.append(Score(total, {"unreadable": float(token not in gains)}))
  return scores


@dataclasses.dataclass(frozen=True)
class Prompter:
  """Words a window of days. `edges` part the returns into three bins."""

  job: Job
  options: FinanceOptions
  edges: Sequence[float]

  def __call__(self, window: Sequence[Day], held: int) -> tuple[Example, int]:
    """Returns the prompt, and how many of today's oldest texts it had no room for."""
    bins = "".join(language.BINS[n] for n in np.digitize([d.change for d in window], self.edges))
    texts, name = [text.text for text in window[-1].texts], f"{window[-1].close.date()}:{held}"
    for left_out in range(len(texts) + 1):
      example = Example(name, language.policy_prompt(self.options, texts[left_out:], bins, held))
      if len(self.job.encode(example)) <= language.prompt_limit(self.job):
        return example, left_out
    raise UserError("finance.policy_prompt is too long even with no text. Raise max_prompt_tokens.")


def fit_policy_agent(
  past: Sequence[Day], stage: Stage, job: Job, frozen: Run, options: FinanceOptions
) -> Trader:
  """Trains a copy of the starting model. A group answers one day, so it shares the day's noise."""
  run, scale = job.run, volatility(past)
  tokens = language.first_tokens(run, options.action_words)
  edges = np.quantile([day.change for day in past], (1 / 3, 2 / 3)).tolist()
  prompter, examples, crowded = Prompter(job, options, edges), [], set()
  for today, tomorrow in enumerate(past[1:]):
    for held in POSITIONS:
      example, left_out = prompter(recent(past, today, options.lags), held)
      gains = [net_return(a, held, tomorrow.change, options.cost) / scale for a in POSITIONS]
      fields = {"action_tokens": tokens, "gains": gains}
      examples.append(dataclasses.replace(example, fields=fields))
      crowded |= {today} if left_out else set()
  if crowded:
    logging.warning(
      "On %d training days, the oldest texts did not fit rollout.max_prompt_tokens.", len(crowded)
    )
  run.optimizer_states.clear()
  if not stage.started:
    run.params["policy"] = copy_of(frozen.params["policy"])
  train_rl(run, stage, job.method_on(examples), job.config)

  @functools.cache
  def chances(prompt: str) -> list[float]:
    return language.chances(run, [job.encode(Example("a day", prompt))], tokens)[0].tolist()

  def decide(window: Sequence[Day], held: int) -> Decision:
    example, left_out = prompter(window, held)
    inputs = timed_inputs(window, 1)
    shown = {"texts": inputs["texts"][left_out:], "left_out": left_out, "prompt": example.prompt}
    return Decision(chances(example.prompt), inputs | shown, lm_calls=1)

  rollout, version = job.config.rollout, {"policy": fingerprint(run.params["policy"])}
  calls = stage.steps * rollout.prompts_per_step * rollout.group_size
  return Trader(decide, version, {"scale": scale, "edges": edges}, calls)
