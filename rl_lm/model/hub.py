"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rl_lm.errors import UserError

# In place of a model's name: a small one with random weights, and no files.
SCRATCH = "scratch"


def fetch(name: str | Path, patterns: Sequence[str], key: str = "model.name") -> Path:
  """Returns the folder `name`, or one with the matching files of that model on the hub.

  Errors tell the user to check the config key `key`.
  """
  if (folder := Path(name).expanduser()).is_dir():
    return folder
  if folder.exists():
    raise UserError(f"The model {str(name)!r} is a file. Name the folder that has its config.json.")
  import huggingface_hub.constants

  # It reads the variable of this name only as it is imported, which may have been long ago.
  huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
  try:
    return Path(huggingface_hub.snapshot_download(str(name), allow_patterns=list(patterns)))
  except Exception as error:
    raise UserError(f"The model {str(name)!r} {_why_not(error, key)}") from error


def _why_not(error: BaseException, key: str) -> str:
  from huggingface_hub import errors

  causes = (error, error.__cause__)
  if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
    return "is gated. Ask for access on its Hugging Face page, then run `hf auth login`."
  if any(isinstance(cause, errors.RepositoryNotFoundError) for cause in causes):
    return (
      f"is not a folder, and the Hugging Face hub does not know it. Check {key}; a private "
      "model needs `hf auth login`."
    )
  if isinstance(error, errors.HFValidationError):
    return f"is not a folder or a hub id. Check {key} (the current folder is {Path.cwd()})."
  first_line = str(error).strip().partition("\n")[0]
  return (
    f"is not a folder, and fetching it from the Hugging Face hub failed: {first_line}\n"
    f"Check {key} and the network."
  )


def read_json(path: Path) -> dict[str, Any]:
  """Reads one of a model's JSON files."""
  try:
    value = json.loads(path.read_bytes())
  except (ValueError, RecursionError, OSError) as error:
    raise UserError(f"{path} cannot be read as JSON ({error}). Fetch it again.") from None
  if not isinstance(value, dict):
    raise UserError(f"{path} does not hold a JSON object. Fetch it again.")
  return value


def is_file_name(name: Any) -> bool:
  """Whether a name from a model's files stays inside the folder that it is joined to."""
  return isinstance(name, str) and name not in ("", "..") and Path(name).name == name
