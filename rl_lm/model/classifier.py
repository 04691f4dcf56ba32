"""A decoder with one score for a whole text: transformers' sequence classifier with one label."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from rl_lm.errors import UserError
from rl_lm.mesh import abstract_weights
from rl_lm.model.architecture import Architecture, read_architecture
from rl_lm.model.card import ModelCard, read_config
from rl_lm.model.decoder import Decoder
from rl_lm.model.lora import Lora
from rl_lm.model.tensor_files import read_headers
from rl_lm.model.tokenizer import Tokenizer
from rl_lm.model.weights import check_headers, load_weights
from rl_lm.types import PyTree

_SUFFIX = "ForSequenceClassification"


def as_classifier(card: ModelCard, params: PyTree, score: jax.Array) -> tuple[ModelCard, PyTree]:
  """Returns a model to export, with the vector `score` in place of its output matrix."""
  family = "".join(part.capitalize() for part in card.config["model_type"].split("_"))
  config = {
    **card.config,
    "architectures": [family.replace("Gpt", "GPT") + _SUFFIX],
    "id2label": {"0": "LABEL_0"},
    "label2id": {"LABEL_0": 0},
    "pad_token_id": card.tokenizer.pad_id,
  }
  body = {name: weights for name, weights in params.items() if name != "lm_head"}
  card = dataclasses.replace(card, config=config, lora=Lora())
  return card, body | {"score": {"embedding": score[None]}}


@dataclasses.dataclass(frozen=True)
class Classifier:
  """A folder or hub id whose files have been checked.

  Attributes:
    pad_id: The score is read at the last token that is not this one.
  """

  name: str | Path
  arch: Architecture
  tokenizer: Tokenizer
  pad_id: int | None

  @classmethod
  def open(cls, name: str | Path) -> "Classifier":
    """Fetches the files, and reads no weights."""
    folder, config = read_config(name)
    _check_has_one_label(name, config)
    # A tied decoder has no output matrix to load.
    arch = read_architecture({**config, "architectures": None, "tie_word_embeddings": True})
    check_headers(name, read_headers(name), _abstract(arch))
    return cls(name, arch, Tokenizer.load(folder), config.get("pad_token_id"))

  def load(self, mesh: Mesh) -> PyTree:
    """Returns the decoder's weights, with the head under `score`."""
    return load_weights(self.name, abstract_weights(mesh, _abstract(self.arch)))


def _abstract(arch: Architecture) -> PyTree:
  head = jax.ShapeDtypeStruct((1, arch.width), jnp.float32)
  return Decoder(arch).abstract_params() | {"score": {"embedding": head}}


def _check_has_one_label(name: str | Path, config: Mapping[str, Any]) -> None:
  classes = config.get("architectures") or ["of no named class"]
  if not any(str(own).endswith(_SUFFIX) for own in classes):
    raise UserError(
      f"{name} is {classes[0]}, but a reward model must be a ...{_SUFFIX}. Name one, or train "
      "one with --config=reward_model."
    )
  labels = len(config["id2label"]) if config.get("id2label") else config.get("num_labels", 2)
  if labels != 1:
    raise UserError(f"{name} has {labels} labels, but a reward model has one. Name another.")
