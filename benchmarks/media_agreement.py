"""Compares SmolVLM's logits and Whisper's states with transformers', on your own files.

  python -m benchmarks.media_agreement --image=dress.jpg --audio=seven.wav

It needs the `oracle` and `media` extras.
"""

from typing import Any

import jax
import numpy as np
from absl import app, flags, logging

from rl_lm.data.packing import pack
from rl_lm.media import files
from rl_lm.media.audio import RATE, AudioEncoder
from rl_lm.media.encoders import Encoders, with_senses
from rl_lm.mesh import make_mesh
from rl_lm.model.card import ModelCard
from rl_lm.model.decoder import Decoder
from rl_lm.model.fused_attention import attention_for
from rl_lm.model.weights import load_weights
from rl_lm.types import Episode, Example

_MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolVLM-256M-Instruct", "Or a run's export.")
_WHISPER = flags.DEFINE_string("whisper", "openai/whisper-tiny", "The audio encoder.")
_IMAGE = flags.DEFINE_string("image", None, "An image file.")
_AUDIO = flags.DEFINE_string("audio", None, "A sound file of up to 30 seconds.")
_EDGE = flags.DEFINE_integer("longest_edge", 0, "As media.longest_edge.")
_QUESTION, _ANSWER = "What is this?", " A piece of clothing on a plain background."


def compare_image(path: str) -> None:
  import torch
  import transformers

  card = with_senses(ModelCard.load(_MODEL.value), {"longest_edge": _EDGE.value})
  medium, encoders, decoder = files.from_file("image", path), Encoders(card), Decoder(card.arch)
  chat: Any = [{"role": "user", "content": _QUESTION}]
  context = encoders.encode_prompt(card.tokenizer, chat, [medium])
  episode = Episode.given(Example("", ""), context, answer := card.tokenizer.encode(_ANSWER))
  batch, places = next(pack([episode], [1.0], 4096, encoders=encoders))
  params = load_weights(_MODEL.value, decoder.abstract_params())
  attention = attention_for(decoder, make_mesh())

  def hidden(params: Any, batch: Any) -> jax.Array:
    inputs = batch.inputs, batch.layout.position, attention(batch.layout), None, batch.media
    return decoder.forward(params, *inputs).hidden

  ours = np.asarray(jax.jit(hidden)(params, batch)[places[0]] @ decoder.head(params).T)

  processor = transformers.AutoProcessor.from_pretrained(_MODEL.value)
  chat[0]["content"] = [{"type": "image"}, {"type": "text", "text": _QUESTION}]
  sizes = {"size": {"longest_edge": _EDGE.value}} if _EDGE.value else {}
  inputs = processor(
    text=processor.apply_chat_template(chat, add_generation_prompt=True) + _ANSWER,
    images=[files.image_of(medium)],
    do_image_splitting=bool(_EDGE.value),
    return_tensors="pt",
    **sizes,
  )
  model = transformers.AutoModelForImageTextToText.from_pretrained(_MODEL.value, dtype="float32")
  with torch.no_grad():
    theirs = model(**inputs).logits[0, -len(answer) - 1 : -1].numpy()
  ids = [card.config["image_token_id"] if token < 0 else token for token in (*context, *answer)]
  print(f"Same {len(ids)} token ids: {ids == inputs['input_ids'][0].tolist()}")
  _report("Logits", ours, theirs)


def compare_audio(path: str) -> None:
  import torch
  import transformers

  sound = files.sound_of(files.from_file("audio", path), RATE)
  extract = transformers.AutoFeatureExtractor.from_pretrained(_WHISPER.value)
  features = extract(sound, sampling_rate=RATE, return_tensors="pt").input_features
  with torch.no_grad():
    theirs = transformers.WhisperModel.from_pretrained(_WHISPER.value).encoder(features)[0][0]
  ours = AudioEncoder(_WHISPER.value).encode(sound).reshape(-1, theirs.shape[1])
  _report("Whisper's states", ours, theirs[: len(ours)].numpy())


def _report(what: str, ours: np.ndarray, theirs: np.ndarray) -> None:
  print(f"{what} of up to {abs(theirs).max():.1f} differ by {abs(ours - theirs).max():.1e} at most")


def main(_: list[str]) -> None:
  logging.set_verbosity(logging.WARNING)
  if _IMAGE.value:
    compare_image(_IMAGE.value)
  if _AUDIO.value:
    compare_audio(_AUDIO.value)


if __name__ == "__main__":
  app.run(main)
