"""Monte Carlo tree search over dialogues. It grows many trees side by side, to batch its calls."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias


@dataclasses.dataclass(eq=False)
class Node:
  """A dialogue so far.

  Attributes:
    state: Whatever the callers need to go on from it.
    value: What the path to it is worth, if it is a leaf.
    children: By the doctor's turn.
    draws: How many turns have been sampled here. Equal ones lead to one child.
    visits: N, the paths that have gone through it.
    total: W, the sum of their values.
  """

  state: Any
  value: float | None = None
  children: dict[str, "Node"] = dataclasses.field(default_factory=dict)
  draws: int = 0
  visits: int = 0
  total: float = 0.0

  def scores(self, exploration: float) -> Mapping[str, float]:
    """Returns W / N + exploration sqrt(ln N_parent / N) of each child."""
    spread = math.log(self.visits)
    return {
      turn: child.total / child.visits + exploration * math.sqrt(spread / child.visits)
      for turn, child in self.children.items()
    }

  def leaves(self) -> Iterator["Node"]:
    """Yields those below it, the oldest branch first."""
    if self.value is not None:
      yield self
    for child in self.children.values():
      yield from child.leaves()


# Nodes, and the iteration -> a turn sampled at each.
Draw: TypeAlias = Callable[[Sequence[Node], int], Sequence[str]]
# Nodes, and a new turn at each -> the children.
Extend: TypeAlias = Callable[[Sequence[Node], Sequence[str]], Sequence[Node]]


def grow(
  roots: Sequence[Node], draw: Draw, extend: Extend, iterations: int, width: int, exploration: float
) -> None:
  """Each iteration walks every tree from its root to a leaf, and adds that value to the path.

  At a node with `width` draws it takes the child with the best score. Elsewhere it draws a turn.
  """
  for iteration in range(iterations):
    paths = [[root] for root in roots]
    while True:
      for path in paths:
        while (node := path[-1]).draws == width:
          scores = node.scores(exploration)
          path.append(node.children[max(scores, key=scores.__getitem__)])
      if not (going := [path for path in paths if path[-1].value is None]):
        break
      nodes = [path[-1] for path in going]
      turns = draw(nodes, iteration)
      new = [i for i, node in enumerate(nodes) if turns[i] not in node.children]
      children = extend([nodes[i] for i in new], [turns[i] for i in new])
      for i, child in zip(new, children, strict=True):
        nodes[i].children[turns[i]] = child
      for path, node, turn in zip(going, nodes, turns, strict=True):
        node.draws += 1
        path.append(node.children[turn])
    for path in paths:
      for node in path:
        node.visits += 1
        node.total += path[-1].value or 0.0
