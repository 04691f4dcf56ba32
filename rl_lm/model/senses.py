"""What a model can read besides text, as its `config.json` records that. See docs/media.md."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_lm.errors import UserError
from rl_lm.model.hub import fetch, read_json

KEY = "rl_lm_media"
VISION_FAMILY = "idefics3"
# A vision-language model's tensors that are not the decoder's.
VISION_TENSORS = ("model.vision_model.", "model.connector.")
TEXT_TENSORS = "model.text_model."
# Where a chat template leaves room for an image.
MARK = "<image>"


@dataclasses.dataclass(frozen=True)
class Senses:
  """A model's encoders and their settings.

  Attributes:
    image_encoder: The folder or hub id of a borrowed one. A vision-language model has its own.
    audio_encoder: Likewise.
    image_width: The width of a borrowed encoder's vectors, which a learned projector reads.
    audio_width: Likewise.
    tile_size: The side in pixels of what the image encoder reads at once, or 0 for its own.
    longest_edge: If not 0, an image is also scaled to this and cut into tiles.
    frames: How many frames of a video are shown, or 0 for the usual number.
  """

  image_encoder: str = ""
  audio_encoder: str = ""
  image_width: int = 0
  audio_width: int = 0
  tile_size: int = 0
  longest_edge: int = 0
  frames: int = 0

  @classmethod
  def read(cls, config: Mapping[str, Any]) -> "Senses":
    """Returns what a `config.json` records."""
    given, defaults = config.get(KEY, {}), dataclasses.asdict(cls())
    if not isinstance(given, dict) or any(
      key not in defaults or type(x) is not type(defaults[key]) for key, x in given.items()
    ):
      raise UserError(f"The model's config.json has a bad {KEY}: {given!r:.200}. Fetch it again.")
    return cls(**given)

  @property
  def projectors(self) -> tuple[tuple[str, int], ...]:
    """Each borrowed sense, with the width of its vectors."""
    widths = ("image", self.image_width), ("audio", self.audio_width)
    return tuple((sense, width) for sense, width in widths if width)


def has_vision(config: Mapping[str, Any]) -> bool:
  """Whether this is the `config.json` of a vision-language model."""
  return config.get("model_type") == VISION_FAMILY


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
  """Returns the part of a `config.json` that describes the decoder."""
  if not has_vision(config):
    return config
  outer = {key: config.get(key) for key in ("tie_word_embeddings", "quantization_config")}
  return {"model_type": "llama", **config["text_config"], "architectures": None, **outer}


def image_settings(name: str, senses: Senses) -> dict[str, Any]:
  """Returns the `preprocessor_config.json` of a vision-language model, set as `senses` says."""
  folder = fetch(name, ["*.json"])
  old, new = (folder / f"{kind}_config.json" for kind in ("preprocessor", "processor"))
  settings = (read_json(new) if new.is_file() else {}).get("image_processor")
  settings = dict(settings or read_json(old), do_image_splitting=bool(senses.longest_edge))
  for key, size in (("max_image_size", senses.tile_size), ("size", senses.longest_edge)):
    settings |= {key: {"longest_edge": size}} if size else {}
  return settings


def write_processor(folder: Path, name: str, config: Mapping[str, Any]) -> None:
  """Writes the files with which transformers prepares images as training did."""
  settings = image_settings(name, Senses.read(config))
  pixels = config["vision_config"].get("patch_size", 32) * config.get("scale_factor", 2)
  tokens = (settings["max_image_size"]["longest_edge"] // pixels) ** 2
  processor = {"processor_class": "Idefics3Processor", "image_seq_len": tokens}
  (folder / "preprocessor_config.json").write_text(json.dumps(settings, indent=2))
  (folder / "processor_config.json").write_text(json.dumps(processor, indent=2))
