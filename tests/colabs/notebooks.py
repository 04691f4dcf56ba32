"""Reads the notebooks in colabs/."""

from pathlib import Path

import nbformat

ROOT = Path(__file__).parents[2]
NAMES = sorted(path.stem for path in ROOT.glob("colabs/*.ipynb"))


def read(name):
  return nbformat.read(ROOT / f"colabs/{name}.ipynb", as_version=4)


def tagged(notebook, tag):
  (cell,) = (cell for cell in notebook.cells if tag in cell.metadata.get("tags", ()))
  return cell
