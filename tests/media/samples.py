"""Small media files."""

import wave

import numpy as np
from PIL import Image

from rl_lm.media import files


def picture(path, seed=0, size=(40, 24)):
  pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
  Image.fromarray(pixels).save(path)
  return files.from_file("image", path)


def tone(path, hertz=440, seconds=0.25, rate=8000, channels=1):
  sound = 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)
  with wave.open(str(path), "wb") as file:
    file.setparams((channels, 2, rate, 0, "NONE", ""))
    file.writeframes(np.repeat(sound * 32767, channels).astype("<i2").tobytes())
  return files.from_file("audio", path)


def film(path, frames=10):
  """Frame n is a grey of 20 n."""
  import av

  with av.open(str(path), "w") as container:
    stream = container.add_stream("mpeg4", rate=5)
    stream.width = stream.height = 32
    for n in range(frames):
      pixels = np.full((32, 32, 3), 20 * n, np.uint8)
      container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
    container.mux(stream.encode())
  return files.from_file("video", path)
