"""Trains SmolVLM-256M-Instruct for some steps on real photographs and recordings.

  python -m benchmarks.omni_rrm_check CLOTHING_FOLDER DIGITS_FOLDER FOLDER [grpo] [images] [audio]

`grpo` is the config `image_grpo`. `images` is Omni-RRM with no script in it: SmolVLM-500M answers
with the picture and SmolLM2 without, and the two SmolVLMs are the teachers. `audio` goes on from
that judge with Whisper's encoder. No small teacher can hear, so there both are told the digit.
The last two show that the mechanism works on real models, and are too short to say what is learnt.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

import rl_lm
from benchmarks.studies.digit_tasks import write_rows
from benchmarks.studies.omni_rrm import NEAR, Item, items_of, wrong_label
from rl_lm.config import changed

_VLM, _LM = "HuggingFaceTB/SmolVLM-{}M-Instruct", "HuggingFaceTB/SmolLM2-{}M-Instruct"
_SHARED: dict[str, Any] = {
  "optimizer": {"learning_rate": 2e-6, "measure_spectrum_every": 0},
  "rl.microbatch_tokens": 256,
  "checkpoint.every": 0,
}
_JUDGE: dict[str, Any] = {
  "media.tile_size": 256,
  "omni_rrm": {"asking": "ratings", "response_tokens": 12},
  # A model that cannot see is so weak that no pair is within the usual margin.
  "rubric_pair": {"template": "Question: {question}\nA: {a}\nB: {b}", "hard_margin": 7},
  "supervised": {"batch_size": 1, "optimizer": {"learning_rate": 2e-4, "decay": "linear"}},
  "rollout": {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 112, "temperature": 0.7},
  "rl.steps": 2,
}


def grpo(items: dict[str, list[Item]], folder: Path) -> None:
  names = ", ".join(sorted(name for group in NEAR[:3] for name in group))
  question = f"Which of these is it: {names}? Answer in one word."
  for split, own in items.items():
    rows = [{"question": question, "image": i.path, "answer": i.label} for i in own]
    write_rows(folder / f"{split}.jsonl", [r for r in rows if r["image"].endswith(".jpg")])
  keys = {
    "data": {"train": f"{folder}/train.jsonl", "eval": f"{folder}/held_out.jsonl"},
    "rollout": {"prompts_per_step": 4, "max_new_tokens": 6},
    "eval.samples": 4,
    "rl.steps": 30,
  }
  _train("image_grpo", keys, folder / "grpo")


def images(items: dict[str, list[Item]], folder: Path) -> None:
  photographs = random.Random(0).sample([i for i in items["train"] if i.kind == "image"], 24)
  rows = [{"question": "What is in this photo?", "image": item.path} for item in photographs]
  write_rows(folder / "images.jsonl", rows)
  keys = {
    "omni_rrm": {**_JUDGE["omni_rrm"], "questions": f"{folder}/images.jsonl", "text_only": "weak"},
    "weak.model": _LM.format(135),
    "teacher.model": _VLM.format(500),
    "second_teacher.model": _VLM.format(256),
    "supervised.steps": 40,
  }
  _train("omni_rrm", _JUDGE | keys, folder / "images")


def audio(items: dict[str, list[Item]], folder: Path) -> None:
  rng, rows = random.Random(0), []
  for item in rng.sample([i for i in items["train"] if i.kind == "audio"], 16):
    said = (f"The digit {x}." for x in (item.label, wrong_label(item, items["train"], rng, None)))
    responses = dict(zip(("response_a", "response_b"), said, strict=True))
    rows.append(
      {"question": "What is said?", "audio": item.path, "answer": item.label, **responses}
    )
  write_rows(folder / "audio.jsonl", rows)
  own = {"questions": f"{folder}/audio.jsonl", "text_only": "teacher,second_teacher"}
  keys = {
    "model.name": str(folder / "images/hf"),
    "media.audio_encoder": "openai/whisper-tiny",
    "data": {"image_field": "", "audio_field": "audio"},
    "omni_rrm": _JUDGE["omni_rrm"] | own,
    "teacher.model": _VLM.format(500),
    "second_teacher.model": _LM.format(360),
    "supervised.steps": 8,
  }
  _train("omni_rrm", _JUDGE | keys, folder / "audio")


def _train(name: str, keys: dict[str, Any], run: Path) -> None:
  rl_lm.train(changed(rl_lm.load_config(name), _SHARED | keys), run)
  for path in run.glob("synthetic_pairs/*_summary.json"):
    print(path.read_text())
  for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
    shown = ("step", "reward", "outcome/", "flat_groups", "grad_norm", "mismatch")
    print({key: float(f"{x:.3g}") for key, x in line.items() if key.startswith(shown)})


def main(clothing: str, digits: str, folder: str, *parts: str) -> None:
  Path(folder).mkdir(parents=True, exist_ok=True)
  for part in (grpo, images, audio):
    if not parts or part.__name__ in parts:
      part(items_of(Path(clothing), Path(digits), "test"), Path(folder))


if __name__ == "__main__":
  main(*sys.argv[1:])
