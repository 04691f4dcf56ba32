"""What three simple policies earn, exactly, and an evaluation's figures beside them."""

import itertools
import math
from collections.abc import Hashable, Sequence

import numpy as np
from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.errors import UserError
from rl_lm.options import check_at_least
from rl_lm.recipes.sequential_rec.users import Items, Row
from rl_lm.recipes.sequential_rec.visit import Rules, row_of
from rl_lm.rollout.seams import Handle
from rl_lm.types import Group

POLICIES = ("best", "myopic", "random")
_MOST_STEPS = 200  # Each is a level of recursion.


class TooLarge(Exception):
  """A visit has too many states and lists to solve."""


def solve(rules: Rules, row: Row, most_calls: int) -> np.ndarray:
  """Returns each of `POLICIES`' expected clicks and steps, shape [3, 2], by backward induction.

  `best` has the most clicks in the visit, `myopic` the likeliest click at each step, and `random`
  shows any full list. The first two may also show a shorter list, as the model may.

  Raises:
    TooLarge: If the user would be asked more than `most_calls` times.
  """
  candidates = tuple(row["candidates"])
  slate = min(rules.options.slate, len(candidates))
  count = sum(math.perm(len(candidates), n) for n in range(slate + 1))
  if count > most_calls or rules.steps > _MOST_STEPS:
    raise TooLarge
  places = range(len(candidates))
  lists = [own for n in range(slate, -1, -1) for own in itertools.permutations(places, n)]
  full, state_of = math.perm(len(candidates), slate), getattr(rules.user, "state_of", tuple)
  tables: dict[Hashable, tuple[np.ndarray, np.ndarray]] = {}
  values: dict[tuple[Hashable, int], np.ndarray] = {}

  def table(clicked: Items) -> tuple[np.ndarray, np.ndarray]:
    """Each list's chance of a click, and of going on with each candidate's click or with none."""
    if (len(tables) + 1) * count > most_calls:
      raise TooLarge
    click, going_on = np.zeros(count), np.zeros((count, len(candidates) + 1))
    for index, own in enumerate(lists):
      chances, leaves = rules.reaction(row, clicked, tuple(candidates[place] for place in own))
      click[index] = sum(chances[:-1])
      for place, chance, leaving in zip((*own, -1), chances, leaves, strict=True):
        going_on[index, place] = chance * (1 - leaving)
    return click, going_on

  def value(clicked: Items, left: int) -> np.ndarray:
    if (key := (state := state_of(clicked), left)) not in values:
      if state not in tables:
        tables[state] = table(clicked)
      click, going_on = tables[state]
      later = np.zeros((len(candidates) + 1, len(POLICIES), 2))
      for place in np.flatnonzero(going_on.any(0)) if left > 1 else ():
        later[place] = value(clicked + candidates[place : place + 1], left - 1)
      now = np.stack([click, np.ones(count)], axis=1)
      best, myopic, random = now + np.einsum("lo,opf->plf", going_on, later)
      # Lists with the same items are as likely to be clicked, and a myopic policy takes any.
      likeliest = click > click.max() - 1e-9
      chosen = best[best[:, 0].argmax()], myopic[likeliest].mean(0), random[:full].mean(0)
      values[key] = np.stack(chosen)
    return values[key]

  return value((), rules.steps)


class VisitFigures:
  """Clicks per visit and per step: the policy's, and those of each of `POLICIES` on the same users.

  Args:
    oracle_calls: The most questions to the user model for solving one visit. Beyond, or at 0, only
      the policy's figures are given.
  """

  def __init__(self, *, config: ConfigDict, oracle_calls: int = 20_000) -> None:
    check_at_least(0, "visit_figures", oracle_calls=oracle_calls)
    self._rules, self._most_calls = Rules(config), oracle_calls
    self._solved: dict[str, np.ndarray] = {}

  def __call__(self, groups: Sequence[Group], run: Handle) -> dict[str, float]:
    scored = [episode for group in groups for episode in group if episode.score.total is not None]
    if not all("steps" in episode.score.parts for episode in scored):
      raise UserError("visit_figures reads what the reward clicks counts. Put that in reward.name.")
    earned = [(e.score.parts["clicks"], e.score.parts["steps"]) for e in scored]
    means = {"": np.mean(earned, axis=0)}
    try:
      exact = [self._solve(row_of(e.example)) for e in scored if self._most_calls]
    except TooLarge:
      exact, self._most_calls = [], 0
      if hosts.is_first():
        logging.warning(
          "A visit is too large to solve, so the results have no oracle. Raise "
          "visit_figures.oracle_calls, lower visit.candidates, visit.slate or rollout.max_turns, "
          "or give your own user model a method state_of."
        )
    if exact:
      means |= {f"{name}/": x for name, x in zip(POLICIES, np.mean(exact, axis=0), strict=True)}
    return {
      f"{policy}clicks_per_{unit}": float(clicks / steps if unit == "step" else clicks)
      for unit in ("visit", "step")
      for policy, (clicks, steps) in means.items()
    }

  def _solve(self, row: Row) -> np.ndarray:
    if (key := repr(row)) not in self._solved:
      self._solved[key] = solve(self._rules, row, self._most_calls)
    return self._solved[key]
