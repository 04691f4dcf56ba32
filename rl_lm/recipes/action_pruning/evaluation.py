"""Held-out episodes, summed up as the library's other evaluations are."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from rl_lm.agents import Agent
from rl_lm.evaluation.statistics import summarize
from rl_lm.recipes.action_pruning.pruned import PrunedEnv
from rl_lm.types import Episode, Example, Score


def evaluate(
  agent: Agent, env: PrunedEnv, seeds: Iterable[int], config: ConfigDict
) -> dict[str, Any]:
  """Plays each seed's episode. `reward` is the return, and `correct` goes by `eval.correct_at`."""
  groups, lengths, terminated, allowed = [], [], [], 0
  for seed in seeds:
    played, name = agent.play(env, seed), f"episode {seed}"
    episode = Episode.given(Example(name, name), (), ())
    groups.append([dataclasses.replace(episode, score=Score(float(played.rewards.sum())))])
    lengths.append(len(played.actions))
    terminated.append(played.terminated)
    allowed += int(played.masks.sum())
  figures = {
    "steps": float(np.mean(lengths)),
    "terminated": float(np.mean(terminated)),
    "allowed_actions": allowed / sum(lengths),
    **env.take_shares(),
  }
  summary = summarize(
    groups, error_penalty=config.reward.error_penalty, correct_at=config.eval.correct_at
  )
  return {**summary, **figures, "figures": list(figures)}
