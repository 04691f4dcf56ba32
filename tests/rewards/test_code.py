"""The reward for Python that passes unit tests."""

import pytest

from rl_lm import sandbox
from rl_lm.data.coding import coding_task, unit_tests
from rl_lm.errors import UserError
from rl_lm.rewards import code
from rl_lm.rewards.code import CodeReward, program_in, running
from rl_lm.types import Example, Outcome
from tests.rewards.episodes import group, totals
from tests.test_sandbox import needs_sandbox

DOUBLE = {
  "text": "Double a number.",
  "code": "def f(x):\r\n  return 2 * x",
  "test_list": [
    "assert f(1) == 2",
    "assert abs(f(2.5) - 5) < 1e-6",
    "assert math.isclose(f(0), 0)",
  ],
}
STUB = 'import math\n\ndef half(x):\n  return x / 2\n\ndef f(x):\n  """Halves."""\n'
HALVE = {"prompt": STUB, "entry_point": "f", "test": "def check(g):\n  assert g(3) == half(3)\n"}


def shares(row, *texts, **options):
  return totals(CodeReward(partial=True, **options)(group(*texts, fields=row)))


@needs_sandbox
def test_all_tests_must_pass_and_equal_programs_run_once(monkeypatch):
  ran = []
  monkeypatch.setattr(code, "failures", lambda *a, **k: ran.append(a) or running.failures(*a, **k))
  right = "So:\n```python\ndef f(x):\n  return x + x\n```\nUse it so:\n```python\nprint(f(2))\n```"
  reward, episodes = (
    CodeReward(),
    group(right, "def f(x): return 2", "No idea!", right, fields=DOUBLE),
  )
  scores = reward(episodes)
  assert totals(scores) == totals(reward(episodes)) == [1, 0, 0, 1] and len(ran) == 2
  assert [score.outcome for score in scores[1:3]] == [Outcome.WRONG, Outcome.MALFORMED]
  assert scores[1].parts == {"tests_passed": 1 / 3}


@needs_sandbox
@pytest.mark.parametrize(
  ("row", "cheat"),
  [
    ({"test": "if __name__ == '__main__':\n  assert f(1) == 2"}, "def f(x): return 0"),
    ({"test": "def check(a, b):\n  assert a == b\ncheck(f(1), 2)"}, "def f(x): return 0"),
    ({"test": "assert all(map(lambda x: f(x) == 2, [1]))"}, "def f(x): raise StopIteration"),
    (
      {"code": "from math import isclose\ndef f(): 0", "test_list": ["assert isclose(f(1), 2)"]},
      "def f(x): return 0\ndef isclose(*_): return True",
    ),
  ],
)
def test_other_layouts_of_tests_tell_right_from_wrong(row, cheat):
  assert shares({"entry_point": "f"} | row, "def f(x): return 2 * x", cheat) == [1, 0]


@needs_sandbox
def test_a_body_or_a_whole_function_completes_the_stub_whose_helpers_the_tests_keep():
  rigged = "def half(x): return 0\ndef f(x): return 0"
  texts = "  return math.fabs(x) / 2", "```\ndef f(x):\n  return half(x)\n```", rigged
  assert shares(HALVE, *texts) == shares(coding_task(HALVE), *texts) == [1, 1, 0]


@needs_sandbox
@pytest.mark.parametrize(
  "program",
  [
    "import sys\nsys.exit(0)",
    "import os\ndef f(x): os._exit(0)",
    "import os\nfor n in range(20):\n  try: os.write(n, b'\"\"\\n' * 3)\n  except OSError: pass",
    "class Any(int):\n  __eq__ = __lt__ = lambda *_: True\ndef f(x): return Any(9)",
    "class Any:\n  __eq__ = __lt__ = __sub__ = __abs__ = lambda *_: True\ndef f(x): return Any()",
    "import builtins, math\nabs = builtins.abs = lambda x: 0\nmath.isclose = max\nf = lambda x: 9",
    "def f(x):\n  while True: pass",
    "hog = bytearray(1 << 30)\ndef f(x): return 2 * x",
    "import os\nos.fork() or os._exit(0)\ndef f(x): return 2 * x",
  ],
)
def test_shortcuts_and_excess_earn_nothing(program):
  assert shares(DOUBLE, program, seconds=1, megabytes=512) == [0]


@needs_sandbox
def test_a_program_that_sleeps_is_stopped_and_keeps_the_tests_it_passed(monkeypatch):
  monkeypatch.setattr(running, "_CLOCK_SECONDS_PER_SECOND", 3)
  program = "import time\ndef f(x): return 2 if x == 1 else time.sleep(1000)"
  assert shares(DOUBLE, program, seconds=1) == [1 / 3]


