import itertools
import re

import pytest

from rl_lm.errors import UserError
from rl_lm.tasks import generate
from rl_lm.tasks.knights_knaves import check_roles, solve, write_prompt

WORKED = [
  ("knave", 1),
  ("iff", ("knight", 0), ("knight", 2)),
  ("or", ("knave", 0), ("knight", 1)),
]
READINGS = {
  r"it is false that ([01])": lambda p: not p,
  r"([01]) and ([01])": lambda p, q: p and q,
  r"([01]) or ([01])": lambda p, q: p or q,
  r"if ([01]) then ([01])": lambda p, q: q or not p,
  r"([01]) if and only if ([01])": lambda p, q: p == q,
}


def speeches(prompt):
  return re.findall(r'^(\w+) says: "(.*)\."$', prompt.lower(), flags=re.MULTILINE)


def is_true(words, roles):
  """Evaluates English with no rule of precedence, so it fails on an ambiguous statement."""
  words = re.sub(r"(\w+) is a (\w+)", lambda m: str(int(roles[m[1]] == m[2])), words)
  while "(" in words:
    words = re.sub(r"\(([^()]*)\)", lambda m: str(int(is_true(m[1], roles))), words)
  for pattern, meaning in READINGS.items():
    if match := re.fullmatch(pattern, words):
      return bool(meaning(*map(int, match.groups())))
  return {"0": False, "1": True}[words]


def brute_force(prompt):
  said = dict(speeches(prompt))
  worlds = itertools.product(["knight", "knave"], repeat=len(said))
  return [
    roles
    for roles in (dict(zip(said, world, strict=True)) for world in worlds)
    if all(is_true(words, roles) == (roles[name] == "knight") for name, words in said.items())
  ]


def test_worked_puzzle():
  assert solve(WORKED) == [(True, False, False)]
  prompt = write_prompt(WORKED, ["Ava", "Ben", "Cora"])
  assert 'Ben says: "Ava is a knight if and only if Cora is a knight."' in prompt
  assert prompt.endswith("(1) Ava is a ROLE\n(2) Ben is a ROLE\n(3) Cora is a ROLE")


def test_solver_agrees_with_brute_force_on_any_number_of_solutions():
  p, q = ("knight", 0), ("knave", 1)
  statements = [p, q, ("not", p), ("implies", ("iff", p, q), ("not", q))]
  statements += [(kind, p, q) for kind in ("and", "or", "implies", "iff")]
  counts = set()
  for puzzle in itertools.product(statements, repeat=2):
    worlds = brute_force(write_prompt(puzzle, ["Ava", "Ben"]))
    expected = [tuple(role == "knight" for role in world.values()) for world in worlds]
    assert sorted(solve(puzzle)) == sorted(expected)
    counts.add(len(expected))
  assert counts >= {0, 1, 2}


def test_the_english_has_one_solution_and_it_is_the_answer():
  for example in generate("knights_knaves", "train", 150, levels=[2, 3, 4, 5, 6]):
    [roles] = brute_force(example.prompt)
    assert len(roles) == example.fields["level"]
    lines = [f"({n}) {name.title()} is a {roles[name]}" for n, name in enumerate(roles, start=1)]
    assert example.answer == "\n".join(lines)
    assert all(f"{name} is a knave" not in words for name, words in speeches(example.prompt))


def test_two_easy_puzzles_to_one_hard():
  examples = generate("knights_knaves", "train", 600)
  kinds = {(example.fields["difficulty"], example.fields["depth"]) for example in examples}
  assert kinds == {("easy", 2), ("hard", 3), ("hard", 4)}
  easy = [example.fields["difficulty"] == "easy" for example in examples]
  assert sum(easy) / len(easy) == pytest.approx(2 / 3, abs=0.06)
  assert easy == [all("(" not in words for _, words in speeches(e.prompt)) for e in examples]


def test_no_puzzle_comes_again_under_other_names():
  puzzles = []
  for split in ("train", "test"):
    for example in generate("knights_knaves", split, 200, levels=[2]):
      (first, a), (second, b) = speeches(example.prompt)
      puzzles.append(f"{a}. {b}".replace(first, "A").replace(second, "B"))
  assert len(set(puzzles)) == 400


@pytest.mark.parametrize(
  "gold", ["(1) Ava is a knight\n(2) Ben is a knave", "Ava is a knight, and Ben is a knave."]
)
@pytest.mark.parametrize(
  ("answer", "verdict"),
  [
    ("(1) Ava is a knight\n(2) Ben is a knave", True),
    ("ben is a KNAVE and **Ava** is a *knight*.", True),
    ("Ava is a knight. Ben is a knave. So Ava is a knight.", True),
    ("Ava is a knight. Ben is a knave. Cora is a knave.", True),
    ("Ava is a knight. Ben is a knight.", False),
    ("Ava is a knave. Ben is a knight.", False),
    ("Ava is a knight.", None),
    ("Ava is a knave.", None),
    ("Ava is a knight. Reuben is a knave.", None),
    ("Ava is not a knight. Ben is a knave.", None),
    ("Ava is a knight. Ben is a knave. Ben is a knight.", None),
    ("Ava is a knight or a knave. Ben is a knave.", None),
    ("Ava is a knight/knave. Ben is a knave.", None),
    ("", None),
  ],
)
def test_check_roles(answer, verdict, gold):
  assert check_roles(answer, gold) is verdict


def test_a_gold_without_roles_is_refused():
  with pytest.raises(UserError, match=r"'42' gives nobody a role\. Set data\.answer_field"):
    check_roles("Ava is a knight", "42")
