"""From the names in a config to rewards, objectives, optimizers and other seams."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import optax
from ml_collections import ConfigDict

from rl_lm import objectives, optim, user_code
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import names
from rl_lm.config import changed_keys
from rl_lm.errors import UserError, choose
from rl_lm.programs import build_from, build_once
from rl_lm.rewards import RewardSpec, WeightedReward, make_reward
from rl_lm.rollout.seams import Collector, Environment
from rl_lm.types import Loss, Objective, needs_reference

_PARTS = ("ratio", "surrogate", "correction")


def reward_of(
  config: ConfigDict, spec: RewardSpec | None = None, workdir: Workdir | None = None
) -> WeightedReward:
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
    find=functools.partial(names.seam, config, "reward.name", workdir=workdir),
  )


def objective_of(config: ConfigDict, given: Objective | Loss | None = None) -> Objective:
  """Returns the given objective, or the config's."""
  options = config.objective
  _one_of("objective.reduction", options.reduction, objectives.REDUCTIONS)
  if given is None and options.name == "policy":
    objective = _policy_objective(config)
  else:
    given = given or names.seam(config, "objective.name", options.name or "policy")
    objective = (
      given
      if isinstance(given, Objective)
      else Objective(given, reduction=options.reduction, needs_reference=needs_reference(given))
    )
    _check_nothing_is_ignored(config, objective)
  if not options.critic:
    return objective
  critic = names.seam(config, "objective.critic", options.critic)
  if objective.heads:
    raise UserError("The objective has heads of its own, so it takes no objective.critic.")
  return build_from(_with_critic, objective=objective, critic=critic)


def _policy_objective(config: ConfigDict) -> Objective:
  options, mask = config.objective, config.trust_region
  _one_of("objective.kl_estimator", options.kl_estimator, objectives.KL_ESTIMATORS)
  _one_of("objective.ratio_to", options.ratio_to, ("old", "sampler"))
  region = None
  if mask.criterion:
    _one_of("trust_region.criterion", mask.criterion, objectives.CRITERIA)
    region = _built("trust_region", objectives.trust_region, **mask)
  elif mask.max_threshold is not None or mask.mean_threshold is not None:
    raise UserError("A threshold does nothing without trust_region.criterion. Set it too.")
  settings = {key: value for key, value in options.items() if key not in ("name", "critic")}
  for part in _PARTS:
    if seam := names.seam(config, f"objective.{part}", settings.pop(part)):
      settings[part] = seam
  return names.built(
    "objective", build_from, objectives.policy_objective, **settings, trust_region=region
  )


def _with_critic(objective: Objective, critic: Callable[[Objective], Objective]) -> Objective:
  return critic(objective)


def _check_nothing_is_ignored(config: ConfigDict, objective: Objective) -> None:
  read = {"objective.name", "objective.critic"}
  read |= {"objective.reduction"} if objective.reduction == config.objective.reduction else set()
  keys = changed_keys(config, "objective.", "trust_region.")
  if ignored := [key for key in keys if key not in read]:
    raise UserError(
      f"Only objective.name=policy reads {', '.join(ignored)}, which this objective would ignore. "
      "Unset that, or build it into your own objective."
    )


def optimizer_of(key: str, options: ConfigDict, updates: int) -> optax.GradientTransformation:
  """Returns the optimizer under config key `key`, with its schedule over `updates` steps."""
  _one_of(f"{key}.decay", options.decay, optim.DECAYS)
  schedule = _built(
    key,
    optim.make_schedule,
    peak=options.learning_rate,
    # A constant rate ignores it, and runs of any length then share the update's program.
    total_steps=1 if options.decay == "constant" else max(updates, 1),
    warmup_steps=options.warmup_steps,
    decay=options.decay,
    final_fraction=options.final_fraction,
  )
  if options.name not in optim.OPTIMIZERS:
    known = dict.fromkeys(optim.OPTIMIZERS, optim.make_optimizer)
    return user_code.resolve(f"{key}.name", options.name, known)(schedule)
  settings = {name: options[name] for name in ("name", "b1", "b2", "weight_decay", "max_grad_norm")}
  return _built(key, optim.make_optimizer, learning_rate=schedule, **settings)


def environment_of(config: ConfigDict) -> Environment | None:
  """Returns the config's environment, if it names one."""
  return names.seam(config, "rollout.environment", config.rollout.environment)


def wrappers_of(
  config: ConfigDict, key: str, workdir: Workdir | None = None
) -> list[Callable[[Any], Collector]]:
  """Returns the collectors' wrappers that `key` lists with commas between, the innermost first.

  One with the keyword `reward_named` is given a function from a reward's name to that reward.
  """
  named = functools.partial(reward_of, config, workdir=workdir)
  return [
    names.maker(config, key, n, workdir, reward_named=named) for n in names.listed(config[key])
  ]


def _one_of(key: str, name: str, names: Iterable[str]) -> None:
  choose(key, name, dict.fromkeys(names))


def _built(key: str, build: Callable[..., Any], /, **options: Any) -> Any:
  return names.built(key, build_once, build, **options)
