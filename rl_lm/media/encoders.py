"""A model's encoders: from a prompt with media to its ids, and from those to the model's inputs."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl_lm.errors import UserError
from rl_lm.media.audio import AudioEncoder
from rl_lm.media.images import ImageEncoder
from rl_lm.media.marks import placed
from rl_lm.model.card import ModelCard
from rl_lm.model.senses import KEY, MARK, Senses
from rl_lm.model.tokenizer import Tokenizer
from rl_lm.types import NO_ID, MediaToken, Medium, Messages

_KEPT_IN_MEMORY = 1024


class Encoders:
  """Those that a model's card calls for, which may be none. Any thread may use them.

  Attributes:
    widths: Of the vectors of each sense that the model has: `image`, `audio` or both.
  """

  def __init__(self, card: ModelCard, cache: str = "") -> None:
    senses = Senses.read(card.config)
    self._by_sense: dict[str, ImageEncoder | AudioEncoder] = {}
    if name := card.vision or senses.image_encoder:
      self._by_sense["image"] = ImageEncoder(name, senses, cache, own=bool(card.vision))
    if senses.audio_encoder:
      self._by_sense["audio"] = AudioEncoder(senses.audio_encoder, cache)
    self.widths = {sense: encoder.width for sense, encoder in self._by_sense.items()}
    self.vectors = functools.lru_cache(_KEPT_IN_MEMORY)(lambda m: self._encoder(m).vectors(m))
    self._layouts: dict[str, list[str | int]] = {}

  def reads(self, medium: Medium) -> bool:
    """Whether the model has the sense for it."""
    return medium.sense in self._by_sense

  def encode_prompt(
    self, tokenizer: Tokenizer, prompt: str | Messages, media: Sequence[Medium]
  ) -> tuple[int, ...]:
    """Like the tokenizer's method. It decodes each file once, and runs no encoder."""
    prompt, ordered = placed(prompt, media)
    first, *others = tokenizer.prompt_text(prompt).split(MARK)
    if len(others) != len(ordered):
      raise UserError(f"the chat template made {len(others)} of {MARK} for {len(ordered)} media.")
    pieces: list[str | MediaToken] = [first]
    for medium, text in zip(ordered, others, strict=True):
      if medium.digest not in self._layouts:
        self._layouts[medium.digest] = self._encoder(medium).layout(medium)
      places = itertools.count()
      for piece in (*self._layouts[medium.digest], text):
        if isinstance(piece, int):
          pieces += [*(MediaToken(medium, next(places)) for _ in range(piece)), ""]
        else:
          pieces[-1] = f"{pieces[-1]}{piece}"
    ids = list(tokenizer.encode_prompt(str(pieces[0])))
    for rest in pieces[1:]:
      ids += tokenizer.encode(rest) if isinstance(rest, str) else [rest]
    return tuple(ids)

  def _encoder(self, medium: Medium) -> ImageEncoder | AudioEncoder:
    if not self.reads(medium):
      fix = {
        "image": "model.name or media.image_encoder to HuggingFaceTB/SmolVLM-256M-Instruct",
        "audio": "media.audio_encoder to openai/whisper-tiny",
      }
      raise UserError(f"the model cannot read {medium.name}. Set {fix[medium.sense]} or the like.")
    return self._by_sense[medium.sense]


class Inputs:
  """Rows for the decoder to read.

  Attributes:
    ids: Shape [R, L], with NO_ID where a vector stands.
    media: By sense, the vectors [R, L, width], and 0 elsewhere.
  """

  def __init__(self, shape: tuple[int, int], encoders: Encoders | None) -> None:
    self.ids, self._encoders = np.zeros(shape, np.int32), encoders
    widths = encoders.widths if encoders else {}
    self.media = {sense: np.zeros((*shape, n), np.float32) for sense, n in widths.items()}

  def write(self, row: int, start: int, tokens: Sequence[int]) -> None:
    """Puts a prompt's tokens into a row."""
    ids = np.array(tokens, np.int64)
    self.ids[row, start : start + len(ids)] = np.maximum(ids, NO_ID)
    for place in np.flatnonzero(ids < 0).tolist():
      token = tokens[place]
      if not (self._encoders and isinstance(token, MediaToken)):
        raise ValueError("A prompt has a negative id, or media that this model has no encoder for.")
      vector = self._encoders.vectors(token.medium)[token.place]
      self.media[token.medium.sense][row, start + place] = vector


def with_senses(card: ModelCard, options: Mapping[str, Any]) -> ModelCard:
  """Records the config's `media` section in the card. A key that is unset leaves what it has."""
  old = Senses.read(card.config)
  given = {key: x for key, x in options.items() if x and key != "cache"}
  if not given:
    return card
  if card.vision and given.get("image_encoder"):
    raise UserError("The model has an image encoder of its own. Unset media.image_encoder.")
  card = _recording(card, dataclasses.replace(old, **given))
  senses, widths = Senses.read(card.config), Encoders(card).widths
  borrowed = {sense: n for sense, n in widths.items() if getattr(senses, f"{sense}_encoder")}
  for sense, width in old.projectors:
    if borrowed.get(sense) != width:
      raise UserError(
        f"The model's projector was trained on {getattr(old, f'{sense}_encoder')}, whose vectors "
        f"have another width. Unset media.{sense}_encoder."
      )
  recorded: dict[str, Any] = {f"{sense}_width": width for sense, width in borrowed.items()}
  return _recording(card, dataclasses.replace(senses, **recorded))


def check_same_senses(card: ModelCard, options: Mapping[str, Any]) -> None:
  """Refuses a `media` key that a trained workdir's own card would overrule."""
  for key, own in dataclasses.asdict(Senses.read(card.config)).items():
    if options.get(key) and options[key] != own:
      raise UserError(
        f"media.{key} is {options[key]!r}, but the run was trained with {own!r}. To try another, "
        "name the run's hf folder in model.name."
      )


def _recording(card: ModelCard, senses: Senses) -> ModelCard:
  settings = {key: x for key, x in dataclasses.asdict(senses).items() if x}
  return dataclasses.replace(card, config={**card.config, KEY: settings})
