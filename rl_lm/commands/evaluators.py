"""From a config's `eval` section to the evaluator of some data sets."""

import dataclasses

from ml_collections import ConfigDict

from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import names
from rl_lm.commands.datasets import Sets
from rl_lm.commands.models import budget_of, evaluation_sampling
from rl_lm.commands.resolve import wrappers_of
from rl_lm.rewards import ABSTENTION
from rl_lm.rewards.outcomes import penalty_statement
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.seams import Environment
from rl_lm.rollout.seeds import Stream
from rl_lm.sampling.logits import BanFirstToken
from rl_lm.training.evaluator import Evaluator
from rl_lm.types import Reward


def evaluator_of(
  config: ConfigDict,
  sets: Sets,
  encode: PromptEncoder,
  reward: Reward,
  environment: Environment | None,
  workdir: Workdir | None = None,
) -> Evaluator | None:
  """Returns the evaluator of `sets`, or None if there are none."""
  sampling = evaluation_sampling(config, encode.tokenizer)
  if config.eval.state_penalty:
    wording = filter(None, [penalty_statement(config.reward.error_penalty), encode.instruction])
    encode = dataclasses.replace(encode, instruction=" ".join(wording))
    sets = {f"{name}_penalty_stated": examples for name, examples in sets.items()}
  free = GroupCollector(
    encode,
    sampling,
    config.eval.samples,
    reward,
    environment,
    Stream.EVALUATION,
    budget=budget_of(config),
  )
  plans = {name: (examples, free) for name, examples in sets.items()}
  if config.eval.ban_abstention:
    ban = BanFirstToken(encode.tokenizer.encode(ABSTENTION)[0])
    forced = dataclasses.replace(free, sampling=dataclasses.replace(sampling, processors=(ban,)))
    plans |= {f"{name}_abstention_banned": (examples, forced) for name, examples in sets.items()}
  figures = [names.seam(config, "eval.figures", name, workdir) for name in config.eval.figures]
  evaluator = Evaluator(plans, config, wrappers_of(config, "eval.collector", workdir), figures)
  evaluator.wrapped(free)  # A bad option shows now, and not after the warm start.
  return evaluator if plans else None
