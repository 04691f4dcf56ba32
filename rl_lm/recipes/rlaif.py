"""RLAIF: RLHF in which a judge model labels the pairs. See docs/rlaif.md."""

import functools
from typing import Any

from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.options import check_at_least
from rl_lm.recipes.judge_labels import Labeller
from rl_lm.recipes.parts import draw
from rl_lm.recipes.rlhf import rlhf_from
from rl_lm.rewards.judged import JudgeReward
from rl_lm.rollout.seeds import Stream
from rl_lm.training.job import Job


def rlaif(
  job: Job,
  *,
  pairs: int = 2048,
  held_out_pairs: int = 128,
  responses: str = "",
  reward_steps: int = 100,
  pairs_per_step: int = 32,
  reward_learning_rate: float = 1e-5,
) -> dict[str, Any]:
  """Has the judge of the config's section `judge` label pairs, then runs `rlhf_from` on them.

  Args:
    job: The pairs' prompts are its training examples.
    pairs: How many to label. Sampled ones go round the prompts again if there are too few.
    held_out_pairs: How many more, on the prompts of `data.eval`, to test the reward model on.
    responses: Two columns with a comma between, to label in place of the policy's samples.
    reward_steps: For `rlhf_from`, as are the next two.
    pairs_per_step: In each of those steps.
    reward_learning_rate: Of the reward model.
  """
  check_at_least(1, "rlaif", pairs=pairs)
  check_at_least(0, "rlaif", held_out_pairs=held_out_pairs)
  columns = [name.strip() for name in responses.split(",")] if responses else []
  if columns and not len(set(columns)) == len(columns) == 2:
    raise UserError(f"rlaif.responses is {responses!r}. Name two columns, as response1,response2.")
  tested = [e for examples, _ in job.test.sets.values() for e in examples] if job.test else []
  train = draw(job.examples, pairs, job.config.seed, Stream.JUDGED_PAIRS, again=not columns)
  held_out = draw(tested, held_out_pairs, job.config.seed, Stream.JUDGED_PAIRS)
  labeller = Labeller(job, functools.partial(_judge, job), columns)
  train, held_out = labeller.fitting(train), labeller.fitting(held_out)
  labeller.check_ready({"train": train, "held_out": held_out})
  return rlhf_from(
    job,
    functools.partial(labeller.labelled, "train", train),
    functools.partial(labeller.labelled, "held_out", held_out) if held_out else None,
    reward_steps=reward_steps,
    pairs_per_step=pairs_per_step,
    reward_learning_rate=reward_learning_rate,
  )


def _judge(job: Job) -> JudgeReward:
  """If the judge is also a term of the reward, one copy of it serves both."""
  terms = getattr(job.method.reward, "functions", ())
  shared = next((term for term in terms if isinstance(term, JudgeReward)), None)
  return shared or JudgeReward(**options_of(job.config, "judge"))
