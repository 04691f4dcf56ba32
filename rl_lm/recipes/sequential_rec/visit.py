"""The rules of a visit: its wording, the reading of a list, and the user's answer to it."""

import dataclasses
import inspect
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from ml_collections import ConfigDict

from rl_lm import user_code
from rl_lm.config import options_of
from rl_lm.errors import UserError, suggest
from rl_lm.options import check_at_least, from_options
from rl_lm.recipes.sequential_rec.users import BaitUser, Items, LoggedUser, Reaction, Row, User
from rl_lm.rollout.seeds import Stream
from rl_lm.types import Example

_USERS: Mapping[str, Any] = {"logged": LoggedUser, "bait": BaitUser}
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_ID_TOKEN = re.compile(r"<[a-z]_\d+>")
_PLACEHOLDERS = {
  "prompt": ("candidates", "history"),
  "briefing": ("steps", "slate"),
  "clicked": ("number", "left"),
  "ignored": ("left",),
}


@dataclasses.dataclass(frozen=True)
class VisitOptions:
  """The config's section `visit`. docs/sequential_rec.md describes each key."""

  catalog: str = ""
  user: str = "logged"
  history: int = 5
  candidates: int = 6
  slate: int = 2
  title_characters: int = 60
  prompt: str = "The user has chosen:\n{history}\n\nCandidates:\n{candidates}"
  briefing: str = (
    "You recommend items to a user, who may click one of each list, and may leave after any. Get "
    "as many clicks as you can from at most {steps} lists. In each turn write only the numbers of "
    "{slate} candidates, the best first."
  )
  clicked: str = "Clicked {number}. Lists left: {left}."
  ignored: str = "No click. Lists left: {left}."

  @classmethod
  def of(cls, config: ConfigDict) -> "VisitOptions":
    """Reads and checks the section."""
    options = from_options(cls, "visit", options_of(config, "visit"))
    check_at_least(1, "visit", **{name: x for name, x in vars(options).items() if type(x) is int})
    for name, known in _PLACEHOLDERS.items():
      if unknown := {*_PLACEHOLDER.findall(getattr(options, name))} - {*known}:
        raise UserError(f"visit.{name} has {{{min(unknown)}}}. {suggest(min(unknown), known)}")
    if "{candidates}" not in options.prompt:
      raise UserError("visit.prompt must have {candidates}, or the model could not choose.")
    return options


class Step(NamedTuple):
  """One list and what came of it.

  Attributes:
    click: The id of the clicked item, if any.
    last: Whether the visit ends here.
    well_formed: Whether the turn held a full list and nothing else.
  """

  click: str | None
  last: bool
  well_formed: bool


class Rules:
  """What all visits of a run share.

  Attributes:
    steps: The most lists in a visit.
  """

  def __init__(self, config: ConfigDict) -> None:
    self.options, self.steps = VisitOptions.of(config), config.rollout.max_turns
    if self.steps < 1:
      raise UserError("rollout.max_turns is the most lists in a visit. Set it to 1 or more.")
    found: Any = user_code.resolve("visit.user", self.options.user, _USERS)
    try:
      self.user = cast(User, found() if inspect.isclass(found) else found)
      inspect.signature(self.user).bind({}, (), ())
    except TypeError as error:
      raise UserError(
        f"visit.user: {self.options.user} must be a function of (row, clicked, shown), or a class "
        f"without arguments whose objects are. But: {error}"
      ) from error

  def reaction(self, row: Row, clicked: Items, shown: Items) -> Reaction:
    """Returns the checked chances of each click and then of none, and of leaving after each."""
    found: Any = self.user(row, clicked, shown)
    try:
      clicks, leaves = ([float(x) for x in part] for part in found)
      sound = len(clicks) + 1 == len(leaves) == len(shown) + 1
    except (TypeError, ValueError):
      sound = False
    if not (sound and all(0 <= x <= 1 for x in clicks + leaves) and sum(clicks) < 1 + 1e-6):
      raise UserError(
        f"visit.user: for a list of {len(shown)}, {self.options.user} returned {found!r:.80}. "
        f"Return {len(shown)} chances of a click, which add up to at most 1, and "
        f"{len(shown) + 1} chances of leaving."
      )
    return [*clicks, max(1 - sum(clicks), 0)], leaves


class Visit:
  """One episode's user. Its luck is drawn at the start, so the same turns replay it exactly.

  Args:
    seed: The episode's. A training group shares its luck, so its episodes differ only by what they
      show. Without one, as in a demonstration, the luck goes by the prompt.
  """

  def __init__(self, rules: Rules, row: Row, seed: tuple[int, ...] = ()) -> None:
    self._rules, self._row = rules, row
    run_seed, *rest = seed or (zlib.crc32(row["prompt"].encode(errors="replace")),)
    shared = rest[:-1] if rest[:1] == [Stream.TRAINING] else rest
    self._luck = np.random.default_rng((run_seed, Stream.VISITS, *shared)).random((rules.steps, 2))
    self.steps: list[Step] = []

  @property
  def clicked(self) -> Items:
    """The ids of the clicks so far."""
    return tuple(step.click for step in self.steps if step.click is not None)

  @property
  def is_over(self) -> bool:
    """Whether the user has left, or seen the last list."""
    return bool(self.steps) and self.steps[-1].last

  def play(self, turns: Iterable[str]) -> list[Step]:
    """Shows each of these further turns, until the visit is over. Returns all its steps."""
    for turn in turns:
      if self.is_over:
        break
      shown, well_formed = read_list(turn, self._row["candidates"], self._rules.options.slate)
      chances, leaves = self._rules.reaction(self._row, self.clicked, shown)
      for_click, for_leaving = self._luck[len(self.steps)]
      place = int(np.searchsorted(np.cumsum(chances[:-1]), for_click, side="right"))
      last = bool(for_leaving < leaves[place]) or len(self.steps) + 1 == self._rules.steps
      self.steps.append(Step([*shown, None][place], last, well_formed))
    return self.steps

  def reply(self) -> str:
    """Tells the policy what came of the last list."""
    options, click = self._rules.options, self.steps[-1].click
    left = self._rules.steps - len(self.steps)
    if click is None:
      return filled(options.ignored, left=left)
    return filled(options.clicked, left=left, number=self._row["candidates"].index(click) + 1)


def read_list(text: str, candidates: Sequence[str], slate: int) -> tuple[Items, bool]:
  """Returns the first `slate` distinct candidates that it numbers, and whether it is just those."""
  by_number = {str(number): item for number, item in enumerate(candidates, 1)}
  written = re.findall(r"\d+", _ID_TOKEN.sub(" ", text))  # The 3 of <a_3> names no candidate.
  numbers = [n for n in dict.fromkeys(written) if n in by_number][:slate]
  is_full = len(numbers) == min(slate, len(candidates))
  is_bare = text.replace(",", " ").split() == numbers
  return tuple(by_number[number] for number in numbers), is_full and is_bare


def row_of(example: Example) -> Row:
  """Returns the columns of an example that is a visit."""
  if not {"prompt", "history", "candidates", "demonstration"} <= example.fields.keys():
    raise UserError(
      f"{example.id} is not a visit, with a history and candidates. Read it from a file, with "
      "data.row_function=visit_rows."
    )
  return example.fields


def filled(template: str, **texts: object) -> str:
  """Fills in the placeholders in one pass, so that braces in a title stay text."""
  return _PLACEHOLDER.sub(lambda found: str(texts[found[1]]), template)
