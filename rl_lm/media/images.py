"""Images and the frames of videos, as a vision-language model of the Idefics3 family reads them."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lm.errors import UserError
from rl_lm.media import files
from rl_lm.media.frozen import Frozen, reading_config
from rl_lm.model.hub import SCRATCH
from rl_lm.model.senses import VISION_FAMILY, Senses, image_settings
from rl_lm.model.towers import Stack, VisionTower
from rl_lm.types import Medium

FRAMES = 8
_DECODING = 1  # Raise it when a file decodes to other pixels, so that cached vectors go unused.
_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"
_MOST_TILES, _LONGEST_EDGE = 6, 4096  # The vocabulary names 6 rows and 6 columns.
_SCRATCH_TOWER = VisionTower(Stack(32, 64, 1, 2), patch=4, grid=4, merge=2, out_width=64)
_SCRATCH_SETTINGS: dict[str, Any] = {
  **{key: {"longest_edge": 16} for key in ("size", "max_image_size")},
  "do_image_splitting": False,
}


class ImageEncoder:
  """Making one checks the model's files, and loads no weights.

  Args:
    name: A vision-language model's folder or hub id, or `scratch`.
    senses: The sizes to read images at.
    cache: See `Frozen`.
    own: Whether the decoder is that model's, and so knows the tokens that go round a tile.

  Attributes:
    width: Of its vectors.
  """

  def __init__(self, name: str, senses: Senses, cache: str = "", own: bool = False) -> None:
    self._own, self._frames = own, senses.frames or FRAMES
    if name == SCRATCH:
      if senses.tile_size or senses.longest_edge:
        raise UserError("A scratch image encoder has one size. Unset media.tile_size and the edge.")
      tower, self._settings = _SCRATCH_TOWER, _SCRATCH_SETTINGS
      side = tower.patch * tower.grid
    else:
      example = "HuggingFaceTB/SmolVLM-256M-Instruct"
      key = "model.name" if own else "media.image_encoder"
      with reading_config(name, key, VISION_FAMILY, example) as config:
        tower, self._settings = _tower(config), image_settings(name, senses)
        side = self._settings["max_image_size"]["longest_edge"]
    _check_sizes(tower, side, senses.longest_edge)
    self.width, self._per_tile = tower.out_width, (side // tower.patch // tower.merge) ** 2
    self._frozen = Frozen(name, tower, (3, side, side), cache)

  def layout(self, medium: Medium) -> list[str | int]:
    """Returns the texts and the counts of vectors that stand for it. It decodes the file."""
    if medium.kind == "video":
      return self._tile(_WHOLE, _AROUND) * len(files.frames_of(medium, self._frames))
    width, height = files.image_of(medium).size
    rows = columns = 0
    if self._settings["do_image_splitting"]:
      _, rows, columns = self._processor.get_number_of_image_patches(height, width, {})
    pieces: list[str | int] = []
    for row in range(1, rows + 1):
      for column in range(1, columns + 1):
        pieces += self._tile(f"<row_{row}_col_{column}>")
      pieces.append("\n\n" if row == rows else "\n")
    return pieces + self._tile(_WHOLE, _AROUND)

  def vectors(self, medium: Medium) -> np.ndarray:
    """Shape [the sum of the layout's counts, width]."""

    def compute() -> np.ndarray:
      if medium.kind == "video":
        return self._encode(files.frames_of(medium, self._frames), do_image_splitting=False)
      return self._encode([files.image_of(medium)])

    key = [_DECODING, medium.digest, self._settings, self._frames if medium.kind == "video" else 1]
    return self._frozen.kept(json.dumps(key, sort_keys=True), compute)

  def _tile(self, label: str, end: str = "") -> list[str | int]:
    return [_AROUND + label, self._per_tile, end] if self._own else [self._per_tile, "\n"]

  def _encode(self, images: Sequence[Any], **settings: Any) -> np.ndarray:
    tiles = self._processor([list(images)], **settings)["pixel_values"][0]
    return np.concatenate([self._frozen(np.asarray(tile, np.float32)) for tile in tiles])

  @functools.cached_property
  def _processor(self) -> Any:
    from transformers.models.idefics3.image_processing_pil_idefics3 import (
      Idefics3ImageProcessorPil,
    )

    return Idefics3ImageProcessorPil.from_dict(dict(self._settings))


def _tower(config: dict[str, Any]) -> VisionTower:
  """What a file leaves out is as in transformers' `Idefics3VisionConfig`."""
  size = config["vision_config"].get
  stack = Stack(
    *(size("hidden_size", 1152), size("intermediate_size", 3072)),
    *(size("num_hidden_layers", 12), size("num_attention_heads", 16)),
    *(size("hidden_act", "gelu_pytorch_tanh"), size("layer_norm_eps", 1e-6)),
  )
  patch, out_width = size("patch_size", 32), config["text_config"]["hidden_size"]
  grid = size("image_size", 224) // patch
  return VisionTower(stack, patch, grid, config.get("scale_factor", 2), out_width)


def _check_sizes(tower: VisionTower, side: int, longest_edge: int) -> None:
  step, largest = tower.patch * tower.merge, tower.patch * tower.grid
  if side % step or side > largest:
    raise UserError(f"media.tile_size is {side}, but must be a multiple of {step}, to {largest}.")
  most = min(_MOST_TILES * side, _LONGEST_EDGE)
  if longest_edge % side or longest_edge > most:
    raise UserError(
      f"media.longest_edge is {longest_edge}, but must be a multiple of {side}, to {most}."
    )
