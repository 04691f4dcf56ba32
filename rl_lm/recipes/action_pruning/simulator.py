"""NASim as a task. It is an abstract game: states are small arrays, and actions are integers."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from numpy.random import mtrand

from rl_lm.agents import ACTION_MASK
from rl_lm.errors import UserError, choose
from rl_lm.extras import library
from rl_lm.recipes.action_pruning.tasks import Info, Tactic, Task

# The columns of an observation, which has a row for each node. Level 2 is given as 1.
HELD, VALID, LEVEL, EXPANDED = range(4)
# A node's actions are four that read, of which one reveals its neighbours, then those that enter
# it, then those that raise its level.
_REVEAL, _FIRST_ENTER = 2, 4


class Simulator:
  """A NASim scenario whose episodes follow from their seeds, with a mask of the valid actions.

  Observations keep the columns that change, and add whether a node's neighbours have been revealed.
  """

  _newest = ""  # NASim keeps the layout of its rows on a class, so one scenario works at a time.

  def __init__(self, scenario: str) -> None:
    nasim, spaces = _nasim(), library("gymnasium", "action_pruning").spaces
    choose("action_pruning.task's scenario", scenario, dict.fromkeys(nasim.AVAIL_BENCHMARKS))
    self._scenario = Simulator._newest = scenario
    self._bits = np.random.MT19937(0)
    with self._own_random_numbers():  # The seed fixes the scenarios that are generated.
      self._env = nasim.make_benchmark(scenario, seed=0, fully_obs=True, flat_obs=False)
    layout = self._env.scenario
    self._expanded = np.zeros(len(layout.hosts), bool)
    self._first_column = sum(layout.address_space_bounds)
    self.action_space = spaces.Discrete(self._env.action_space.n)
    self.observation_space = spaces.Box(0, 1, (len(layout.hosts), 4))
    self._slots = int(self.action_space.n) // len(layout.hosts)
    slot, first_raise = np.arange(self._slots), _FIRST_ENTER + len(layout.exploits)
    self.slots_of = {
      "enter": (slot >= _FIRST_ENTER) & (slot < first_raise),
      "raise": slot >= first_raise,
      "expand": slot == _REVEAL,
    }

  def reset(self, *, seed: int) -> tuple[np.ndarray, Info]:
    self._expanded[:] = False
    with self._own_random_numbers():
      np.random.seed(seed)
      return self._observed(self._env.reset(seed=seed)[0])

  def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
    with self._own_random_numbers():
      rows, reward, terminated, truncated, result = self._env.step(int(action))
    node, slot = divmod(action, self._slots)
    self._expanded[node] |= slot == _REVEAL and result["success"]
    observation, info = self._observed(rows)
    return observation, float(reward), terminated, truncated, info

  def _observed(self, rows: np.ndarray) -> tuple[np.ndarray, Info]:
    held, reachable, discovered, _, _, level = rows[:-1, self._first_column :].T[:6]
    valid = reachable * discovered
    observation = np.array([held, valid, level / 2, self._expanded], np.float32).T
    return observation, {ACTION_MASK: np.repeat(valid > 0, self._slots)}

  @contextlib.contextmanager
  def _own_random_numbers(self) -> Iterator[None]:
    """NASim draws from NumPy's global generator, which its `reset` does not seed."""
    if self._scenario != Simulator._newest:
      raise UserError(
        f"NASim runs one scenario at a time, and {Simulator._newest} was made after "
        f"{self._scenario}. Make the task again."
      )
    others = mtrand.get_bit_generator()
    mtrand.set_bit_generator(self._bits)
    try:
      yield
    finally:
      mtrand.set_bit_generator(others)


def nasim_task(scenario: str) -> Task:
  """Returns one of NASim's benchmark scenarios, with three tactics."""
  env = Simulator(scenario)

  def tactic(name: str, meaning: str) -> Tactic:
    slots = env.slots_of[name]
    return Tactic(meaning, lambda seen, _: (_open_nodes(seen, name)[:, None] & slots).ravel())

  def describe(observation: np.ndarray, info: Info) -> str:
    counts = (f"{name} {np.count_nonzero(_open_nodes(observation, name))}" for name in env.slots_of)
    return f"Open nodes: {', '.join(counts)}."

  tactics = {
    "enter": tactic("enter", "take a node"),
    "raise": tactic("raise", "lift a held node's level"),
    "expand": tactic("expand", "reveal new nodes"),
  }
  goal = "In this game, find the goal nodes and get them to level 2."
  return Task(env, goal, tactics, describe, rule=lambda *_: ["expand"])


def _open_nodes(observation: np.ndarray, tactic: str) -> np.ndarray:
  if tactic == "expand":
    return observation[:, HELD] > observation[:, EXPANDED]
  # Entering a held node stays open: some nodes reach level 2 in no other way.
  return (observation[:, VALID if tactic == "enter" else HELD] > 0) & (observation[:, LEVEL] < 1)


def _nasim() -> Any:
  """Importing it switches Matplotlib to Tk, or warns that it cannot."""
  backend = matplotlib.get_backend()
  with warnings.catch_warnings(action="ignore"):
    try:
      nasim = library("nasim", "action_pruning")
    except UserError as error:
      if "tkinter" not in str(error):
        raise
      raise UserError("NASim imports tkinter, which is missing. Debian has python3-tk.") from None
  matplotlib.use(backend)
  return nasim
