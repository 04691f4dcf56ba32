"""Omni-RRM's GRPO stage against more SFT, on real photographs and recordings.

  python -m benchmarks.studies.omni_rrm CLOTHING_FOLDER DIGITS_FOLDER FOLDER [validation]

One new two-layer judge reads both, through SmolVLM's frozen image encoder and Whisper's. Each
response is a class's name. A wrong one is the label of another file, so words alone tell little,
and it makes a hard pair if the two classes are near. Both teachers are scripts that know the label
and err one time in ten. The held-out pairs have true labels.
"""

import dataclasses
import random
import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

import rl_lm
from benchmarks.studies.digit_tasks import write_rows
from rl_lm.checkpoints.files import read_json, write_json
from rl_lm.checkpoints.warm_starts import copy_warm_start
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures
from rl_lm.media import files
from rl_lm.model.card import ModelCard
from rl_lm.model.decoder import Decoder
from rl_lm.model.weights import save_weights
from rl_lm.recipes.omni_rrm.record import CRITERIA, Record
from rl_lm.recipes.omni_rrm.selection import Incumbent
from rl_lm.rewards.judges import Reply
from rl_lm.types import Example

SEEDS = {"validation": (100,), "test": (0, 1, 2)}
NEAR = (
  ("t-shirt", "longsleeve", "shirt", "outwear"),
  ("pants", "shorts", "skirt"),
  ("dress", "hat", "shoes"),
  ("zero", "one", "two"),
  ("three", "four", "five"),
  ("six", "seven", "eight", "nine"),
)
DIGITS = [name for group in NEAR[3:] for name in group]
_SFT_STEPS, _RL_STEPS, _BATCH, _GROUP = 400, 40, 16, 4
SHARED: dict[str, Any] = {
  "media": {
    "image_encoder": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "audio_encoder": "openai/whisper-tiny",
    "tile_size": 256,
  },
  "data.audio_field": "audio",
  "omni_rrm.text_only": "teacher,second_teacher",
  "teacher.factory": "benchmarks.studies.omni_rrm:Teacher",
  "second_teacher.factory": "benchmarks.studies.omni_rrm:SecondTeacher",
  "rubric_pair.template": "{question}{a}|{b}=",
  "supervised": {"steps": _SFT_STEPS, "batch_size": _BATCH},
  # Without the decay, RL's smaller steps might gain by settling the weights alone.
  "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2, "decay": "cosine"},
  "rollout": {"prompts_per_step": _BATCH, "group_size": _GROUP, "max_new_tokens": 24},
  "optimizer": {"name": "muon", "learning_rate": 1e-3, "measure_spectrum_every": 0},
  "rl": {"steps": _RL_STEPS, "microbatch_tokens": 256},
  "checkpoint.every": 0,
  "log.groups": 0,
}
# As many episodes as with RL.
_MORE_SFT = {"supervised.steps": _SFT_STEPS + _RL_STEPS * _GROUP, "rl.steps": 0}
ARMS: dict[str, dict[str, Any]] = {
  "omni_rrm": {},
  "all_pairs": {"omni_rrm.hard_only": False},
  "more_sft": _MORE_SFT,
  "reasoning_first": {"rubric_pair.reasoning_first": True},
  "reasoning_first_more_sft": {"rubric_pair.reasoning_first": True, **_MORE_SFT},
}
_PAIRS_A_FILE = {"train": 8, "held_out": 2}
_CANDIDATES, _RIGHT = 8, 0.3


class Item(NamedTuple):
  kind: str
  path: str
  label: str


def items_of(clothing: Path, digits: Path, split: str) -> dict[str, list[Item]]:
  """Both sets' own test splits are the test. Validation takes a part of the training files."""
  found: dict[str, list[Item]] = {"train": [], "validation": [], "test": []}
  for place, path in enumerate(sorted(clothing.resolve().glob("*/*/*.jpg"))):
    own = "test" if path.parts[-3] == "test" else "train" if place % 4 else "validation"
    found[own].append(Item("image", str(path), path.parent.name))
  for path in sorted(digits.resolve().glob("recordings/*.wav")):
    digit, _, take = path.stem.split("_")
    own = "test" if int(take) < 5 else "validation" if take == "8" else "train"
    found[own].append(Item("audio", str(path), DIGITS[int(digit)]))
  train = found["train"] + (found["validation"] if split == "test" else [])
  return {"train": train, "held_out": found[split]}


def is_near(a: str, b: str) -> bool:
  return any({a, b} <= set(group) for group in NEAR)


def record_of(label: str, a: str, b: str) -> Record:
  scores = (9 if x == label else 7 if is_near(x, label) else 2 for x in (a, b))
  passages = dict.fromkeys(CRITERIA, "both are equally good.")
  passages["accuracy"] = f"it is {label}, A says {a} and B says {b}."
  return Record.of(*scores, passages)  # type: ignore[call-arg,arg-type]


