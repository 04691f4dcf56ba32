"""A chat message as OpenAI's protocol carries it, with its media inside."""

import base64
import io
import wave
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rl_lm.media import files
from rl_lm.media.audio import RATE
from rl_lm.media.images import FRAMES
from rl_lm.rewards.judges.quoting import without_template_tokens
from rl_lm.types import Medium

_LONGEST_EDGE = 2048


def as_sent(message: Mapping[str, Any]) -> dict[str, Any]:
  """Media are sent in the forms that every server takes: JPEG images, frames as those, and WAV."""
  sent = {key: value for key, value in message.items() if key != "media"}
  if isinstance(sent.get("content"), str):
    sent["content"] = without_template_tokens(sent["content"])
  if parts := [part for medium in message.get("media", ()) for part in _parts(medium)]:
    sent["content"] = [*parts, {"type": "text", "text": sent["content"]}]
  return sent


def _parts(medium: Medium) -> Iterator[dict[str, Any]]:
  if medium.kind == "audio":
    sound = np.clip(files.sound_of(medium, RATE), -1, 1)
    with wave.open(file := io.BytesIO(), "wb") as writer:
      writer.setparams((1, 2, RATE, len(sound), "NONE", ""))
      writer.writeframes((sound * 32767).astype("<i2").tobytes())
    yield {"type": "input_audio", "input_audio": {"data": _base64(file), "format": "wav"}}
    return
  is_video = medium.kind == "video"
  for image in files.frames_of(medium, FRAMES) if is_video else [files.image_of(medium)]:
    image.thumbnail((_LONGEST_EDGE, _LONGEST_EDGE))
    image.save(file := io.BytesIO(), "JPEG", quality=95)
    yield {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{_base64(file)}"}}


def _base64(file: io.BytesIO) -> str:
  return base64.b64encode(file.getvalue()).decode()
