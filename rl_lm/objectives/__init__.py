"""Advantages, losses and trust regions as pure functions, which know of no model or config."""

from rl_lm.objectives.advantages import ADVANTAGES, dr_grpo, group_advantage, grpo, rloo
from rl_lm.objectives.bounds import error_bounds, estimate_bounds
from rl_lm.objectives.corrections import Correction, truncated_importance
from rl_lm.objectives.critic import scalar_head, value_head
from rl_lm.objectives.kl import KL_ESTIMATORS, k1, k2, k3, weighted_k3
from rl_lm.objectives.policy import policy_objective
from rl_lm.objectives.preferences import (
  bradley_terry_loss,
  bradley_terry_objective,
  dpo_loss,
  dpo_objective,
  ipo_loss,
  ipo_objective,
)
from rl_lm.objectives.ratios import Ratio, bounded_exp, gspo_ratio, token_ratio, trajectory_ratio
from rl_lm.objectives.reductions import REDUCTIONS, episode_weights
from rl_lm.objectives.returns import discounted_returns, gae, reinforce_plus_plus, whiten
from rl_lm.objectives.segments import episode_mean, episode_sum, last_tokens, tally, weighted_total
from rl_lm.objectives.shaping import overlong_penalty
from rl_lm.objectives.supervised import supervised_objective
from rl_lm.objectives.surrogates import (
  Surrogate,
  capped_surrogate,
  cispo_surrogate,
  clipped_surrogate,
  dual_clip_surrogate,
  reinforce_surrogate,
  with_limits,
)
from rl_lm.objectives.token_advantages import Gae, ReinforcePlusPlus, TokenRewards
from rl_lm.objectives.trust_regions import CRITERIA, TrustRegion, trust_region
from rl_lm.objectives.values import clipped_value_loss, expectile_loss, ilql_logits, next_values

__all__ = [
  "ADVANTAGES",
  "CRITERIA",
  "KL_ESTIMATORS",
  "REDUCTIONS",
  "Correction",
  "Gae",
  "Ratio",
  "ReinforcePlusPlus",
  "Surrogate",
  "TokenRewards",
  "TrustRegion",
  "bounded_exp",
  "bradley_terry_loss",
  "bradley_terry_objective",
  "capped_surrogate",
  "cispo_surrogate",
  "clipped_surrogate",
  "clipped_value_loss",
  "discounted_returns",
  "dpo_loss",
  "dpo_objective",
  "dr_grpo",
  "dual_clip_surrogate",
  "episode_mean",
  "episode_sum",
  "episode_weights",
  "error_bounds",
  "estimate_bounds",
  "expectile_loss",
  "gae",
  "group_advantage",
  "grpo",
  "gspo_ratio",
  "ilql_logits",
  "ipo_loss",
  "ipo_objective",
  "k1",
  "k2",
  "k3",
  "last_tokens",
  "next_values",
  "overlong_penalty",
  "policy_objective",
  "reinforce_plus_plus",
  "reinforce_surrogate",
  "rloo",
  "scalar_head",
  "supervised_objective",
  "tally",
  "token_ratio",
  "trajectory_ratio",
  "truncated_importance",
  "trust_region",
  "value_head",
  "weighted_k3",
  "weighted_total",
  "whiten",
  "with_limits",
]
