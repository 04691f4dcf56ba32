"""TaoSR-AGRL: grading by a rule table, with rule-aware rewards and adaptive guided replay.

Yang, Jin et al., arXiv 2510.08048. docs/taosr_agrl.md says where we depart from it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lm.data.store import Examples
from rl_lm.options import check_within
from rl_lm.recipes.rlvr import warm_start
from rl_lm.recipes.taosr_agrl.replay import with_hint
from rl_lm.recipes.taosr_agrl.rows import check_rows_are_graded, telling
from rl_lm.recipes.taosr_agrl.rules import RuleTable, table_of
from rl_lm.recipes.taosr_agrl.selection import Selection, selected
from rl_lm.recipes.taosr_agrl.wording import hint
from rl_lm.rollout.fitting import fitting
from rl_lm.rollout.seams import declares
from rl_lm.rollout.seeds import Stream
from rl_lm.training.job import Job
from rl_lm.training.rl import train_rl
from rl_lm.types import Example

_JOINING_TOKENS = 8  # The blank line before a hint, and tokens that split otherwise beside it.


@declares(warm_start_keys=("taosr_agrl.hinted_share",))
def taosr_agrl(
  job: Job,
  *,
  hinted_share: float = 0.25,
  offline_samples: int = 8,
  offline_prompts: int = 20_000,
  keep_unsolved: bool = False,
  balance: float = 1.0,
) -> dict[str, Any]:
  """Teaches the form of a response, selects the prompts, and trains on them as `rlvr` does.

  Args:
    job: The run.
    hinted_share: Of the warm start's prompts. A small model must be shown how to use a hint.
    offline_samples: Responses to each prompt. It is dropped if all or none are right. 0 is off.
    offline_prompts: The most prompts to try so, drawn at random. No other is kept. 0 is all.
    keep_unsolved: Whether a prompt stays if no response is right.
    balance: The most prompts of one grade, as a multiple of the rarest grade's. 0 is off.
  """
  config = job.config
  check_rows_are_graded(config)
  check_within(0, 1, "taosr_agrl", hinted_share=hinted_share)
  table = table_of(config)
  selection = Selection(offline_samples, offline_prompts, keep_unsolved, balance)
  examples = _with_room_for_hints(job, "data.train", job.examples, table)

  rl = job.stage("rl", config.rl.steps)
  if not rl.started:
    shown = _with_room_for_hints(job, "supervised.data", job.demonstrations, table)
    shown = with_some_hints(shown, table, hinted_share, config.seed)
    warm_start(dataclasses.replace(job, demonstrations=shown))
    selection.make(job, examples)
    job.evaluate_before()
  method = job.method_on(Examples(examples[place] for place in selected(job)))
  train_rl(job.run, rl, method, config)
  return job.finish()


def with_some_hints(
  examples: Sequence[Example], table: RuleTable, share: float, seed: int
) -> Sequence[Example]:
  """Gives that share of the examples a hint, on a random choice of their gold grades."""
  random = np.random.default_rng((seed, Stream.GUIDED))

  def hinted(example: Example) -> Example:
    names = list(telling(table, example))
    chosen = random.permutation(len(names))[: random.integers(len(names)) + 1]
    return with_hint(example, [names[place] for place in sorted(chosen)])

  return Examples(hinted(e) if random.random() < share else e for e in examples)


def _with_room_for_hints(
  job: Job, name: str, examples: Sequence[Example], table: RuleTable
) -> Sequence[Example]:
  """A hint may pass `rollout.max_prompt_tokens`, but not the end of the model's context."""
  rollout, longest = job.config.rollout, len(job.run.tokenizer.encode(hint(table.grades)))
  room = job.run.decoder.arch.context_length - rollout.max_new_tokens - longest - _JOINING_TOKENS
  if room >= rollout.max_prompt_tokens:
    return examples
  return fitting(f"{name}, which need room for a hint", examples, job.encode, room)