class Teacher:
  """Is told the label, and one time in ten takes the other response for it."""

  def __init__(self) -> None:
    self._random = random.Random(type(self).__name__)

  def generate(self, prompts: Sequence[Any], **_: Any) -> list[Reply]:
    replies = []
    for prompt in prompts:
      label, a, b = re.findall(r"<re[\w ]+>\n(.*)\n", prompt[0]["content"])
      seen = label if self._random.random() > 0.1 else a if label == b else b
      replies.append(Reply(record_of(seen, a, b).written()))
    return replies


class SecondTeacher(Teacher):
  """Errs on other pairs."""


def wrong_label(item: Item, among: Sequence[Item], rng: random.Random, near: bool | None) -> str:
  labels = [o.label for o in among if o.kind == item.kind and o.label != item.label]
  return rng.choice([x for x in labels if near in (None, is_near(x, item.label))])


def rows_of(items: Sequence[Item], each: int, labelled: bool) -> list[dict[str, Any]]:
  rng, rows = random.Random(0), []
  for item, number in ((item, number) for item in items for number in range(each)):
    a, b = rng.sample([item.label, wrong_label(item, items, rng, near=bool(number % 2))], 2)
    label = (
      {"record": record_of(item.label, a, b).written()} if labelled else {"answer": item.label}
    )
    rows.append({"question": "?", item.kind: item.path, "response_a": a, "response_b": b, **label})
  return rows


def write_model(folder: Path, seed: int) -> Figures:
  """A new model with a token for each class and each fixed phrase, so a record takes about 15."""
  names, card = [name for group in NEAR for name in group], ModelCard.from_scratch(2, 64, 4)
  records = [record_of("hat", "hat", "shoes").written(first) for first in (True, False)]
  varying = r'hat|shoes|\d|(?<=")A(?=")|(?<=\[)A'
  phrases = {piece for text in records for piece in re.split(varying, text) if len(piece) > 1}
  card.tokenizer.backend.add_tokens([*names, *sorted(phrases)])
  config = {**card.config, "vocab_size": len(card.tokenizer.backend)}
  (folder / "hf").mkdir(exist_ok=True)
  (card := dataclasses.replace(card, config=config)).save(folder / "hf")
  save_weights(folder / "hf", jax.jit(Decoder(card.arch).random_params)(jax.random.key(seed)))
  return {}


def best_of_n(run: Path, items: Sequence[Item]) -> dict[str, float]:
  """Each candidate is right with a chance of 0.3."""
  rng = random.Random(0)
  pools = [
    (
      Example(item.path, "?", media=[files.from_file(item.kind, item.path)]),
      [
        item.label if rng.random() < _RIGHT else wrong_label(item, items, rng, near=None)
        for _ in range(_CANDIDATES)
      ],
    )
    for item in items
  ]
  results = list(zip(items, pools, Incumbent(str(run)).choose(pools), strict=True))
  return {
    f"best of {n}": statistics.fmean(p[1][c.leaders[n - 1]] == i.label for i, p, c in results)
    for n in (1, 2, 4, _CANDIDATES)
  }


def main(clothing: Path, digits: Path, folder: Path, split: str = "test") -> None:
  model = rl_lm.sweep("grpo", folder / "model", {"new": write_model}, [0]).folders["new"][0] / "hf"
  items, data = items_of(clothing, digits, split), folder / f"{split}_data"
  data.mkdir(exist_ok=True)
  write_rows(data / "train.jsonl", rows_of(items["train"], _PAIRS_A_FILE["train"], labelled=False))
  for kind in ("image", "audio"):
    own = [item for item in items["held_out"] if item.kind == kind]
    write_rows(data / f"{kind}.jsonl", rows_of(own, _PAIRS_A_FILE["held_out"], labelled=True))
  keys = {
    "model.name": str(model),
    "omni_rrm.questions": str(data / "train.jsonl"),
    "data.eval": f"image={data}/image.jsonl,audio={data}/audio.jsonl",
  }
  config = changed(rl_lm.load_config("omni_rrm"), SHARED | keys)

  def figures(run: Path) -> Figures:
    if not (saved := run / "best_of_n.json").exists():
      write_json(saved, best_of_n(run, items["held_out"]))
    results = read_json(run / "eval.json")
    found: dict[str, float] = {}
    for kind, after in results["after"]["sets"].items():
      found |= {
        f"{kind} after SFT": results["before"]["sets"][kind]["correct"],
        kind: after["correct"],
        **{f"{kind}, {level}": rates["correct"] for level, rates in after["by_level"].items()},
        f"{kind}, shuffled": after["shuffled_correct"],
        f"{kind}, malformed": after["malformed"],
      }
    return found | read_json(saved)

  first = rl_lm.sweep(config, folder / split, {"omni_rrm": {}}, SEEDS[split]).folders["omni_rrm"]
  for seed, run in first.items():  # The two arms differ only in RL's pairs.
    copy_warm_start(run, folder / split / f"all_pairs/seed_{seed}")
  print(rl_lm.sweep(config, folder / split, ARMS, SEEDS[split], figures).table())


if __name__ == "__main__":
  main(*map(Path, sys.argv[1:4]), *sys.argv[4:])  # type: ignore[arg-type]
