"""A small cloud on this machine, and a checkout to launch from."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.launch.gcloud import ZONE

ROOT = Path(__file__).parents[2]
# PATH holds these and the stand-ins alone, so no real gcloud or installer can be reached.
TOOLS = (
  "awk bash cat cksum cp date dirname flock git grep gzip ln mkdir mv nohup readlink rm setsid tar "
  "touch tr true"
)
STAND_INS = {
  "gcloud": f'exec "{sys.executable}" -IS "{ROOT}/tests/launch/gcloud.py" "$@"',
  "sleep": '[[ ! -p $CLOUD/wait ]] || cat "$CLOUD/wait"',
  "tail": f'exec "{shutil.which("tail")}" --sleep-interval=0.02 "$@"',
  "python3": """
    [[ $* == "-m pip install --quiet --target tools uv" ]]
    mkdir -p tools/bin && cp "$PATH/stand-in-uv" tools/bin/uv""",
  "stand-in-uv": """
    printf '%s\\n' "$* as of $UV_EXCLUDE_NEWER" >>~/installed
    [[ -e setup.py && $* != *no-such-package* ]]
    [[ $1 != venv ]] || { mkdir -p .venv/bin && cp "$PATH/stand-in-python" .venv/bin/python; }""",
  # With these, --distributed asks no metadata server who its peers are.
  "stand-in-python": f"""
    [[ $JAX_COORDINATOR_ADDRESS == 127.0.0.1:* ]] || exit 99
    [[ $JAX_NUM_PROCESSES && $JAX_PROCESS_ID && $JAX_PLATFORMS == cpu ]] || exit 99
    exec "{sys.executable}" "$@"
    """,
}
FAKE_TRAINER = """
import json, os, signal, sys
signal.signal(signal.SIGTERM, lambda *args: sys.exit(143))
print("training on", os.environ["JAX_PROCESS_ID"])
with open(os.path.expanduser("~/runs"), "a") as file:
  print(json.dumps({"argv": sys.argv[1:], "cwd": os.getcwd(), "env": dict(os.environ)}), file=file)
if "--forever" in sys.argv:
  signal.pause()
sys.exit(2 if "--mistake" in sys.argv else 0)
"""


def wait_for(condition):
  deadline = time.monotonic() + 600
  while not (result := condition()):
    assert time.monotonic() < deadline
    time.sleep(0.02)
  return result


def json_lines(path):
  return [json.loads(x) for x in path.read_text().split("\n")[:-1]] if path.exists() else []


class Cloud:
  """Runs `launch_tpu.sh` for the slice `pod`, which has two workers."""

  def __init__(self, folder):
    self.folder, self.checkout, tools = folder / "cloud", folder / "my checkout", folder / "bin"
    for path in (self.folder, self.checkout, tools):
      path.mkdir()
    for tool in TOOLS.split():
      (tools / tool).symlink_to(shutil.which(tool))
    for name, text in STAND_INS.items():
      (tools / name).write_text(f"#!{tools}/bash\nset -e\n{text}\n")
      (tools / name).chmod(0o755)
    self.environment = {"PATH": str(tools), "HOME": str(folder / "me"), "CLOUD": str(self.folder)}
    (self.folder / "state.json").write_text("{}")
    self.set(name="pod", project=None, logged_in=True, workers=2, drops=None, coming=[])
    self.set(machines=None, request=None, outcome=["READY", "ACTIVE"], port=_free_port())
    self.set(environment={"PATH": str(tools), "JAX_PLATFORMS": "cpu"})
    shutil.copy(ROOT / "launch_tpu.sh", self.checkout)
    self.write({"setup.py": "", "rl_lm/__init__.py": "", "rl_lm/main.py": FAKE_TRAINER})
    self.git("init")
    self.git("add", ".")

  @property
  def state(self):
    return json.loads((self.folder / "state.json").read_text())

  def set(self, **values):
    (self.folder / "state.json").write_text(json.dumps(self.state | values))

  def write(self, files):
    for name, text in files.items():
      (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
      (self.checkout / name).write_text(text)

  def git(self, *arguments):
    options = {"cwd": self.checkout, "env": self.environment, "capture_output": True}
    subprocess.run(["git", *arguments], check=True, **options)

  def begin(self, *words):
    return subprocess.Popen(
      ["bash", "launch_tpu.sh", *words],
      cwd=self.checkout,
      env=self.environment,
      stdout=subprocess.PIPE,
      stderr=subprocess.STDOUT,
      text=True,
    )

  def __call__(self, command, *arguments, status=0):
    """Returns what the command printed."""
    with self.begin(command, "pod", f"--zone={ZONE}", *arguments) as process:
      output = process.communicate()[0]
    assert process.returncode == status, output
    return output

  def calls(self, verb=None):
    calls = json_lines(self.folder / "calls.jsonl")
    return [call for call in calls if verb in (None, call[3])]

  def home(self, worker):
    return self.folder / "workers" / str(worker)

  def runs(self, worker, count=1):
    """Returns what the fake trainer was started with, once there are `count` starts."""
    wait_for(lambda: len(json_lines(self.home(worker) / "runs")) >= count)
    return json_lines(self.home(worker) / "runs")

  def kill(self):
    for pid in self.folder.glob("workers/*/rl_lm_launch/pid"):
      if not (pid.parent / "status").read_text():  # Or the number may be another's by now.
        with contextlib.suppress(ProcessLookupError):
          os.killpg(int(pid.read_text()), signal.SIGKILL)
        subprocess.run(["flock", pid.parent / "lock", "true"], check=True)

  def preempt(self):
    self.kill()
    shutil.rmtree(self.folder / "workers")
    self.set(machines=None, request="SUSPENDED", port=_free_port())


def _free_port():
  with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    return probe.getsockname()[1]


@pytest.fixture
def cloud(tmp_path):
  if sys.platform != "linux":
    pytest.skip("The workers' side needs Linux.")
  yield (cloud := Cloud(tmp_path))
  cloud.kill()


@pytest.fixture
def pod(cloud):
  """The same, with the slice there already."""
  cloud.set(machines="READY", request="ACTIVE")
  return cloud
