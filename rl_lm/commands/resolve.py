"""From the names in a config to rewards, objectives, optimizers and other seams."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import optax
from ml_collections import ConfigDict

from rl_lm import objectives, optim
from rl_lm.commands.datasets import Sets
from rl_lm.commands.models import evaluation_sampling
from rl_lm.errors import UserError, choose
from rl_lm.programs import build_once
from rl_lm.rewards import ABSTENTION, RewardSpec, WeightedReward, make_reward
from rl_lm.rewards.outcomes import penalty_statement
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.seams import Environment
from rl_lm.rollout.seeds import Stream
from rl_lm.sampling.logits import BanFirstToken
from rl_lm.training.evaluator import Evaluator
from rl_lm.types import Loss, Objective, Reward
from rl_lm.user_code import resolve


def reward_of(config: ConfigDict, spec: RewardSpec | None = None) -> WeightedReward:
  """Returns `spec`, or else `reward.name`, with the config's options."""
  options = config.reward
  return make_reward(
    options.name if spec is None else spec,
    error_penalty=options.error_penalty,
    answer_format=options.answer_format,
    checker=options.checker,
    timeout=options.timeout,
    stop_on_hangs=bool(options.patience),
    allow_none=options.allow_none,
  )


def objective_of(config: ConfigDict, given: Objective | Loss | None = None) -> Objective:
  """Returns the given objective, or the config's."""
  options, mask = config.objective, config.trust_region
  _one_of("objective.reduction", options.reduction, objectives.REDUCTIONS)
  if given is None and options.name != "policy":
    given = resolve("objective.name", options.name, {"policy": objectives.policy_objective})
  if given is not None:
    if mask.criterion or options.kl_coefficient or options.entropy_coefficient:
      raise UserError(
        "Your own objective would ignore trust_region.criterion, objective.kl_coefficient and "
        "objective.entropy_coefficient. Unset them, and build them into the objective."
      )
    return given if isinstance(given, Objective) else Objective(given, reduction=options.reduction)
  _one_of("objective.kl_estimator", options.kl_estimator, objectives.KL_ESTIMATORS)
  _one_of("objective.ratio_to", options.ratio_to, ("old", "sampler"))
  region = None
  if mask.criterion:
    _one_of("trust_region.criterion", mask.criterion, objectives.CRITERIA)
    region = _built("trust_region", objectives.trust_region, **mask)
  elif mask.max_threshold is not None or mask.mean_threshold is not None:
    raise UserError("A threshold does nothing without trust_region.criterion. Set it too.")
  settings = {key: value for key, value in options.items() if key != "name"}
  return _built("objective", objectives.policy_objective, **settings, trust_region=region)


def optimizer_of(key: str, options: ConfigDict, updates: int) -> optax.GradientTransformation:
  """Returns the optimizer under config key `key`, with its schedule over `updates` steps."""
  _one_of(f"{key}.decay", options.decay, optim.DECAYS)
  schedule = _built(
    key,
    optim.make_schedule,
    peak=options.learning_rate,
    total_steps=max(updates, 1),
    warmup_steps=min(options.warmup_steps, updates),
    decay=options.decay,
    final_fraction=options.final_fraction,
  )
  if options.name not in optim.OPTIMIZERS:
    known = dict.fromkeys(optim.OPTIMIZERS, optim.make_optimizer)
    return resolve(f"{key}.name", options.name, known)(schedule)
  settings = {name: options[name] for name in ("name", "b1", "b2", "weight_decay", "max_grad_norm")}
  return _built(key, optim.make_optimizer, learning_rate=schedule, **settings)


def seam_of(key: str, name: str, built_in: Mapping[str, Callable[..., Any]] | None = None) -> Any:
  """Returns the function that `name` names, an instance if it names a class, or None if empty."""
  if not name:
    return None
  found = resolve(key, name, built_in or {})
  if not inspect.isclass(found):
    return found
  try:
    return found()
  except TypeError as error:
    raise UserError(f"{key}: {name} is created with no arguments, but: {error}") from error


def evaluator_of(
  config: ConfigDict,
  sets: Sets,
  encode: PromptEncoder,
  reward: Reward,
  environment: Environment | None,
) -> Evaluator | None:
  """Returns the evaluator of `sets`, or None if there are none."""
  sampling = evaluation_sampling(config, encode.tokenizer)
  if config.eval.state_penalty:
    wording = filter(None, [penalty_statement(config.reward.error_penalty), encode.instruction])
    encode = dataclasses.replace(encode, instruction=" ".join(wording))
    sets = {f"{name}_penalty_stated": examples for name, examples in sets.items()}
  free = GroupCollector(
    encode, sampling, config.eval.samples, reward, environment, Stream.EVALUATION
  )
  plans = {name: (examples, free) for name, examples in sets.items()}
  if config.eval.ban_abstention:
    ban = BanFirstToken(encode.tokenizer.encode(ABSTENTION)[0])
    forced = dataclasses.replace(free, sampling=dataclasses.replace(sampling, processors=(ban,)))
    plans |= {f"{name}_abstention_banned": (examples, forced) for name, examples in sets.items()}
  return Evaluator(plans, config) if plans else None


def _one_of(key: str, name: str, names: Iterable[str]) -> None:
  choose(key, name, dict.fromkeys(names))


def _built(key: str, build: Callable[..., Any], /, **options: Any) -> Any:
  """The pure packages know nothing of configs, so their complaints get the key here."""
  try:
    return build_once(build, **options)
  except ValueError as error:
    raise UserError(f"{key}: {error}") from None
