"""Finds and decodes media files. Every fault is a `UserError` that names the file."""

import contextlib
import hashlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rl_lm.errors import UserError
from rl_lm.extras import library
from rl_lm.types import Medium

# Other formats can run a program, as EPS does, or name more files and addresses, as playlists do.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_CONTAINERS = "wav,flac,mp3,ogg,aiff,aac,mov,mp4,m4a,matroska,webm,avi,gif,apng,mpeg,mpegts"
_STREAMED = 0x7FFF0000  # A writer that cannot seek back gives about the largest size.


def from_file(kind: str, path: str | Path) -> Medium:
  """Returns the medium in a file, which is read again when it is decoded."""
  return Medium(kind, str(path), _digest(kind, _read(kind, path)))


def from_bytes(kind: str, name: str, content: bytes) -> Medium:
  """Returns a medium that a row holds whole."""
  return Medium(kind, name, _digest(kind, content), content)


def content_of(medium: Medium) -> bytes:
  """Returns the file's bytes."""
  content = medium.content or _read(medium.kind, medium.name)
  if _digest(medium.kind, content) != medium.digest:
    raise UserError(f"The {medium.kind} {medium.name} has changed since it was read. Put it back.")
  return content


def image_of(medium: Medium) -> Any:
  """Returns a Pillow image in RGB: turned upright, and on white where it is transparent."""
  from PIL import Image, ImageOps

  with _decoding(medium) as stream:
    image = Image.open(stream, formats=_IMAGE_FORMATS)
    image.load()
    # Pillow's own conversion clips at 255. It gives a 16-bit PPM file the mode of 32 bits.
    deep = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    if image.mode in ("I", "F") and not deep:
      raise ValueError("its pixels are signed or 32-bit, so their range is unknown")
    upright = ImageOps.exif_transpose(image)
    if deep:
      upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    if upright.has_transparency_data:  # Some releases of transformers would show what it hides.
      white = Image.new("RGBA", upright.size, "white")
      upright = Image.alpha_composite(white, upright.convert("RGBA"))
    return upright.convert("RGB")


def frames_of(medium: Medium, count: int) -> list[Any]:
  """Returns the middle frame of each of `count` equal parts, or all of a shorter video's."""
  with _opened(medium, "video") as frames:
    total = sum(1 for _ in frames)
  wanted = {(2 * part + 1) * total // (2 * count) for part in range(count)}
  with _opened(medium, "video") as frames:
    if not total:
      raise ValueError("it has no frames")
    return [_upright(frame) for number, frame in enumerate(frames) if number in wanted]


def sound_of(medium: Medium, rate: int) -> np.ndarray:
  """Returns the mean of the channels, from -1 to 1, at `rate` samples a second."""
  with _opened(medium, "audio") as frames:
    resampler = library("av", "media").AudioResampler("fltp", rate=rate)
    parts = [part.to_ndarray() for frame in (*frames, None) for part in resampler.resample(frame)]
    if not parts:
      raise ValueError("it has no sound")
    if not np.isfinite(sound := np.concatenate(parts, axis=1).mean(0)).all():
      raise ValueError("it holds NaN or infinity")
    return sound


def _upright(frame: Any) -> Any:
  """A phone stores its frames as the sensor lay, with a matrix that av does not apply."""
  from PIL import Image

  if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
    return frame.to_image()
  (right, x_to_y, _), (y_to_x, down, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3)
  pixels = np.asarray(frame.to_image())
  if abs(x_to_y) > abs(right):
    pixels, right, down = pixels.swapaxes(0, 1), y_to_x, x_to_y
  return Image.fromarray(pixels[:: -1 if down < 0 else 1, :: -1 if right < 0 else 1])


@contextlib.contextmanager
def _opened(medium: Medium, track: str) -> Iterator[Iterator[Any]]:
  av, options = library("av", "media"), {"format_whitelist": _CONTAINERS}
  with (
    _decoding(medium) as stream,
    av.open(stream, container_options=options, metadata_errors="ignore") as container,
  ):
    if not (tracks := getattr(container.streams, track)):
      raise ValueError(f"it has no {track} track")
    _check_is_whole(stream.getvalue())
    yield container.decode(tracks[0])


def _check_is_whole(content: bytes) -> None:
  """A cut file would decode as a shorter one, so it is held to the size that its header gives."""
  if content[:4] in (b"RIFF", b"FORM"):
    size = int.from_bytes(content[4:8], "little" if content[:4] == b"RIFF" else "big")
    cut = len(content) < size < _STREAMED
  elif content[:4] == b"\x1aE\xdf\xa3" and (start := content.find(b"\x18S\x80g", 0, 256)) > 0:
    width = 9 - content[start + 4].bit_length()  # Of Matroska's segment size, which marks its own.
    size = int.from_bytes(content[start + 4 : start + 4 + width], "big") - 2 ** (7 * width)
    cut = len(content) < size < 2 ** (7 * width) - 1
  else:
    cut = False
  if cut:
    raise ValueError("it is cut short")


@contextlib.contextmanager
def _decoding(medium: Medium) -> Iterator[io.BytesIO]:
  content = content_of(medium)
  try:
    yield io.BytesIO(content)
  except Exception as error:  # Decoders raise all sorts.
    cause = str(error).partition(" <_io")[0].removesuffix(": '<none>'")
    raise UserError(
      f"The {medium.kind} {medium.name} is damaged or of an unknown format ({cause}). Replace it, "
      "or remove its row."
    ) from None


def _read(kind: str, path: str | Path) -> bytes:
  try:
    if not Path(path).is_file():
      raise UserError(f"The {kind} {path} is missing. A path starts at the data file's folder.")
    return Path(path).read_bytes()
  except OSError as error:
    raise UserError(f"The {kind} {path!s:.200} cannot be read: {error.strerror}.") from None


def _digest(kind: str, content: bytes) -> str:
  return hashlib.sha256(kind.encode() + content).hexdigest()
