"""Figures for files and notebooks. They never touch pyplot's state, and need no display."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from rl_lm.checkpoints.files import write_bytes

if TYPE_CHECKING:
  from matplotlib.axes import Axes
  from matplotlib.figure import Figure


def figure(columns: int = 1, rows: int = 1) -> "tuple[Figure, list[Axes]]":
  """Returns a figure and its panels, row by row."""
  from matplotlib.figure import Figure

  whole = Figure(figsize=(4.4 * columns, 3.4 * rows), layout="constrained")
  panels = list(whole.subplots(rows, columns, squeeze=False).flat)
  for panel in panels:
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.25)
  return whole, panels


def save(whole: "Figure", path: Path) -> None:
  """Writes a PNG."""
  picture = io.BytesIO()
  whole.savefig(picture, format="png", dpi=110)
  write_bytes(path, picture.getvalue())


def plain(text: object) -> str:
  """Returns a label that shows `text` as it is. Between dollar signs it would be read as maths."""
  return str(text).replace("$", r"\$")
