"""Runs the preference configs on SmolLM2-135M-Instruct and real pairs, and prints what they logged.

  python -m benchmarks.preferences_check hh_rlhf FILE FOLDER CONFIG ...
  python -m benchmarks.preferences_check pandalm FILE FOLDER CONFIG ...

Only the few shortest pairs fit the limits, and every step takes all of them, at the config's own
rates. This shows that a method's mechanism works on a real model, and says nothing about what it
learns. A reward model's held-out scores are compared with those of its export in transformers.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import rl_lm
from rl_lm.checkpoints.files import read_json
from rl_lm.config import changed

STEPS = 3
_SIZES = {
  "hh_rlhf": {"max_prompt_tokens": 39, "max_new_tokens": 10, "prompts_per_step": 8},
  "pandalm": {"max_prompt_tokens": 48, "max_new_tokens": 12, "prompts_per_step": 15},
}
_SHOWN = ("step", "loss", "grad_norm", "margin", "accuracy", "reward", "value_loss", "truncated")


def train(data: str, source: str, name: str, workdir: Path) -> None:
  keys: dict[str, Any] = {
    "data": {"train": f"{source}@train", "eval": f"{source}@test"},
    "rollout": _SIZES[data],
    "rl": {"steps": STEPS, "epochs": 1},
    "optimizer.measure_spectrum_every": 0,
    "checkpoint.every": 0,
  }
  if name == "rlhf":
    pairs = _SIZES[data]["prompts_per_step"]
    keys["supervised"] = {"steps": STEPS, "batch_size": pairs}
    keys["rlhf"] = {"reward_steps": STEPS, "pairs_per_step": pairs}
  rl_lm.train(changed(rl_lm.load_config(name), keys), workdir)


def largest_difference(model: Path, evaluation: Path) -> float:
  """Between the saved scores of one response to each prompt, and transformers' scores."""
  import transformers

  tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
  classifier = transformers.AutoModelForSequenceClassification.from_pretrained(model)
  differences = []
  for (record,) in read_json(evaluation)["samples"]["test"]:
    prompt, ranked = record["prompt"], "chosen" in record["parts"]
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    reply = {"role": "assistant", "content": record["answer" if ranked else "completion"]}
    inputs = tokenizer.apply_chat_template([*chat, reply], return_tensors="pt", return_dict=True)
    ours = record["parts"]["chosen"] if ranked else record["reward"]
    differences.append(abs(classifier(**inputs).logits.item() - ours))
  return max(differences)


def main(data: str, source: str, folder: Path, names: Sequence[str]) -> None:
  for name in names:
    train(data, source, name, workdir := folder / f"{data}_{name}")
    for stage in (workdir / "supervised", workdir / "reward_model", workdir):
      if (path := stage / "metrics.jsonl").exists():
        print(path)
        for line in map(json.loads, path.read_text().splitlines()):
          print(*(f"{key} {line[key]:.4g}" for key in _SHOWN if key in line), sep=", ")
    if model := {"reward_model": workdir / "hf", "rlhf": workdir / "reward_model/hf"}.get(name):
      difference = largest_difference(model, workdir / f"evaluations/test-{STEPS}.json")
      print(f"Largest difference from transformers' scores: {difference:.1e}")


if __name__ == "__main__":
  main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4:])
