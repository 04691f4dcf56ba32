"""Runs every notebook with `SMALL = True`, in a real kernel with eight simulated devices.

They share that kernel, and so its imports and compiled programs, but none of their variables.
"""

import base64
import io
import os
import re

import matplotlib.image
import nbformat
import numpy as np
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from tests.colabs.notebooks import NAMES, ROOT, read, tagged

# For each notebook: how many pictures, what it must print, and what must hold at its end.
EXPECTED = {
  "quickstart": (
    1,
    [r"The score changed by [+-]\d", r"614\+287\+953= ", r"<iframe srcdoc=.*doctype html"],
    "len(steps) == 2 and steps[-1]['spectrum_drift'] < 1e-4",
  ),
  "own_model": (
    1,
    [r"\(\[1.0, 0.0\], \[-0.08, -0.01\]\)", r"After 2 steps\s+What is \d+ plus"],
    "all(step['reward/brief'] < 0 < step['grad_norm'] for step in steps)",
  ),
  "iso_optax": (
    1,
    [r"^Adam: .* spectrum by \S+e-0[12]", r"ISO-Adam: .* spectrum by \S+e-0[67]"],
    "DEVICES == 8 and all(r[-1] > 2 * r[0] for _, r in runs.values())",
  ),
  "frontier": (
    3,
    [
      r"\| cascade \| then penalty_0 +\| 2 ",
      r"\| vote +\| penalty_5",
      r"has 2, and penalty_\d says",
    ],
    "list(family.sets['test'].trained) == [0, 5] and len(answers) == 4",
  ),
  "merging": (
    1,
    [r"conflict rate", r"capitals: base \d\.\d\d, reverse expert .* iso \d\.\d\d"],
    "all(expert['update_norm'] > 0 for expert in diagnostics['experts'])",
  ),
  "tools": (
    1,
    [r"'name': 'stock', 'content': '\d'", r"Error: KeyError: 'XYZ'", r"^assistant: "],
    "len(steps) == 2 and results['after']['examples'] == 4",
  ),
  "new_method": (
    1,
    [r"\| GRPO +\| \d\.\d+ +\| \d\.\d+", r"\| thermostat +\| \d\.\d+"],
    # A random model's entropy is above the target, so the hook must have cut the bonus.
    "0 < study.curve('thermostat', 'bonus')[1].max() < 0.1",
  ),
}


@pytest.fixture(scope="module")
def execute(tmp_path_factory):
  folder = tmp_path_factory.mktemp("notebooks")
  specs = KernelSpecManager(kernel_dirs=[])  # This Python, whatever kernels the user has.
  manager = AsyncKernelManager(kernel_spec_manager=specs, transport="ipc", ip=str(folder / "k"))
  client = NotebookClient(new_notebook(), manager, timeout=600, store_widget_state=False)
  env = {**os.environ, "JAX_NUM_CPU_DEVICES": "8", "HF_HUB_OFFLINE": "1", "IPYTHONDIR": str(folder)}

  def run(cells):
    client.nb = new_notebook(cells=[new_code_cell("%reset -f"), *cells])
    for index, cell in enumerate(client.nb.cells):
      client.execute_cell(cell, index)
    return [output for cell in client.nb.cells for output in cell.get("outputs", [])]

  with client.setup_kernel(cwd=folder, env=env, cleanup_kc=True):
    yield run


def pictures(outputs):
  found = (output.get("data", {}).get("image/png") for output in outputs)
  return [matplotlib.image.imread(io.BytesIO(base64.b64decode(png))) for png in found if png]


def text(outputs):
  shown = [o.get("text", "") for o in outputs if o.get("name") == "stdout"]
  shown += [v for o in outputs for k, v in o.get("data", {}).items() if k.startswith("text/")]
  return "\n".join(shown)


@pytest.mark.parametrize("name", NAMES)
def test_it_runs_and_shows_its_results(name, execute):
  notebook, (count, patterns, holds) = read(name), EXPECTED[name]
  tagged(notebook, "parameters").source = "SMALL = True"
  outputs = execute([*notebook.cells, new_code_cell(f"assert {holds}")])
  shown = [picture[..., :3] for picture in pictures(outputs)]
  assert len(shown) == count and all(picture.std() > 0.05 for picture in shown)
  assert np.sum(np.ptp(shown[0], axis=-1) > 0.2) > 200  # Axes and labels are grey, and data is not.
  for pattern in patterns:
    assert re.search(pattern, text(outputs), re.MULTILINE), pattern


@pytest.mark.parametrize("name", NAMES)
def test_it_is_saved_whole_and_documented(name):
  notebook = read(name)
  nbformat.validate(notebook)
  assert tagged(notebook, "parameters").source.startswith("SMALL = False")
  outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
  assert len(pictures(outputs)) == EXPECTED[name][0]
  assert f"colabs/{name}.ipynb" in (ROOT / "docs/notebooks.md").read_text()


def test_the_new_method_takes_thirty_lines():
  assert len(tagged(read("new_method"), "method").source.splitlines()) <= 30
