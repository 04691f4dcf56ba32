"""Limits, confinement and Dafny 4's command line, against shell scripts that stand in for it."""

import json
import os
from pathlib import Path

import pytest

import rl_lm
from rl_lm import command_line, sandbox
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.recipes.dafny import command, grading
from rl_lm.recipes.dafny.batches import Checker, Report
from rl_lm.recipes.dafny.grading import Rung
from rl_lm.recipes.dafny.probes import Probed
from rl_lm.recipes.dafny.verifier import verifier_of

CLOSING = "echo Dafny program verifier finished with"
# It refuses or fails the files that have a certain word, in the wording of Dafny 4.
FOUR = f"""
[ "$1 $2 $3 $4" = "verify --cores=1 --verification-time-limit=1 --allow-warnings" ] || exit 1
shift 4; errors=0
for file in $(grep -l garbled "$@"); do
  echo "../..$file(1,7): Error: invalid UnaryExpression"; echo "1 parse errors detected in $file"
  exit 2
done
grep -q hangs "$@" && sleep 60
grep -q crashes "$@" && echo Unhandled exception. && exit 134
for file in $(grep -l 'y := 2' "$@"); do
  echo "$file(1,48): Error: a postcondition could not be proved on this return path"
  echo "$file(3,36): Related location: this is the postcondition that could not be proved"
  echo "$file(2,1): Warning: unusual indentation"; errors=$((errors + 1))
done
{CLOSING} 1 verified, $errors errors; exit $((errors ? 4 : 0))
"""


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
  def install(script):
    path = tmp_path / "dafny"
    path.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo 4.9.1+abc && exit\n{script}\n')
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return Checker(command.installed(), seconds=1, megabytes=512)

  return install


def test_dafny_4s_messages_go_to_their_programs_and_one_crash_harms_no_other(stand_in):
  check = stand_in(FOUR)
  verifier = verifier_of(changed(rl_lm.load_config("dafny:tiny"), {"verifier.seconds": 1}))
  assert verifier.checker.dafny == check.dafny and not check.dafny.is_legacy
  fine, wrong, garbled, crashes = verifier(["y := 1", "y := 2", "garbled", "crashes"])
  assert fine == Report(True)
  assert crashes == Report(False, [(0, "Dafny ended with status 134: Unhandled exception.")])
  assert wrong.valid and [line for line, _ in wrong.faults] == [1]
  assert garbled == Report(False, [(1, "Error: invalid UnaryExpression")])


@pytest.mark.parametrize(
  "script",
  [
    "exit 0",
    f"{CLOSING} 0 verified, 0 errors; exit 4",
    f"{CLOSING} 0 verified, 0 errors, 1 time out",
    f"echo Prover error: Invalid PING response; {CLOSING} 0 verified, 0 errors",
    f"echo 'p0.dfy(1,1): Error: x'; {CLOSING} 0 verified, 2 errors; exit 4",
  ],
)
def test_output_that_does_not_add_up_is_never_a_verdict(stand_in, script):
  assert stand_in(script)([""])[0].crash
  with pytest.raises(UserError, match="does not tell a right proof from a wrong one"):
    verifier_of()


def test_a_hang_or_a_flood_is_stopped_and_waited_for_twice_at_most(stand_in, monkeypatch):
  stopped, waits = Report(False, [(0, "It passed the limit on time or on output.")]), []
  assert stand_in("yes")([""]) == [stopped]

  def awaited(process, seconds, real=command._awaited):
    hangs = any("hangs" in Path(word).read_text() for word in process.args if word.endswith(".dfy"))
    waits.extend([seconds] * hangs)
    return real(process, 0.1 if hangs else seconds)

  monkeypatch.setattr(command, "_awaited", awaited)
  assert stand_in(FOUR)(["a", "b", "c", "hangs lemma lemma"]) == [*[Report(True)] * 3, stopped]
  assert waits == [60 + 2 + 3 * 2, 60 + 2]


@pytest.mark.parametrize(("strong", "rung"), [(True, Rung.STRONG), (False, Rung.VALID)])
def test_a_vacuity_probe_that_times_out_vouches_for_nothing(strong, rung):
  faults = [(3, "Verification of 'M' timed out"), *[(2, "Error: A precondition")] * (not strong)]
  assert grading._graded(Probed("a\nb\nc", {2}, {3}), Report(True, faults)).rung == rung


def test_a_saved_config_names_no_translator_unasked(tmp_path):
  config = changed(rl_lm.load_config("dafny"), {"translator.factory": "theirs.py:Model"})
  (tmp_path / "checkpoints").mkdir()
  (tmp_path / "checkpoints/run.json").touch()
  (tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
  with pytest.raises(UserError, match=r"sets translator\.factory"):
    command_line.parse(["--mode=sample", f"--workdir={tmp_path}"], "")


@pytest.mark.skipif(bool(sandbox.fault(proc=True)), reason="There is no sandbox.")
def test_the_verifier_is_confined(stand_in, tmp_path, monkeypatch):
  (secret := tmp_path / "secret").write_text("secret")
  monkeypatch.setenv("A_KEY", "secret")
  script = f"""echo "$A_KEY" $(cat {secret}) $(ulimit -d) $(grep -o '^ *[a-z0-9]*:' /proc/net/dev)
    echo changed > "$1" || echo read-only; echo > {tmp_path}/written"""
  output = stand_in(f"exec 2> /dev/null; {script}").dafny.call([], {"p.dfy": ""}, 1, 512)
  assert output.text.split() == [str(512 << 10), "lo:", "read-only"]
  assert not (tmp_path / "written").exists()


def test_a_missing_verifier_and_bad_options_stop_the_start(tmp_path, monkeypatch):
  monkeypatch.setenv("PATH", str(tmp_path))
  with pytest.raises(UserError, match=r"not installed.*apt-get install dafny"):
    rl_lm.train("dafny:tiny", tmp_path / "run")
  with pytest.raises(UserError, match=r"verifier\.seconds is 0"):
    verifier_of(changed(rl_lm.load_config("dafny"), {"verifier.seconds": 0}))
