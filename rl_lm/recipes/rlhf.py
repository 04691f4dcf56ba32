"""A Bradley-Terry reward model, alone or as the middle stage of RLHF. See docs/preferences.md."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from rl_lm.checkpoints import files
from rl_lm.checkpoints.export import export_to, is_exported
from rl_lm.config import changed, default_config
from rl_lm.data.pairs import is_pair, pair_of
from rl_lm.errors import UserError
from rl_lm.evaluation.report import write_report
from rl_lm.recipes.rlvr import rlvr, warm_start
from rl_lm.rewards.reward_model import STAGE, RewardModel
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.fitting import long_pairs
from rl_lm.rollout.pairs import check_pairs, compare_pairs
from rl_lm.rollout.seams import declares
from rl_lm.sampling import SamplingParams
from rl_lm.training.evaluator import Evaluator
from rl_lm.training.job import Job
from rl_lm.training.rl import train_rl
from rl_lm.training.state import copy_of
from rl_lm.types import Example

Pairs: TypeAlias = Callable[[], Sequence[Example]]


def train_reward_model(job: Job) -> dict[str, Any]:
  """Trains `model.name` and a score head on pairs. `hf/` is then a sequence classifier."""
  if job.config.objective.name != "bradley_terry":
    raise UserError("The recipe train_reward_model needs objective.name=bradley_terry. Set it.")
  if not job.config.eval.collector:  # Without one, --mode=eval and export would not load the head.
    raise UserError("A reward model generates nothing. Set eval.collector=compare_pairs.")
  return rlvr(job)


@declares(reads_pairs=True)
def rlhf(
  job: Job, *, reward_steps: int = 100, pairs_per_step: int = 32, reward_learning_rate: float = 1e-5
) -> dict[str, Any]:
  """Runs `rlhf_from` on the pairs of `data.train`."""
  check_pairs(job.examples)
  return rlhf_from(
    job,
    lambda: job.examples,
    reward_steps=reward_steps,
    pairs_per_step=pairs_per_step,
    reward_learning_rate=reward_learning_rate,
  )


def rlhf_from(
  job: Job,
  pairs: Pairs,
  held_out: Pairs | None = None,
  *,
  reward_steps: int = 100,
  pairs_per_step: int = 32,
  reward_learning_rate: float = 1e-5,
  load: Callable[[], object] | None = None,
) -> dict[str, Any]:
  """Runs the supervised stage, fits a reward model from its result, and runs RL against that.

  Args:
    job: Its reward must have the term `reward_model`, with no `reward_model.name`.
    pairs: Returns examples with the fields `chosen`, `rejected` and perhaps `probability`. It is
      called when the run has its supervised policy, and only if the reward model is unfinished.
      After a resume it must return the same. If they are `job.examples`, give the recipe the
      attribute `reads_pairs`, so that long ones have been dropped.
    held_out: Likewise returns pairs to test the reward model on, beside any in `data.eval`.
    reward_steps: The reward model's updates.
    pairs_per_step: In each of them.
    reward_learning_rate: Of its layers. The head's is `bradley_terry.learning_rate`.
    load: For a recipe whose collector reads the reward model, and not `reward.name`: called before
      RL, once that model is exported.
  """
  if min(reward_steps, pairs_per_step) < 1 or not 0 <= reward_learning_rate < float("inf"):
    raise UserError(
      "reward_steps and pairs_per_step must be at least 1, and reward_learning_rate at least 0, "
      f"but are {reward_steps}, {pairs_per_step} and {reward_learning_rate}."
    )
  config = _reward_config(job.config, reward_steps, pairs_per_step, reward_learning_rate)
  job.method_for(config, [])  # A bad option shows now, and not after the supervised stage.
  loaders = [load] if load else [reward.load for reward in _own_rewards(job)]
  folder = job.workdir.path / STAGE
  rl, finished = job.stage("rl", job.config.rl.steps), is_exported(folder / "hf")
  if not (finished and rl.started):
    warm_start(job)
  if not finished:
    _fit_reward_model(job, config, pairs(), held_out() if held_out else [])
  for loader in loaders:
    loader()
  if not rl.started:
    job.evaluate_before()
  train_rl(job.run, rl, job.method, job.config)
  tested = files.exists(folder / "eval.json")
  sets = files.read_json(folder / "eval.json")["after"]["sets"] if tested else {}
  return job.finish({f"{STAGE}/{name}": summary for name, summary in sets.items()})


def _reward_config(config: ConfigDict, steps: int, pairs: int, learning_rate: float) -> ConfigDict:
  """Takes out whatever belongs to the RL stage's method. The optimizer's kind stays."""
  plain = default_config()
  seams = ("source", "environment", "max_staleness")
  return changed(
    config,
    {
      "objective": {**plain.objective, "name": "bradley_terry"},
      "trust_region": plain.trust_region,
      "advantage.name": "dr_grpo",
      "reward.name": "none",
      "rollout": {key: plain.rollout[key] for key in seams},
      "rollout.collector": "pairs",
      "rollout.prompts_per_step": pairs,
      "rl": {**plain.rl, "steps": steps, "microbatch_tokens": config.rl.microbatch_tokens},
      "optimizer.learning_rate": float(learning_rate),
      "eval.pass_at": (),
    },
  )


def _own_rewards(job: Job) -> list[RewardModel]:
  terms = getattr(job.method.reward, "functions", ())
  if own := [term for term in terms if isinstance(term, RewardModel) and term.is_the_runs_own]:
    return own
  raise UserError(
    f"The recipe {job.config.recipe} would train a reward model that nothing reads. Put "
    "reward_model in reward.name and leave reward_model.name empty. To use one that you have, "
    "take --config=ppo."
  )


def _fit_reward_model(
  job: Job, config: ConfigDict, examples: Sequence[Example], held_out: Sequence[Example]
) -> None:
  """Trains a copy of the policy, tests it and exports it. The run is left with the policy alone."""
  run, stage, folder = job.run, job.stage(STAGE, config.rl.steps), job.workdir.path / STAGE
  if not examples:
    raise UserError("There are no pairs to train the reward model on.")
  if not stage.started:
    run.params["reward"] = copy_of(run.params["policy"])
  method = dataclasses.replace(job.method_for(config, examples), model="reward")
  train_rl(run, stage, method, config)
  if tester := _tester(job, config, held_out):
    summary = tester.evaluate(run, folder / "evaluations" / f"test-{run.step}.json")
    files.write_json(folder / "eval.json", {"after": summary})
  write_report(folder)
  run.optimizer_states.clear()
  params, heads = run.params.pop("reward"), run.params.pop("heads")
  # This comes last, as it marks the stage as finished.
  export_to(folder / "hf", job.workdir, job.card, params, f"{STAGE}/{run.step}", heads)


def _tester(job: Job, config: ConfigDict, held_out: Sequence[Example]) -> Evaluator | None:
  found = {name: examples for name, (examples, _) in job.test.sets.items()} if job.test else {}
  collect = GroupCollector(job.encode, SamplingParams(1), 1, None)
  sets = {}
  for name, examples in (*found.items(), ("held_out", held_out)):
    over = long_pairs(examples, job.encode, config.rollout.max_new_tokens) if name in found else ()
    pairs = [e for place, e in enumerate(examples) if is_pair(e) and place not in over]
    if any(pair_of(pair).probability > 0.5 for pair in pairs):
      sets[name] = pairs, collect
  compare = functools.partial(compare_pairs, config=config)
  return Evaluator(sets, config, [compare]) if sets else None
