"""Training the planner: on a rule's choices, and on the returns that its own choices lead to."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from rl_lm.agents import Agent
from rl_lm.agents.agent import FIRST_TRAINING_SEED
from rl_lm.errors import UserError
from rl_lm.recipes.action_pruning.planners import ModelPlanner, Planner, Recorded
from rl_lm.recipes.action_pruning.pruned import PrunedEnv
from rl_lm.rollout.seams import Handle
from rl_lm.rollout.seeds import Stream
from rl_lm.types import Episode, Example, Group, Score

_TRIES = 50  # Episodes in a row without a choice, after which there is taken to be none.


def choices_of(
  planner: Planner,
  agent: Agent,
  pruned: Callable[[Planner], PrunedEnv],
  rng: np.random.Generator,
) -> tuple[int, Recorded]:
  """Plays training episodes until one has a choice of tactics. Returns its seed and its choices."""
  for _ in range(_TRIES):
    seed, recorded = int(rng.integers(FIRST_TRAINING_SEED, 2**32)), Recorded(planner)
    agent.play(pruned(recorded), seed)
    if recorded.choices:
      return seed, recorded
  raise UserError(
    f"In {_TRIES} episodes the planner never had two tactics to choose from, so it has nothing to "
    "learn. Check the tactics and action_pruning.escape, or set supervised.steps and rl.steps to 0."
  )


def demonstrations(
  rule: Planner, agent: Agent, pruned: Callable[[Planner], PrunedEnv], count: int
) -> list[Example]:
  """Returns prompts that the rule met while it planned for the agent, with its answers."""
  rng = np.random.default_rng((agent.seed, Stream.TACTIC_LESSONS))
  episodes = (choices_of(rule, agent, pruned, rng)[1] for _ in itertools.count())
  choices = itertools.chain.from_iterable(episode.choices for episode in episodes)
  return [
    Example(f"the rule's choice {number}", situation.prompt, plan[0])
    for number, (situation, plan) in enumerate(itertools.islice(choices, count), 1)
  ]


@dataclasses.dataclass(frozen=True)
class Branches:
  """A collector whose group is several tactics drawn at one choice of an episode.

  A tactic's reward is the return of that episode, played again from the same seeds with the tactic
  put in. The draws are among the available names, while the loss has the log-probs of the whole
  vocabulary. The two differ by a normaliser that the group shares, so its gradient cancels under
  advantages that add up to 0.

  Attributes:
    agent: Stays frozen.
    pruned: Makes the agent's environment from a planner.
    planner_of: Makes the planner that samples with a run's present weights.
  """

  agent: Agent
  pruned: Callable[[Planner], PrunedEnv]
  planner_of: Callable[[Handle], ModelPlanner]
  group_size: int

  def __call__(self, examples: Sequence[Example], run: Handle) -> list[Group]:
    """Gives a group for each example. They only say how many: the game supplies the prompts."""
    planner = self.planner_of(run)
    rng = np.random.default_rng((run.seed, Stream.BRANCHES, run.step))
    return [self._group(planner, rng, run.version) for _ in examples]

  def _group(self, planner: ModelPlanner, rng: np.random.Generator, version: int) -> Group:
    seed, played = choices_of(planner, self.agent, self.pruned, rng)
    number = int(rng.integers(len(played.choices)))
    situation, _ = played.choices[number]
    replies = planner.replies(situation.prompt, situation.available)
    chances = planner.probabilities(situation)
    entropy = -float(chances @ np.log(chances, out=np.zeros_like(chances), where=chances > 0))

    def branch(reply: Episode) -> Episode:
      env = self.pruned(Recorded(planner, {number: reply.text}))
      return dataclasses.replace(
        reply,
        example=Example(f"episode {seed}, choice {number + 1}", situation.prompt),
        score=Score(float(self.agent.play(env, seed).rewards.sum())),
        metrics={"entropy": entropy},
        version=version,
        off_policy=False,
      )

    drawn = rng.choice(len(replies), self.group_size, p=chances).tolist()
    branches = {index: branch(replies[index]) for index in sorted(set(drawn))}
    return [branches[index] for index in drawn]
