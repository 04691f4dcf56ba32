"""Everything in a Hugging Face model folder but the weights: its configs and its tokenizer."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_lm.errors import UserError
from rl_lm.model.architecture import Architecture, read_architecture
from rl_lm.model.tokenizer import Tokenizer, byte_tokenizer

_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")


@dataclasses.dataclass(frozen=True)
class ModelCard:
  """A model's `config.json`, `generation_config.json` and tokenizer."""

  config: Mapping[str, Any]
  generation_config: Mapping[str, Any]
  tokenizer: Tokenizer

  @property
  def arch(self) -> Architecture:
    """The decoder's dimensions."""
    return read_architecture(self.config)

  @classmethod
  def load(cls, name: str | Path) -> "ModelCard":
    """Reads a folder or a hub id. No weights are downloaded."""
    folder = fetch(name, _SMALL_FILES)
    if not (folder / "config.json").is_file():
      hint = f" For a run's result, use {folder / 'hf'}." if (folder / "hf").is_dir() else ""
      raise UserError(f"{name} has no config.json, so it is not a Hugging Face model.{hint}")
    config, generation = read_json(folder / "config.json"), {}
    read_architecture(config)  # Refuses an unknown one before its tokenizer can fail obscurely.
    if (folder / "generation_config.json").is_file():
      generation = read_json(folder / "generation_config.json")
    stop_ids: list[int] = []
    for ids in (config.get("eos_token_id"), generation.get("eos_token_id")):
      stop_ids += [ids] if isinstance(ids, int) else ids or []
    return cls(config, generation, Tokenizer.load(folder, stop_ids))

  @classmethod
  def from_scratch(cls, layers: int, width: int, heads: int) -> "ModelCard":
    """Describes a new byte-level Llama."""
    if width % (2 * heads):
      raise UserError(f"model.scratch.width ({width}) must be a multiple of twice the heads.")
    tokenizer = byte_tokenizer()
    config = {
      "architectures": ["LlamaForCausalLM"],
      "model_type": "llama",
      "vocab_size": len(tokenizer.backend),
      "hidden_size": width,
      "intermediate_size": 4 * width,
      "num_hidden_layers": layers,
      "num_attention_heads": heads,
      "max_position_embeddings": 4096,
      # A small head has few frequencies, and they should tell near positions apart.
      "rope_theta": 100.0,
      "tie_word_embeddings": True,
      "bos_token_id": None,
      "eos_token_id": tokenizer.stop_ids[0],
    }
    return cls(config, {}, tokenizer)

  def save(self, folder: Path, dtype: str = "float32") -> None:
    """Writes the files that go with weights of type `dtype`."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {**self.config, "dtype": dtype, "torch_dtype": dtype}
    generation = {**self.generation_config, "eos_token_id": list(self.tokenizer.stop_ids)}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
    self.tokenizer.backend.save_pretrained(folder)


def fetch(name: str | Path, patterns: Sequence[str]) -> Path:
  """Returns the folder `name`, or one with the matching files of that model on the hub."""
  if (folder := Path(name).expanduser()).is_dir():
    return folder
  import huggingface_hub

  try:
    return Path(huggingface_hub.snapshot_download(str(name), allow_patterns=list(patterns)))
  except Exception as error:
    cause = str(error).strip().partition("\n")[0]
    raise UserError(
      f"The model {str(name)!r} is not a folder, and fetching it from the Hugging Face hub failed: "
      f"{cause}\nCheck model.name and the network; a gated model needs `hf auth login`."
    ) from error


def read_json(path: Path) -> dict[str, Any]:
  """Reads one of a model's JSON files."""
  try:
    return json.loads(path.read_bytes())
  except ValueError as error:
    raise UserError(f"{path} is not valid JSON: {error}") from None
