"""Everything in a Hugging Face model folder but the weights: its configs and its tokenizer."""

import dataclasses
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import logging

from rl_lm.errors import UserError
from rl_lm.model.architecture import Architecture, read_architecture
from rl_lm.model.hub import fetch, is_file_name, read_json
from rl_lm.model.lora import Lora, choose_lora, peft_config
from rl_lm.model.senses import has_vision, write_processor
from rl_lm.model.tokenizer import Tokenizer, byte_tokenizer

_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")
_TOKENIZER_FILES = (
  *("tokenizer*.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
  *("special_tokens_map.json", "chat_template.j*", "additional_chat_templates/*.jinja"),
)


@dataclasses.dataclass(frozen=True)
class ModelCard:
  """A model's `config.json`, `generation_config.json` and tokenizer.

  Attributes:
    lora: The adapters that are added to it.
    base: The folder or hub id that those belong on, if there is one.
    vision: For a vision-language model, the folder or hub id that holds its image encoder.
  """

  config: Mapping[str, Any]
  generation_config: Mapping[str, Any]
  tokenizer: Tokenizer
  lora: Lora = dataclasses.field(default_factory=Lora)
  base: str | None = None
  vision: str | None = None

  @property
  def arch(self) -> Architecture:
    """The decoder's dimensions."""
    return dataclasses.replace(read_architecture(self.config), lora=self.lora)

  def with_lora(
    self, rank: int, alpha: float, targets: Sequence[str] = (), base: str | None = None
  ) -> "ModelCard":
    """Describes the model with adapters on `targets`, or on every projection. Rank 0 is none."""
    lora = choose_lora(self.arch.projections, rank, alpha, targets)
    return dataclasses.replace(self, lora=lora, base=base)

  @classmethod
  def load(cls, name: str | Path) -> "ModelCard":
    """Reads a folder or a hub id. No weights are downloaded."""
    folder, config = read_config(name)
    arch = read_architecture(config)  # Refuses an unknown one before its tokenizer fails obscurely.
    generation = {}
    if (folder / "generation_config.json").is_file():
      generation = read_json(folder / "generation_config.json")
    tokenizer = Tokenizer.load(folder, [*_stop_ids(config), *_stop_ids(generation)])
    _check_tokenizer(name, tokenizer, arch)
    if not has_vision(config):
      return cls(config, generation, tokenizer)
    tokenizer.takes_parts = True
    if not tokenizer.has_chat_template and (path := folder / "chat_template.json").is_file():
      tokenizer.backend.chat_template = read_json(path).get("chat_template")
    return cls(config, generation, tokenizer, vision=str(name))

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
    generation = {**self.generation_config, "eos_token_id": list(self.tokenizer.stop_ids)}
    write_config(folder, self.config, dtype)
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
    self.tokenizer.backend.save_pretrained(folder)
    if self.vision:
      write_processor(folder, self.vision, self.config)
    if self.lora.rank:
      (folder / "adapter").mkdir(exist_ok=True)
      adapter = peft_config(self.lora, self.base, self.arch.gpt2, bool(self.vision))
      (folder / "adapter" / "adapter_config.json").write_text(json.dumps(adapter, indent=2))


def read_config(name: str | Path) -> tuple[Path, dict[str, Any]]:
  """Returns the local folder of a model's small files, and its `config.json`."""
  folder = fetch(name, _SMALL_FILES)
  if not (folder / "config.json").is_file():
    hint = f" For a run's result, use {folder / 'hf'}." if (folder / "hf").is_dir() else ""
    if (folder / "adapter_config.json").is_file():
      hint = " It is an adapter: name a model that it is merged into, such as a run's hf folder."
    raise UserError(f"{name} has no config.json, so it is not a Hugging Face model.{hint}")
  config = read_json(folder / "config.json")
  if config.pop("auto_map", None):  # An export must not point at code that it lacks.
    logging.warning("%s has code of its own, which is not run: it is read as a plain model.", name)
  return folder, config


def write_config(folder: Path, config: Mapping[str, Any], dtype: str) -> None:
  """Writes the `config.json` that goes with weights of type `dtype`."""
  config = {**config, "dtype": dtype, "torch_dtype": dtype}
  (folder / "config.json").write_text(json.dumps(config, indent=2))


def read_vocabulary(folder: Path) -> dict[int, str]:
  """Returns each token by its id, or nothing if the folder has no tokenizer."""
  if (path := folder / "tokenizer.json").is_file():
    import tokenizers  # Importing transformers would take seconds, and hundreds of megabytes.

    try:
      ids = tokenizers.Tokenizer.from_file(str(path)).get_vocab()
    except Exception as error:
      raise UserError(f"Cannot load the tokenizer in {folder}: {error}") from error
  elif (folder / "tokenizer.model").exists() or (folder / "vocab.json").exists():
    ids = Tokenizer.load(folder).backend.get_vocab()
  else:
    return {}
  return {number: token for token, number in ids.items()}


def copy_tokenizer(source: Path, target: Path) -> None:
  """Copies the tokenizer's files, its chat templates and the generation config, as they are."""
  for pattern in (*_TOKENIZER_FILES, "generation_config.json"):
    for path in source.glob(pattern):
      (copy := target / path.relative_to(source)).parent.mkdir(exist_ok=True)
      shutil.copyfile(path, copy)


def _stop_ids(config: Mapping[str, Any]) -> list[int]:
  given = config.get("eos_token_id")
  ids = [i for i in (given if isinstance(given, list) else [given]) if i is not None]
  if not all(isinstance(i, int) for i in ids):
    raise UserError(f"The model's eos_token_id is {given!r}. Make it a token id or a list of them.")
  return ids


def _check_tokenizer(name: str | Path, tokenizer: Tokenizer, arch: Architecture) -> None:
  if (tokens := tokenizer.backend.vocab_size) > arch.vocab_size:
    raise UserError(
      f"The tokenizer of {name} has {tokens} tokens, but the model has {arch.vocab_size}. "
      "Save the model's own tokenizer into its folder."
    )
  # Saving the tokenizer writes each template to a file of its name.
  templates = tokenizer.backend.chat_template
  for template in templates if isinstance(templates, dict) else ():
    if not is_file_name(template):
      raise UserError(f"{name} has a chat template named {template!r}, which is a path. Rename it.")
