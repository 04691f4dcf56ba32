"""Semantic IDs: each item's name in a few tokens, which items with like texts begin alike."""

import collections
import dataclasses
import itertools
import json
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.checkpoints import files, sharing
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.model.card import read_config, read_vocabulary
from rl_lm.model.hub import SCRATCH
from rl_lm.options import check_at_least, from_options
from rl_lm.recipes.gr2.catalog import Catalog, History
from rl_lm.recipes.gr2.rq_vae import RqVae, learn_codes
from rl_lm.rewards.judges.cache import fingerprint
from rl_lm.rollout.embedders import Embedder
from rl_lm.rollout.seeds import Stream

SECTION, FILE = "semantic_ids", "semantic_ids.json"
BEGIN, END = "<sid_begin>", "<sid_end>"


@dataclasses.dataclass(frozen=True)
class IdOptions(RqVae):
  """The config's section `semantic_ids`.

  Attributes:
    embedder: An encoder, or `file.py:function`. See docs/embeddings.md.
    characters: How much of an item's text it is given.
    random_last: Whether the last code is drawn at random, so that no two items share an ID.
    file: The `semantic_ids.json` of another run, to use in place of new IDs.
  """

  embedder: str = "sentence-transformers/all-MiniLM-L6-v2"
  characters: int = 256
  random_last: bool = True
  file: str = ""

  @classmethod
  def of(cls, config: ConfigDict) -> "IdOptions":
    """Reads and checks the section."""
    options = from_options(cls, SECTION, options_of(config, SECTION))
    check_at_least(1, SECTION, characters=options.characters)
    return options

  def check_can_name(self, items: int) -> None:
    """Refuses more items than there are IDs."""
    if items > self.codes**self.levels:
      raise UserError(
        f"{self.levels} levels of {self.codes} codes cannot name {items} items. Raise "
        f"{SECTION}.levels or {SECTION}.codes."
      )


class IdTokens(list[str]):
  """The tokens that IDs are written in: `model.new_tokens=semantic_ids`."""

  def __init__(self, *, config: ConfigDict, **section: Any) -> None:
    options = IdOptions.of(config)
    places = itertools.product(range(options.levels), range(options.codes))
    super().__init__([BEGIN, END, *itertools.starmap(_token, places)])


def spelled(codes: Sequence[int]) -> str:
  """Returns an ID as text, such as `<sid_begin><a_3><b_17><sid_end>`."""
  return "".join([BEGIN, *itertools.starmap(_token, enumerate(codes)), END])


def make_ids(
  catalog: Catalog, options: IdOptions, seed: int = 0, histories: Sequence[History] = ()
) -> tuple[np.ndarray, dict[str, Any]]:
  """Returns each item's codes, shape [N, levels], and figures about them. It runs on this host.

  Items that follow each other in `histories` are the pairs of the contrastive loss.
  """
  options.check_can_name(len(catalog))
  if (embedder := Embedder(f"{SECTION}.embedder", options.embedder)).is_policy:
    raise UserError(f"{SECTION}.embedder cannot be the policy, which needs the IDs first.")
  vectors = embedder.on_this_host([item.text[: options.characters] for item in catalog.items])
  pairs = [(a, b) for own in histories for a, b in itertools.pairwise(own.items) if a != b]
  model = RqVae(**{f.name: getattr(options, f.name) for f in dataclasses.fields(RqVae)})
  try:
    learned, lost = learn_codes(vectors, model, (seed, Stream.SEMANTIC_IDS), pairs)
  except ValueError as error:
    raise UserError(f"{SECTION}.{error}") from None
  codes = with_random_last(learned, options.codes, seed) if options.random_last else learned
  return codes, {
    "items": len(codes),
    "unique": unique_share(codes),
    "unique_as_learned": unique_share(learned),
    "unique_without_last": unique_share(learned[:, :-1]),
    "codes_used": [len(set(level)) for level in learned.T.tolist()],
    "variance_lost": lost,
  }