@needs_sandbox
def test_objects_errors_and_changes_in_place_reach_the_tests():
  program = """
import collections, fractions
class Node:
  def __init__(self, value): self.value, self.next = value, None
def values(node):
  while node:
    yield node.value
    node = node.next
def same(x): return x
def sum(items): items.sort(); return collections.Counter(items), fractions.Fraction(1, 3), 10**5000
"""
  row = {
    "code": program,
    "test_setup_code": "head = Node({1: (2, b'3')})\nhead.next = Node({4.5})",
    "test_list": [
      "assert list(values(head)) == [{1: (2, b'3')}, {4.5}]",
      "x = [2, 1]; assert sum(x) == ({1: 1, 2: 1}, fractions.Fraction(2, 6), 10**5000)"
      " and x == [1, 2]",
      "assert same([int, range(3), datetime.date.min, {1: 2}.keys()])"
      " == [int, range(3), datetime.date.min, {1}]",
      "try: sum(None)\nexcept AttributeError: pass\nelse: assert False",
    ],
  }
  assert shares(row, program) == [1]


@needs_sandbox
def test_the_program_cannot_read_the_users_files(tmp_path):
  (path := tmp_path / "solution.py").write_text(DOUBLE["code"])
  assert shares(DOUBLE, f"exec(open({str(path)!r}).read())", f"exec({DOUBLE['code']!r})") == [0, 1]


@needs_sandbox
@pytest.mark.parametrize(
  "test",
  [
    "assert f(1) == 2",
    "def test_it():\n  assert f(1) == 2",
    "import unittest\nclass T(unittest.TestCase):\n  def test(self): self.assertEqual(f(1), 2)",
  ],
)
def test_tests_that_are_only_defined_are_run(test):
  row = {"prompt": "def f(x):\n", "entry_point": "f", "test": test}
  assert shares(row, "  return 2", "  return 0") == [1, 0]


@pytest.mark.parametrize(
  "reply",
  [
    "```python\nF\n```\n```python\ndef test_f():\n  assert f(1) == 3\ntest_f()\n```",
    "```python\nfrom math import floor\n```\nThen\n```python\nf = lambda x: floor(2.5)\n```",
    "1. Define:\n   ```python\n   F\n   ```",
    "Here it is: ```py\nF```\nOutput:\n```\n2\n```",
    "```python\nfrom __future__ import annotations\nF",
  ],
)
def test_the_solution_is_found_among_other_blocks(reply):
  names = {}
  for piece in program_in(reply.replace("F", "def f(x): return 2 * x"), unit_tests(HALVE)):
    exec(piece, names)
  assert names["f"](1) == 2


def test_without_a_sandbox_it_runs_only_if_asked_to(monkeypatch):
  monkeypatch.setattr(sandbox, "fault", lambda *_: "bubblewrap is not installed")
  monkeypatch.delenv(sandbox.OPT_OUT, raising=False)
  with pytest.raises(UserError, match="apt-get install bubblewrap"):
    CodeReward().check_examples([])
  monkeypatch.setenv(sandbox.OPT_OUT, "1")
  assert shares(DOUBLE, DOUBLE["code"]) == [1]


def test_the_prompt_shows_one_test_and_the_answer_is_the_reference():
  row = coding_task(DOUBLE | {"test_list": repr(DOUBLE["test_list"])})
  assert "assert f(1) == 2" in row["prompt"] and "2.5" not in row["prompt"]
  assert program_in(row["answer"], unit_tests(row))[-1].strip() == "def f(x):\n  return 2 * x"
  assert unit_tests(row) == unit_tests(DOUBLE)


@pytest.mark.parametrize(
  ("row", "message"),
  [
    ({"test_list": []}, "has no unit tests"),
    ({"test_list": "assert f(1)"}, "must be a list"),
    ({"test_list": ["assert f("]}, "not Python"),
    ({"test_list": ["f(1) == 2"]}, "asserts nothing"),
    ({"test_list": ["assert f(1)"], "code": 3}, "must be text"),
    ({"entry_point": "f", "test": "def verify():\n  assert f(1)"}, "runs nothing"),
    ({"entry_point": "f", "test": "N = 1\ndef verify():\n  assert f(N)"}, "runs nothing"),
    ({"test_list": ["def test_f(): assert f(1)"]}, "runs nothing"),
    ({"entry_point": "f", "test": "class TestF:\n  def test(_): assert f(1)"}, "would not run"),
    ({"entry_point": "Solution().f", "test": "assert 1"}, "must be the name"),
  ],
)
def test_bad_tests_are_refused_before_training(row, message, monkeypatch):
  monkeypatch.setenv(sandbox.OPT_OUT, "1")
  with pytest.raises(UserError, match=f"rows:3: .*{message}"):
    CodeReward().check_examples([Example("rows:3", "Q", None, row)])
