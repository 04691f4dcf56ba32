"""`--mode=diagnose`, and `rl_lm.diagnose`."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from rl_lm import signals
from rl_lm.checkpoints import files
from rl_lm.checkpoints.lock import locked
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands.merge import as_user_error, check_can_write, write_merged
from rl_lm.commands.merge_inputs import input_names, open_inputs
from rl_lm.errors import UserError, choose
from rl_lm.merging.diagnostics import Diagnostics
from rl_lm.merging.spectra import SpectrumSwap
from rl_lm.model.weights import DTYPES

_EXPERT_KEYS = ("update_norm", "relative_norm", "changed_share", "spectral_drift", "kappa")
_PAIR_KEYS = ("conflict_norm", "conflict_rate", "cosine", "scale_free_conflict")


def diagnose(
  base: str | Path,
  experts: Sequence[str | Path],
  workdir: str | Path,
  *,
  threshold: float = Diagnostics.threshold,
  spectra: bool = True,
  alpha: float | None = None,
  dtype: str = "float32",
  **unknown: Any,
) -> dict[str, Any]:
  """Measures how experts differ from a base. Writes `diagnostics.json`, and returns its contents.

  Args:
    base: Any model that `rl_lm.merge` takes.
    experts: One or more others.
    workdir: An earlier result that differs moves to `evaluations/`.
    threshold: An entry has changed if it moved by more than this.
    spectra: Whether to measure spectral drift and kappa, which take nearly all of the time.
    alpha: If given, also writes the one expert to `hf/`, with (1 - alpha) times the base's
      singular values plus alpha times its own.
    dtype: That model's.
    **unknown: Refused by name.
  """
  names = input_names(base, experts)
  if unknown:
    raise UserError(
      f"Diagnosing has no option {next(iter(unknown))!r}. It takes: threshold, spectra, alpha."
    )
  with as_user_error():
    diagnostics = Diagnostics(threshold=threshold, spectra=spectra)
    swap = None if alpha is None else SpectrumSwap(alpha=alpha)
  if swap and len(experts) > 1:
    raise UserError("The option alpha swaps the spectrum of one expert. Name only one.")
  choose("dtype", dtype, DTYPES)
  folder = Workdir(workdir)
  with signals.handled(), locked(folder.path):
    if swap:
      check_can_write(folder, names)
    with open_inputs(names, folder) as inputs:
      with contextlib.closing(inputs.read("measuring")) as tensors:
        found = diagnostics.measure(tensors)
      first, *others = inputs.described()
      measured = [about | values for about, values in zip(others, found["experts"], strict=True)]
      results = {"base": first, "threshold": float(threshold), **found, "experts": measured}
      path = _save(folder, results)
      _print(results)
      print(f"These figures, and each matrix's, are in {path}")
      if swap:
        write_merged(folder, inputs, "spectrum_swap", swap, dtype)
        print(f"The model with the swapped spectrum is in {folder.hf}")
  return results


def _save(workdir: Workdir, results: Mapping[str, Any]) -> Path:
  path = workdir.path / "diagnostics.json"
  if path.is_file() and (old := path.read_bytes()) != files.as_json(results):
    files.write_bytes(files.unused(workdir.evaluations, "replaced-diagnostics-{}.json"), old)
  files.write_json(path, results)
  return path


def _print(results: Mapping[str, Any]) -> None:
  console = Console(markup=False, emoji=False, highlight=False)  # Names are the user's text.
  for number, expert in enumerate(results["experts"]):
    console.print(f"Expert {number} is {expert['name']}", soft_wrap=True)
  experts = {str(number): expert for number, expert in enumerate(results["experts"])}
  pairs = {"{} and {}".format(*pair["experts"]): pair for pair in results["pairs"]}
  for title, keys, rows in (("expert", _EXPERT_KEYS, experts), ("experts", _PAIR_KEYS, pairs)):
    table = Table(title, *(key.replace("_", " ") for key in keys), box=box.SIMPLE_HEAD)
    for name, row in rows.items():
      table.add_row(name, *("-" if row[key] is None else f"{row[key]:.4g}" for key in keys))
    if rows:
      console.print(table)
