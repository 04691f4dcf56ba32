"""What a confined process can reach, tried on files and a server of the test's own."""

import os
import socket
import subprocess
import sys

import pytest

from rl_lm import sandbox
from rl_lm.errors import UserError

needs_sandbox = pytest.mark.skipif(bool(sandbox.fault()), reason=sandbox.fault())


def works(code, wrap=sandbox.confined):
  return not subprocess.run(wrap([sys.executable, "-c", code]), capture_output=True).returncode


@needs_sandbox
def test_the_users_files_variables_and_servers_are_out_of_reach(tmp_path, monkeypatch):
  (secret := tmp_path / "secret").write_text("x")
  monkeypatch.setenv("TEST_TOKEN", "x")
  monkeypatch.chdir(tmp_path)
  monkeypatch.syspath_prepend(tmp_path)
  with socket.create_server(("127.0.0.1", 0)) as server:
    for code in (
      f"open({str(secret)!r}).read()",
      "import os; os.environ['TEST_TOKEN']",
      f"import socket; socket.create_connection({server.getsockname()})",
    ):
      assert works(code, wrap=list) and not works(code)


@needs_sandbox
def test_only_a_fresh_scratch_folder_can_be_written(tmp_path):
  def shown(command):
    return sandbox.confined(command, [tmp_path])

  (given := tmp_path / "given").write_text("x")
  assert works(f"assert open({str(given)!r}).read() == 'x'", shown)
  for path in (given, tmp_path / "new", "/new", "/dev/shm/new"):
    assert not works(f"open({str(path)!r}, 'w')", shown)
  assert works("open('scratch', 'x')") and works("open('scratch', 'x')")


@needs_sandbox
def test_python_may_have_been_started_by_a_relative_path(tmp_path, monkeypatch):
  roundabout = f"{tmp_path}/{os.path.relpath(sys.executable, tmp_path)}"
  monkeypatch.setattr(sys, "executable", roundabout)
  assert works("")


def test_without_a_sandbox_the_user_must_opt_out(monkeypatch):
  monkeypatch.setattr(sandbox, "fault", lambda: "bubblewrap is not installed")
  monkeypatch.setenv(sandbox.OPT_OUT, "0")
  with pytest.raises(UserError, match=r"It runs .* not installed.*RL_LM_NO_SANDBOX=1"):
    sandbox.require("It")
  monkeypatch.setenv(sandbox.OPT_OUT, "1")
  sandbox.require("It")
