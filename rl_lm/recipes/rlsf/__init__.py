"""RLSF (arXiv 2507.21931): a model learns from how sure it is of its answers. See docs/rlsf.md."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.options import check_at_least
from rl_lm.recipes.parts import draw
from rl_lm.recipes.rlhf import rlhf_from
from rl_lm.recipes.rlsf.collectors import ScaledReward
from rl_lm.recipes.rlsf.decoding import CotDecoding
from rl_lm.recipes.rlsf.preferences import Ranked, SelfFeedback, balanced
from rl_lm.recipes.rlvr import warm_start
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.seeds import Stream
from rl_lm.sampling import SamplingParams
from rl_lm.training.job import Job
from rl_lm.training.rl import train_rl


def rlsf(
  job: Job,
  *,
  prompts: int = 2048,
  branches: int = 10,
  min_gap: float = 0.01,
  only_extremes: bool = False,
  reward_steps: int = 320,
  pairs_per_step: int = 32,
  reward_learning_rate: float = 5e-5,
) -> dict[str, Any]:
  """Ranks the starting policy's traces by confidence, then trains on those pairs.

  `rollout.collector` says how: `self_reward` through a reward model, and `self_pairs` directly.

  Args:
    job: The section `cot_decoding` of its config says where a trace's answer is.
    prompts: How many training prompts to decode, at most.
    branches: Traces for each of them.
    min_gap: By more than this a winner's confidence exceeds the loser's.
    only_extremes: Whether a prompt gives only its surest trace against its least sure.
    reward_steps: For `rlhf_from`, as are the next two.
    pairs_per_step: In each of those steps.
    reward_learning_rate: Of the reward model.
  """
  check_at_least(1, "rlsf", prompts=prompts)
  check_at_least(2, "rlsf", branches=branches)
  if not 0 <= min_gap < 1:
    raise UserError(f"rlsf.min_gap is {min_gap}, but must be at least 0 and below 1.")
  drawn = draw(job.examples, prompts, job.config.seed, Stream.JUDGED_PAIRS)
  feedback = SelfFeedback(job, drawn, _decoding(job, branches), min_gap, only_extremes)
  ranked = functools.cache(feedback.ranked)
  layers = [*job.method.stateful, job.method.collector]
  if any(getattr(layer, "replays_own_pairs", False) for layer in layers):
    return _train_on_pairs(job, ranked)
  rewards = (getattr(layer, "reward", None) for layer in layers)
  if not (reward := next((r for r in rewards if isinstance(r, ScaledReward)), None)):
    raise UserError("The recipe rlsf needs self_reward or self_pairs in rollout.collector.")
  return rlhf_from(
    dataclasses.replace(job, method=dataclasses.replace(job.method, reward=reward)),
    lambda: balanced(ranked()),
    reward_steps=reward_steps,
    pairs_per_step=pairs_per_step,
    reward_learning_rate=reward_learning_rate,
    load=functools.partial(reward.load, ranked, job.run),
  )


def _decoding(job: Job, branches: int) -> CotDecoding:
  rollout = job.config.rollout
  stop_ids = () if rollout.ignore_eos else job.run.tokenizer.stop_ids
  greedy = SamplingParams(
    rollout.max_new_tokens, 0.0, stop_ids=stop_ids, stop_strings=tuple(rollout.stop_strings)
  )
  if rollout.environment:
    raise UserError("RLSF ranks responses of one turn. Unset rollout.environment.")
  collect = GroupCollector(job.encode, greedy, 1, None, stream=Stream.EVALUATION)
  options: dict[str, Any] = options_of(job.config, "cot_decoding") | {"branches": branches}
  return CotDecoding(collect, **options)


def _train_on_pairs(job: Job, ranked: Callable[[], Sequence[Ranked]]) -> dict[str, Any]:
  rl = job.stage("rl", job.config.rl.steps)
  if not rl.started:
    warm_start(job)
  method = job.method_on(balanced(ranked()))
  if not rl.started:
    job.evaluate_before()
  train_rl(job.run, rl, method, job.config)
  return job.finish()
