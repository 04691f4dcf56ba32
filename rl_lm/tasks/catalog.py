"""The built-in tasks, and how a data set is dealt from one."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence

from rl_lm.data.splits import SPLITS
from rl_lm.errors import UserError, choose, suggest
from rl_lm.tasks import (
  arithmetic,
  bait,
  colours,
  counting,
  dafny_chains,
  findings,
  gym,
  knights_knaves,
  relevance,
  shoppers,
  stories,
  synonyms,
  table,
  translation,
)
from rl_lm.tasks.problem import Problem
from rl_lm.types import Example


@dataclasses.dataclass(frozen=True)
class Task:
  """A family of problems, graded by level.

  Attributes:
    problems: (level, split, rng) -> that level's problems in that split, each at most once.
    default_levels: The levels used when none are named.
    allowed_levels: The levels that it can generate.
  """

  problems: Callable[[int, str, random.Random], Iterator[Problem]]
  default_levels: tuple[int, ...]
  allowed_levels: range


TASKS: Mapping[str, Task] = {
  "arithmetic": Task(arithmetic.sums, (1, 2, 3, 4), range(1, 101)),
  "multiplication": Task(arithmetic.products, (2, 3, 4, 5), range(1, 101)),
  "sum_of_three": Task(arithmetic.sums_of_three, (1, 2, 3), range(1, 101)),
  "sum_choices": Task(arithmetic.sum_choices, (1, 2, 3), range(1, 101)),
  "sum_pairs": Task(arithmetic.sum_pairs, (1, 2, 3), range(1, 101)),
  "counting": Task(counting.letter_counts, (5, 10, 14, 20, 28, 40, 80), range(2, 201)),
  "colours": Task(colours.pictures, (4,), range(2, len(colours.COLOURS) + 1)),
  "stories": Task(stories.retellings, (6,), range(2, 7)),
  "shoppers": Task(shoppers.visits, (2,), range(2, 21)),
  "findings": Task(findings.cases, (6,), range(2, 27)),
  "bait": Task(bait.visits, (3,), range(2, 5)),
  "dafny_chains": Task(dafny_chains.chains, (2, 3, 4, 5), range(1, 6)),
  "table": Task(table.comparisons, (4,), range(2, 27)),
  "translation": Task(translation.sentences, (5, 6, 7), range(2, 41)),
  "relevance": Task(relevance.graded_pairs, (5,), range(2, 6)),
  "synonyms": Task(synonyms.queries, (3,), range(2, 5)),
  "knights_knaves": Task(
    knights_knaves.puzzles, (3, 4, 5), range(2, len(knights_knaves.NAMES) + 1)
  ),
}


def generate(
  name: str, split: str, count: int, *, levels: Sequence[int] | None = None
) -> list[Example]:
  """Returns the first `count` examples of a task's split, the same ones in every run.

  The levels take turns, so every leading slice is balanced. A level repeats its prompts only once
  it has used all that it has in this split.

  Args:
    name: A key of `TASKS`, or `gym.NAME` for one of reasoning-gym's generators.
    split: `train`, `validation` or `test`. No prompt is in two of them.
    count: How many examples to make.
    levels: The levels to use; None or empty means the task's default ones.
  """
  if split not in SPLITS:
    raise UserError(f"task:{name} has no split {split!r}. {suggest(split, SPLITS)}")
  if count < 0:
    raise UserError(
      f"task:{name} cannot make {count} examples. Set data.task.train_examples and "
      "data.task.eval_examples to positive numbers."
    )
  if name.startswith("gym."):
    return gym.generate(name, split, count, levels or ())
  task = choose("task", name, TASKS)
  levels = _check_levels(name, task, levels)

  # A generator per level keeps a level's problems the same whichever levels stand beside it.
  streams = {
    level: itertools.cycle(task.problems(level, split, random.Random(f"{name}/{split}/{level}")))
    for level in levels
  }
  examples = []
  for number, level in zip(range(1, count + 1), itertools.cycle(levels)):
    prompt, answer, extra = next(streams[level])
    fields = {"level": level, "answer": answer, **extra}
    examples.append(Example(f"task:{name}/{split}:{number}", prompt, answer, fields))
  return examples


def _check_levels(name: str, task: Task, levels: Sequence[int] | None) -> Sequence[int]:
  allowed = task.allowed_levels
  if levels is None:
    return task.default_levels
  if not isinstance(levels, Sequence) or any(
    type(level) is not int or level not in allowed for level in levels
  ):
    raise UserError(
      f"data.task.levels: task:{name} takes a list of whole numbers from {allowed[0]} to "
      f"{allowed[-1]}, such as {task.default_levels}, but got {levels!r}."
    )
  return list(dict.fromkeys(levels)) or task.default_levels
