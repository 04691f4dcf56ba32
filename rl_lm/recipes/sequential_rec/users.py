"""Models of a user: the chances of each click on a list, and of leaving after it."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from rl_lm.errors import UserError
from rl_lm.tasks import bait

Row: TypeAlias = Mapping[str, Any]
Items: TypeAlias = tuple[str, ...]
Reaction: TypeAlias = tuple[Sequence[float], Sequence[float]]


class User(Protocol):
  """Gives chances and draws nothing, so that a visit can be replayed and solved exactly.

  It may also have `state_of(clicked)`, which is equal for clicks after which it behaves alike.
  """

  def __call__(self, row: Row, clicked: Items, shown: Items) -> Reaction:
    """Returns each shown item's chance of being the click, and the chances of then leaving.

    Those are one for each item and a last one for no click. `clicked` has this visit's clicks so
    far, and `shown` may be empty.
    """


class LoggedUser:
  """Reads down the list until an item appeals, by the numbers that `Logs.describe` gave the row."""

  state_of = frozenset

  def __call__(self, row: Row, clicked: Items, shown: Items) -> Reaction:
    logged, unmoved, clicks = row["logged"], 1.0, []
    for item in shown:
      total = logged["after_history"][item] + sum(logged["after"][own][item] for own in clicked)
      score = 0 if item in clicked else total / (len(row["history"]) + len(clicked))
      clicks.append(unmoved * score / (score + logged["usual_score"]))
      unmoved -= clicks[-1]
    return clicks, [*(logged["leaving"][item] for item in shown), logged["usual_leaving"]]


class BaitUser:
  """The user of `task:bait`, who looks only at the first item, and remembers nothing."""

  def __call__(self, row: Row, clicked: Items, shown: Items) -> Reaction:
    if not shown:
      return [], [bait.DULL.leaving]
    if (kind := bait.KINDS.get(shown[0])) is None:
      raise UserError(f"visit.user=bait knows only the items of task:bait, and not {shown[0]!r}.")
    return [kind.click] + [0.0] * (len(shown) - 1), [kind.leaving] * (len(shown) + 1)

  def state_of(self, clicked: Items) -> Hashable:
    """There is only one."""
    return ()
