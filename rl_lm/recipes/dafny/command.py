"""Finds the installed Dafny, and calls it once, in the sandbox and within limits."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rl_lm import sandbox
from rl_lm.errors import UserError

_MOST_OUTPUT = 4 << 20
_START_SECONDS = 60
_INSTALL = (
  "Put Dafny 4 on the PATH (https://github.com/dafny-lang/dafny/releases), or run "
  "`apt-get install dafny` for Debian's 2.3."
)
# Not `ulimit -v`: .NET reserves far more addresses than it uses.
_LIMITS = 'ulimit -c 0; ulimit -d "$1" 2> /dev/null; shift; exec "$@"'
_VERSION = re.compile(r"^(?:Dafny )?(\d+\.\d+\.\d+)", re.MULTILINE)


class Output(NamedTuple):
  """What a call printed. Its exit `status` is None if it passed the limit on time or output."""

  status: int | None
  text: str


class Dafny(NamedTuple):
  """An installed verifier."""

  path: str
  version: str

  @property
  def is_legacy(self) -> bool:
    """Whether it has the command line of before version 4."""
    return int(self.version.partition(".")[0]) < 4

  def verify_options(self, seconds: int) -> list[str]:
    """Nothing is compiled, so no model-written program ever runs."""
    if self.is_legacy:  # Its default encoding of types takes half as long again.
      quick = ["/errorTrace:0", "/errorLimit:1", "/typeEncoding:a"]
      return ["/compile:0", "/nologo", "/noIncludes", *quick, f"/timeLimit:{seconds}"]
    # From 4.5, a warning fails the call unless it is allowed.
    warnings = ["--allow-warnings"] * (tuple(map(int, self.version.split("."))) >= (4, 5))
    return ["verify", "--cores=1", f"--verification-time-limit={seconds}", *warnings]

  def call(
    self, options: Sequence[str], files: Mapping[str, str], seconds: float, megabytes: int
  ) -> Output:
    """Runs it on `files`, which are texts by name. It has `seconds`, and time to start."""
    with tempfile.TemporaryDirectory(prefix="rl_lm_dafny_") as folder:
      paths = [Path(folder, name) for name in files]
      for path, text in zip(paths, files.values(), strict=True):
        path.write_bytes(text.encode(errors="replace"))
      readable, variables = self._surroundings()
      command = ["env", *variables, self.path, *options, *map(str, paths)]
      limited = ["sh", "-c", _LIMITS, "sh", str(megabytes << 10), *command]
      streams = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
      with sandbox.started(limited, [Path(folder), *readable], proc=True, **streams) as process:
        return _awaited(process, _START_SECONDS + seconds)

  def _surroundings(self) -> tuple[list[Path], list[str]]:
    """Returns what it must read outside /usr, and the variables with which it finds that."""
    program, solver = Path(self.path), shutil.which("z3")
    # Its whole folder only if that is Dafny's own, and not such a one as the user's home.
    is_own = any(any(program.parent.glob(name)) for name in ("Dafny*.dll", ".store"))
    readable = [program.parent if is_own else program, Path("/etc/mono"), Path("/etc/dotnet")]
    folders = ["/usr/bin", "/bin", "/usr/local/bin"]
    variables = ["DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1", "DOTNET_CLI_TELEMETRY_OPTOUT=1"]
    if solver:
      readable.append(Path(solver))
      folders.insert(0, os.path.dirname(solver))
    if runtime := os.environ.get("DOTNET_ROOT"):
      readable.append(Path(runtime))
      variables.append(f"DOTNET_ROOT={runtime}")
      folders.append(runtime)
    return readable, [*variables, f"PATH={os.pathsep.join(folders)}"]


def _awaited(process: subprocess.Popen[bytes], seconds: float) -> Output:
  late = threading.Event()

  def stop() -> None:
    late.set()
    sandbox.kill(process)

  timer = threading.Timer(seconds, stop)
  timer.daemon = True
  timer.start()
  try:
    assert process.stdout
    if len(printed := process.stdout.read(_MOST_OUTPUT)) == _MOST_OUTPUT:
      stop()
    status = process.wait()
  finally:
    timer.cancel()
  return Output(None if late.is_set() else status, printed.decode(errors="replace"))


def installed() -> Dafny:
  """Returns the `dafny` on the PATH. No config key names it, so no workdir can name a program."""
  if not (found := shutil.which("dafny")):
    raise UserError(f"The Dafny verifier is not installed. {_INSTALL}")
  return _identified(os.path.realpath(found))


@functools.cache
def _identified(path: str) -> Dafny:
  """Version 2 knows neither option, but gives its version before it complains of the second."""
  for option in ("--version", "/version"):
    try:
      done = subprocess.run(
        [path, option], capture_output=True, errors="replace", timeout=_START_SECONDS
      )
    except (OSError, subprocess.TimeoutExpired) as error:
      raise UserError(f"{path} does not run: {error}. {_INSTALL}") from None
    if found := _VERSION.search(done.stdout):
      return Dafny(path, found[1])
  raise UserError(f"{path} tells no version: {(done.stderr or done.stdout)[:300]!r}. {_INSTALL}")
