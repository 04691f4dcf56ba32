"""Rewards: text in, numbers out, on the host. See docs/rewards.md."""

from rl_lm.rewards.maths import math_correct
from rl_lm.rewards.outcomes import ABSTENTION
from rl_lm.rewards.weighted import RewardSpec, WeightedReward, make_reward

__all__ = ["ABSTENTION", "RewardSpec", "WeightedReward", "make_reward", "math_correct"]
