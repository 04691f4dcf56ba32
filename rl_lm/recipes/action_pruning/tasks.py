"""What a user supplies: a Gymnasium environment, its tactics, and words for its state."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from rl_lm.errors import UserError
from rl_lm.extras import library
from rl_lm.user_code import resolve

Info: TypeAlias = Mapping[str, Any]
_NASIM = "nasim/"


@dataclasses.dataclass(frozen=True)
class Tactic:
  """A named part of the action space.

  Attributes:
    meaning: A few words for the planner.
    allows: (observation, info) -> which actions belong to it now, shape [actions].
  """

  meaning: str
  allows: Callable[[Any, Info], Any]


@dataclasses.dataclass(frozen=True)
class Task:
  """An environment with tactics.

  Attributes:
    env: Has a `Discrete` action space. `info["action_mask"]` may say which actions are valid.
    goal: Opens the planner's prompt.
    tactics: By the name that the planner answers with.
    describe: (observation, info) -> a short text. A change in it counts as progress, and brings a
      new plan. The model reads each distinct text once, so few of them make a fast run.
    rule: (observation, info) -> the tactics that a hand-written planner prefers.
  """

  env: Any
  goal: str
  tactics: Mapping[str, Tactic]
  describe: Callable[[Any, Info], str]
  rule: Callable[[Any, Info], Collection[str]] | None = None

  def __post_init__(self) -> None:
    space = getattr(self.env, "action_space", None)
    if not isinstance(space, library("gymnasium", "action_pruning").spaces.Discrete) or space.start:
      raise UserError(
        f"A task's env needs a Discrete action space that starts at 0, but has {space}."
      )
    if not getattr(getattr(self.env, "observation_space", None), "is_np_flattenable", False):
      raise UserError("A task's env needs an observation_space of fixed size, such as a Box.")
    named = self.tactics.items() if isinstance(self.tactics, Mapping) else ()
    if not named or not all(n and isinstance(n, str) and isinstance(t, Tactic) for n, t in named):
      raise UserError(
        "A task's tactics must be a dict from names to Tactic(meaning, allows), with at least one "
        f"entry, but are {self.tactics!r:.100}."
      )


def load_task(name: str) -> Task:
  """Makes the task that `action_pruning.task` names."""
  if name.startswith(_NASIM) and ":" not in name:
    from rl_lm.recipes.action_pruning.simulator import nasim_task

    return nasim_task(name.removeprefix(_NASIM))
  make = resolve("action_pruning.task", name, {}, [f"{_NASIM}small"])
  try:
    task = make()
  except UserError:
    raise
  except Exception as error:
    raise UserError(
      f"action_pruning.task: {name}() failed: {type(error).__name__}: {error}"
    ) from error
  if not isinstance(task, Task):
    raise UserError(
      f"action_pruning.task: {name} returned {type(task).__name__}. Return a "
      "rl_lm.recipes.action_pruning.Task."
    )
  return task
