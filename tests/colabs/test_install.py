"""The notebooks' install cell, with stand-ins for pip and for the installed packages."""

import subprocess
from types import SimpleNamespace

import pytest

from tests.colabs.notebooks import NAMES, ROOT, read, tagged

CELL = tagged(read("quickstart"), "install").source


@pytest.fixture
def install(monkeypatch):
  """Runs the cell in colabs/, and returns what it asked pip to install."""
  monkeypatch.chdir(ROOT / "colabs")

  def run(packages, source="..", upgrades=(), status=0):
    asked, packages = [], dict(packages)

    def pip(command, **_):
      asked.extend(map(str, command[4:]))
      packages.update(upgrades, rl_lm="0.1.0")
      return subprocess.CompletedProcess(command, status, stderr=b"No space left")

    def distributions():
      return [SimpleNamespace(name=name, version=version) for name, version in packages.items()]

    with monkeypatch.context() as patch:
      patch.setattr(subprocess, "run", pip)
      patch.setattr("importlib.metadata.distributions", distributions)
      exec(CELL.replace('SOURCE = ".."', f"SOURCE = {source!r}"), {})
    return asked

  return run


def test_every_notebook_starts_with_the_same_cell():
  for name in NAMES:
    assert next(cell for cell in read(name).cells if cell.cell_type == "code").source == CELL


def test_it_installs_once(install):
  assert install({"jax": "0.10.2"}) == [str(ROOT)]
  assert install({"rl_lm": "0.1.0"}, "nowhere") == []


@pytest.mark.parametrize(
  ("plugin", "extra"),
  [("jax_cuda12_plugin", "cuda12"), ("jax-cuda13-plugin", "cuda13"), ("libtpu", "tpu")],
)
def test_the_plugin_moves_with_jax(install, plugin, extra):
  assert install({"jax": "0.7.2", plugin: "0.7.2"}) == [str(ROOT), f"jax[{extra}]"]


def test_a_url_or_an_archive_will_do(install, tmp_path):
  (archive := tmp_path / "rl_lm.zip").touch()
  for source in (str(archive), "git+https://example.org/rl_lm"):
    assert install({}, source) == [source]


@pytest.mark.parametrize("source", ["rl_lm", "rl-lm", "", "/"])
def test_it_never_asks_an_index_for_the_name(install, source):
  with pytest.raises(RuntimeError, match="set SOURCE"):
    install({}, source)


def test_it_says_what_went_wrong(install):
  with pytest.raises(RuntimeError, match="No space left"):
    install({}, status=1)
  with pytest.raises(RuntimeError, match="Restart the runtime"):
    install({"numpy": "2.0.2"}, upgrades={"numpy": "2.1.0"})
