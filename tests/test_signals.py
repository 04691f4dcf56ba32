import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rl_lm import signals
from rl_lm.checkpoints.lock import locked


def test_a_signal_waits_for_the_block_and_a_repeated_sigterm_changes_nothing():
  before, reached = signal.getsignal(signal.SIGTERM), []
  with pytest.raises(SystemExit) as stop, signals.handled(), signals.deferred():
    signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)
    reached.append("the end")
  assert reached and stop.value.code == 143
  assert signal.getsignal(signal.SIGTERM) is before and not signals.received()


def test_a_second_ctrl_c_does_not_wait():
  before, reached = signal.signal(signal.SIGINT, signal.default_int_handler), []
  with pytest.raises(KeyboardInterrupt), signals.handled(), signals.deferred():
    for press in ("first", "second"):
      signal.raise_signal(signal.SIGINT)
      reached.append(press)
  signal.signal(signal.SIGINT, before)
  assert reached == ["first"]


def test_a_stop_that_a_library_turns_into_an_error_is_still_a_stop():
  with pytest.raises(KeyboardInterrupt), signals.handled():
    try:
      signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
      raise ImportError("initialization failed") from None


def test_another_thread_leaves_the_handlers_alone():
  def handler_within():
    with signals.handled(), signals.deferred():
      return signal.getsignal(signal.SIGTERM)

  with ThreadPoolExecutor(1) as pool:
    assert pool.submit(handler_within).result() is signal.getsignal(signal.SIGTERM)


FORKS = """
import os, pathlib, signal, sys
from rl_lm import signals
from rl_lm.checkpoints.lock import locked

with signals.handled(), signals.deferred(), locked(pathlib.Path(sys.argv[1])):
  if not os.fork():
    print(signal.getsignal(signal.SIGTERM).name, flush=True)
    sys.stdin.read()
    os._exit(0)
  os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_forked_child_that_outlives_a_kill_has_neither_the_handlers_nor_the_lock(tmp_path):
  pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
  with subprocess.Popen([sys.executable, "-c", FORKS, tmp_path], **pipes) as parent:
    assert parent.stdout.readline() == b"SIG_DFL\n"
    assert parent.wait() == -signal.SIGKILL
    with locked(tmp_path):
      assert (tmp_path / ".lock").exists()
