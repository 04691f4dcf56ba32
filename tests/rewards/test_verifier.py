import os
import subprocess
import sys
from pathlib import Path

import pytest

import rl_lm
from rl_lm.errors import UserError
from rl_lm.rewards import make_reward, maths
from rl_lm.rewards.verifier import Verifier, VerifierError
from tests.rewards.episodes import group, totals

TOWER = r"\boxed{9^{9^{9^9}}}"


@pytest.fixture
def verifier(monkeypatch):
  verifier = Verifier()
  monkeypatch.setattr(maths, "_VERIFIER", verifier)
  yield verifier
  verifier.close()


def test_runaway_answer_is_wrong_and_killed_and_the_next_is_graded(verifier):
  reward = make_reward("ternary", error_penalty=2)
  verifier.deadline = 0.5  # Shorter than the worker's start-up.
  assert totals(reward(group("It is 18."))) == [1]
  pid = verifier.process.pid
  assert totals(reward(group(TOWER))) == [-2]
  with pytest.raises(ProcessLookupError):
    os.kill(pid, 0)
  assert totals(reward(group("It is 18.", "It is 19."))) == [1, -2]


def test_gold_that_outlasts_the_deadline_is_an_error(verifier):
  verifier.deadline = 0.05
  with pytest.raises(UserError, match="gold answer"):
    verifier.verify("1", "+".join(f"x_{{{n}}}" for n in range(20_000)))


def test_worker_that_died_while_idle_is_replaced(verifier):
  assert verifier.verify("0.5", "1/2")
  verifier.process.kill()
  verifier.process.wait()
  assert verifier.verify("0.5", "1/2")


def test_broken_worker_is_an_error_not_a_wrong_answer(verifier, tmp_path, monkeypatch):
  (tmp_path / "math_verify.py").write_text("raise ImportError('damaged install')")
  monkeypatch.syspath_prepend(tmp_path)
  with pytest.raises(VerifierError, match="damaged install"):
    maths.math_correct("It is 18.", "18")
  (score,) = make_reward("math")(group("It is 18."))
  assert score.total is None and "damaged install" in score.error


def test_script_needs_no_main_guard_and_its_death_ends_the_worker(tmp_path):
  # The worker is handed a copy of the script's stdout, so reading to the end waits for both.
  (tmp_path / "script.py").write_text(
    "import functools, os, subprocess\n"
    "from rl_lm.rewards import math_correct\n"
    "subprocess.Popen = functools.partial(subprocess.Popen, pass_fds=[os.dup(1)])\n"
    "print(math_correct('It is 0.5.', '1/2'), flush=True)\n"
    "os._exit(0)\n"
  )
  result = subprocess.run(
    [sys.executable, tmp_path / "script.py"],
    env={**os.environ, "PYTHONPATH": str(Path(rl_lm.__file__).parents[1])},
    stdout=subprocess.PIPE,
    timeout=300,
  )
  assert result.stdout == b"True\n"
