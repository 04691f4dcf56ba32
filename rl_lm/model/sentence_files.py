"""Reads what a sentence-transformers model says about its use: pooling, length and tokenizer."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rl_lm.errors import UserError
from rl_lm.model.hub import is_file_name, read_json

# By name: its flag in older files, and the function from a text's states [T, width] to [width].
# Those files' modes are joined in this order.
POOLINGS: Mapping[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
  "cls": ("cls_token", lambda x: x[0]),
  "max": ("max_tokens", lambda x: x.max(0)),
  "mean": ("mean_tokens", lambda x: x.mean(0)),
  "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x: x.sum(0) / np.sqrt(len(x))),
  "weightedmean": ("weightedmean_tokens", lambda x: np.average(x, 0, 1 + np.arange(len(x)))),
  "lasttoken": ("lasttoken", lambda x: x[-1]),
}


@dataclasses.dataclass(frozen=True)
class SentenceSettings:
  """The defaults are those that sentence-transformers gives a plain encoder.

  Attributes:
    poolings: Keys of `POOLINGS`, whose results are joined.
    normalize: Whether vectors are scaled to length 1.
    max_tokens: The most tokens of a text, with the special ones. None leaves it to the tokenizer.
    lower_case: Whether texts are lowered before the tokenizer sees them.
    prompt: What goes before each text.
  """

  poolings: tuple[str, ...] = ("mean",)
  normalize: bool = False
  max_tokens: int | None = None
  lower_case: bool = False
  prompt: str = ""

  @classmethod
  def read(cls, name: str, folder: Path) -> "SentenceSettings":
    """Reads a model's folder, and refuses what would change the vectors but is not built here."""
    if not (folder / "modules.json").is_file():
      return cls()
    kinds, paths = _modules(folder / "modules.json")
    expected = ["Transformer", "Pooling", "Normalize"][: max(len(kinds), 2)]
    if kinds != expected or paths[0] or not is_file_name(paths[1]):
      raise UserError(
        f"{name} has the modules {', '.join(kinds)}. Only a Transformer in the top folder, a "
        "Pooling and perhaps a Normalize can be run. Name another model, or run this one in a "
        "function of your own (file.py:function)."
      )
    pooling = read_json(folder / paths[1] / "config.json")
    text, general = (
      _if_there(folder, pattern)
      for pattern in ("sentence_*_config.json", "config_sentence_transformers.json")
    )
    prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name")) or ""
    if prompt and not pooling.get("include_prompt", True):
      raise UserError(f"{name} pools without its prompt, which is not supported. Name another.")
    lower_case = bool(text.get("do_lower_case"))
    return cls(
      _poolings(name, pooling), "Normalize" in kinds, text.get("max_seq_length"), lower_case, prompt
    )


def load_tokenizer(folder: Path) -> tuple[Any, int]:
  """Returns a `tokenizers.Tokenizer` that does not pad, and the length that its files allow."""
  import transformers

  if not any((folder / file).exists() for file in ("tokenizer.json", "vocab.txt", "vocab.json")):
    raise UserError(f"{folder} has no tokenizer. Save the model's tokenizer into it.")
  try:
    loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    loaded.backend_tokenizer.no_padding()
  except Exception as error:
    raise UserError(f"Cannot load the tokenizer in {folder}: {error}") from error
  return loaded.backend_tokenizer, loaded.model_max_length


def _modules(path: Path) -> tuple[list[str], list[str]]:
  try:
    modules = json.loads(path.read_bytes())
    return [m["type"].rpartition(".")[2] for m in modules], [m["path"] for m in modules]
  except (ValueError, OSError, LookupError, TypeError, AttributeError) as error:
    raise UserError(f"{path} is not a list of modules ({error!r}). Fetch it again.") from None


def _if_there(folder: Path, pattern: str) -> dict[str, Any]:
  return next(map(read_json, sorted(folder.glob(pattern))), {})


def _poolings(name: str, config: Mapping[str, Any]) -> tuple[str, ...]:
  flagged = [mode for mode, (flag, _) in POOLINGS.items() if config.get(f"pooling_mode_{flag}")]
  named = config.get("pooling_mode") or flagged or "mean"
  modes = (named,) if isinstance(named, str) else tuple(named)
  if unknown := set(modes) - set(POOLINGS):
    raise UserError(f"{name} pools by {unknown.pop()!r}. Known are: {', '.join(POOLINGS)}.")
  return modes
