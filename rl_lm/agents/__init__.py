"""A small agent for recipes in which the language model advises and something else acts.

It is an MLP trained by PPO on any environment with Gymnasium's `reset` and `step` and discrete
actions. `stage.train_agent` trains one as a resumable stage of a run.
"""

from rl_lm.agents.agent import Agent
from rl_lm.agents.options import PpoOptions
from rl_lm.agents.trajectories import ACTION_MASK, Env, Trajectory, play

__all__ = ["ACTION_MASK", "Agent", "Env", "PpoOptions", "Trajectory", "play"]
