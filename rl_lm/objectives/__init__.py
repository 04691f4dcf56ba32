"""Advantages, losses and trust regions as pure functions, which know of no model or config."""

from rl_lm.objectives.advantages import ADVANTAGES, dr_grpo, group_advantage, grpo, rloo
from rl_lm.objectives.bounds import error_bounds, estimate_bounds
from rl_lm.objectives.kl import KL_ESTIMATORS, k1, k2, k3, weighted_k3
from rl_lm.objectives.policy import policy_objective
from rl_lm.objectives.preferences import bradley_terry_loss, dpo_loss, ipo_loss
from rl_lm.objectives.ratios import (
  Ratio,
  bounded_exp,
  gspo_ratio,
  token_ratio,
)
from rl_lm.objectives.reductions import REDUCTIONS, episode_weights
from rl_lm.objectives.returns import discounted_returns, gae, reinforce_plus_plus, whiten
from rl_lm.objectives.segments import episode_mean, episode_sum, tally, weighted_total
from rl_lm.objectives.shaping import overlong_penalty
from rl_lm.objectives.supervised import supervised_objective
from rl_lm.objectives.surrogates import (
  Surrogate,
  cispo_surrogate,
  clipped_surrogate,
  dual_clip_surrogate,
)
from rl_lm.objectives.trust_regions import CRITERIA, TrustRegion, trust_region
from rl_lm.objectives.values import clipped_value_loss, expectile_loss, ilql_logits

__all__ = [
  "ADVANTAGES",
  "CRITERIA",
  "KL_ESTIMATORS",
  "REDUCTIONS",
  "Ratio",
  "Surrogate",
  "TrustRegion",
  "bounded_exp",
  "bradley_terry_loss",
  "cispo_surrogate",
  "clipped_surrogate",
  "clipped_value_loss",
  "discounted_returns",
  "dpo_loss",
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
  "k1",
  "k2",
  "k3",
  "overlong_penalty",
  "policy_objective",
  "reinforce_plus_plus",
  "rloo",
  "supervised_objective",
  "tally",
  "token_ratio",
  "trust_region",
  "weighted_k3",
  "weighted_total",
  "whiten",
]
