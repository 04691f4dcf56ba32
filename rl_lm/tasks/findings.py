"""Diagnosis in miniature: two hidden findings decide the answer, and the complaint says which."""

import random
import string
from collections.abc import Iterator

from rl_lm.data.splits import split_of
from rl_lm.tasks.problem import Problem, shuffled

_RECORDS = 1000
# The conditions, by the signs of the two findings that decide.
CONDITIONS = {"A": "++", "B": "+-", "C": "-+", "D": "--"}


def deciding(complaint: int) -> str:
  """Returns the names of the two findings that decide a case with this complaint."""
  return string.ascii_lowercase[complaint : complaint + 2]


def cases(level: int, split: str, rng: random.Random) -> Iterator[Problem]:
  """Yields prompts such as `371#2`: a record's number, which tells nothing, and a complaint.

  The field `facts` has that number, and then `level` findings such as `a+` and `b-`.
  """
  for index in shuffled(_RECORDS * (level - 1), rng):
    complaint, record = divmod(index, _RECORDS)
    if split_of(prompt := f"{record:03}#{complaint}") == split:
      signs = {name: rng.choice("+-") for name in string.ascii_lowercase[:level]}
      decisive = "".join(signs[name] for name in deciding(complaint))
      facts = [f"{record:03}", *(name + sign for name, sign in signs.items())]
      fields = {"question": f"#{complaint}", "options": dict(CONDITIONS), "facts": facts}
      yield Problem(prompt, next(k for k, v in CONDITIONS.items() if v == decisive), fields)
