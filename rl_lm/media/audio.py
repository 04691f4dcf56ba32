"""Sound, through Whisper's encoder."""

import numpy as np

from rl_lm.media import files
from rl_lm.media.frozen import Frozen, reading_config
from rl_lm.model.hub import SCRATCH
from rl_lm.model.towers import AudioTower, Stack
from rl_lm.types import Medium

RATE = 16_000
_WINDOW, _HOP = 400, 160
# The tower gives 50 states a second. So many are joined into one vector, to keep prompts short.
_JOINED = 4


class AudioEncoder:
  """Takes a Whisper model's folder or hub id, or `scratch`. Making one loads no weights.

  Attributes:
    width: Of its vectors.
  """

  def __init__(self, name: str, cache: str = "") -> None:
    if name == SCRATCH:
      tower, self._bands = AudioTower(Stack(16, 32, 1, 2), positions=20), 16
    else:
      with reading_config(name, "media.audio_encoder", "whisper", "openai/whisper-tiny") as config:
        sizes = ("d_model", "encoder_ffn_dim", "encoder_layers", "encoder_attention_heads")
        stack = Stack(*(config[size] for size in (*sizes, "activation_function")))
        tower = AudioTower(stack, config["max_source_positions"])
        self._bands = config["num_mel_bins"]
    self.width, self._samples = _JOINED * tower.stack.width, 2 * tower.positions * _HOP
    self._frozen = Frozen(name, tower, (2 * tower.positions, self._bands), cache)

  def layout(self, medium: Medium) -> list[str | int]:
    """Returns the count of vectors that stand for it, and a line break. It decodes the file."""
    return [_count(files.sound_of(medium, RATE)), "\n"]

  def vectors(self, medium: Medium) -> np.ndarray:
    """Shape [that count, width]."""
    return self._frozen.kept(medium.digest, lambda: self.encode(files.sound_of(medium, RATE)))

  def encode(self, sound: np.ndarray) -> np.ndarray:
    """Reads 30 seconds at a time, as Whisper was trained to, and drops the padding's states."""
    parts = np.pad(sound, (0, -len(sound) % self._samples)).reshape(-1, self._samples)
    states = np.concatenate([self._frozen(_log_mel(part, self._bands)) for part in parts])
    states = np.pad(states, [(0, -len(states) % _JOINED), (0, 0)])
    return states.reshape(-1, self.width)[: _count(sound)].copy()


def _count(sound: np.ndarray) -> int:
  return -(-len(sound) // (2 * _HOP * _JOINED))


def _log_mel(sound: np.ndarray, bands: int) -> np.ndarray:
  """Whisper's features, shape [frames, bands]. Its own extractor would import PyTorch."""
  from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

  filters = mel_filter_bank(1 + _WINDOW // 2, bands, 0, RATE / 2, RATE, "slaney", "slaney")
  window = window_function(_WINDOW, "hann")
  logs = spectrogram(sound, window, _WINDOW, _HOP, power=2, mel_filters=filters, log_mel="log10")
  logs = logs[:, :-1].T
  return ((np.maximum(logs, logs.max() - 8) + 4) / 4).astype(np.float32)