def with_random_last(codes: np.ndarray, count: int, seed: int) -> np.ndarray:
  """Draws the last level anew from `count` codes, without replacement inside each prefix."""
  random, codes = np.random.default_rng((seed, Stream.SEMANTIC_IDS, 1)), codes.copy()
  alike = collections.defaultdict(list)
  for place, prefix in enumerate(codes[:, :-1].tolist()):
    alike[tuple(prefix)].append(place)
  for places in alike.values():
    if len(places) > count:
      raise UserError(
        f"{len(places)} items share all codes but the last, which tells only {count} apart. Raise "
        f"{SECTION}.codes or {SECTION}.levels, or give items with the same text other texts."
      )
    codes[places, -1] = random.choice(count, len(places), replace=False)
  return codes


def unique_share(codes: np.ndarray) -> float:
  """Returns distinct IDs over items."""
  return len(np.unique(codes, axis=0)) / len(codes)


def ids_of_run(
  config: ConfigDict, workdir: Workdir, catalog: Catalog, histories: Sequence[History] = ()
) -> list[str]:
  """Returns each item's ID as text. They are made once, and kept in the workdir."""
  options, path = IdOptions.of(config), workdir.path / FILE
  inputs = [repr(options), config.seed, catalog.items, histories if options.contrastive else ()]
  origin = fingerprint(inputs)[:16]
  if not (files.exists(path) and files.read_json(path).get("origin") == origin):
    if workdir.has_checkpoint:
      raise UserError(
        f"{path} is gone, or is not of this catalogue, seed and section {SECTION}, but training "
        "has begun on its IDs. Resume the run as it was started, or choose a new workdir."
      )
    if options.file:
      codes, figures = read_ids(Path(options.file).expanduser(), catalog, options), None
    elif _knows_ids(config.model.name):
      raise UserError(
        f"{config.model.name} was trained on semantic IDs, and new ones would give its tokens "
        f"other meanings. Set {SECTION}.file to the {FILE} of its run."
      )
    else:
      codes, figures = hosts.on_first(lambda: make_ids(catalog, options, config.seed, histories))
      _report(figures)
    ids = {item.id: own for item, own in zip(catalog.items, codes.tolist(), strict=True)}
    saved = {"origin": origin, "figures": figures, "ids": ids}
    files.write_bytes(path, json.dumps(saved).encode())
  return list(map(spelled, read_ids(path, catalog, options).tolist()))


@sharing.by_first
def read_ids(path: Path, catalog: Catalog, options: IdOptions) -> np.ndarray:
  """Returns the codes that a run saved for the catalogue's items, shape [N, levels]."""
  if not path.is_file():
    raise UserError(f"{path}: no such file. Set {SECTION}.file to the {FILE} of a trained run.")
  ids = files.read_json(path).get("ids")
  for item in catalog.items:
    own = ids.get(item.id) if isinstance(ids, dict) else None
    whole = isinstance(own, list) and len(own) == options.levels
    if not whole or not all(type(code) is int and 0 <= code < options.codes for code in own or ()):
      raise UserError(
        f"{path} has {own!r:.60} for the item {item.id!r}, and not {options.levels} codes below "
        f"{options.codes}. Use the catalogue and the section {SECTION} that it was made with."
      )
  return np.array([ids[item.id] for item in catalog.items])  # type: ignore[index]


def _knows_ids(model: str) -> bool:
  return model not in ("", SCRATCH) and BEGIN in read_vocabulary(read_config(model)[0]).values()


def _token(level: int, code: int) -> str:
  return f"<{string.ascii_lowercase[level]}_{code}>"


def _report(figures: dict[str, Any]) -> None:
  if hosts.is_first():
    print(
      f"{figures['unique']:.1%} of the {figures['items']} semantic IDs are unique, and "
      f"{figures['unique_as_learned']:.1%} as learned. Codes in use by level: "
      f"{figures['codes_used']}."
    )
    if figures["unique"] < 0.99:
      logging.warning("Items that share an ID look the same. Set %s.random_last=True.", SECTION)
