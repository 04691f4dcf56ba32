"""Trains two SmolLM2 experts by RL, merges them, and scores every model on both tasks.

  python -m benchmarks.merge_smollm2 FOLDER [METHOD ...]

By default it runs every method, at its default options. The same command goes on where it stopped.
Responses are cut off after the answer on purpose, so training warns that they are truncated.
"""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = ("digits", "words")
TEST_PROMPTS, TRAIN_PROMPTS = 200, 400
METHODS = "iso average task_arithmetic ties dare dare_ties tsv ram ram_plus orthomerge"
WORDS = (
  "cat dog sun tree book fish door rain milk king ship road star bird lamp ring wall snow horse "
  "bread chair river stone cloud glass house apple train grass clock"
)
TEXT = "The last digit of 582 is 2. Words: cat rain lamp. Middle word: rain"
SHARED = (
  "--config=grpo",
  "--config.data.chat=false",
  "--config.reward.name=benchmarks.merge_smollm2:first_word",
  "--config.rollout.max_new_tokens=2",  # The answer, and what shows that it has ended.
)


def first_word(completions: list[str], answer: list[str], **_: Any) -> list[float]:
  """Rewards a response that starts with the answer. The base does not stop after it."""
  found = [re.findall(r"\w+", text)[:1] for text in completions]
  return [float(words == [gold]) for words, gold in zip(found, answer, strict=True)]


def problem(task: str, rng: random.Random) -> tuple[str, str]:
  if task == "digits":
    number = rng.randrange(100, 1000)
    return f"The last digit of {number} is ", str(number % 10)
  words = rng.sample(WORDS.split(), 3)
  return f"Words: {' '.join(words)}. Middle word:", words[1]


def write_data(folder: Path, task: str) -> None:
  rng = random.Random(task)
  problems: dict[str, str] = {}
  while len(problems) < TEST_PROMPTS + TRAIN_PROMPTS:
    problems.update([problem(task, rng)])
  rows = [json.dumps({"prompt": p, "answer": a}) + "\n" for p, a in problems.items()]
  folder.mkdir(parents=True, exist_ok=True)
  (folder / f"{task}-test.jsonl").write_text("".join(rows[:TEST_PROMPTS]))
  (folder / f"{task}-train.jsonl").write_text("".join(rows[TEST_PROMPTS:]))


def measured(workdir: Path, *flags: str) -> str:
  """Runs a command once, in a process of its own, and says what it cost."""
  record = workdir.with_suffix(".cost")
  if not record.exists():
    process = subprocess.Popen([sys.executable, "-m", "rl_lm.main", f"--workdir={workdir}", *flags])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
      sys.exit(f"The command for {workdir} failed.")
    seconds, size = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9
    record.write_text(f"{seconds:.0f} s of CPU, {size:.2f} GB")
  return record.read_text()


def train(folder: Path, task: str) -> str:
  write_data(folder, task)
  settings = {
    "model.name": BASE,
    "data.train": folder / f"{task}-train.jsonl",
    "rollout.prompts_per_step": 12,
    "rollout.max_rows": 96,
    "rl.steps": 16,
    "rl.microbatch_tokens": 256,
    "optimizer.learning_rate": 1e-5,
  }
  flags = [f"--config.{key}={value}" for key, value in settings.items()]
  return measured(folder / task, *SHARED, *flags)


def score(folder: Path, name: str) -> list[float]:
  """Returns the share of right answers on each task's test prompts, sampled at temperature 1."""
  from rl_lm.main import main

  workdir = folder / "scores" / name
  if not (workdir / "eval.json").exists():
    sets = ",".join(f"{task}={folder / task}-test.jsonl" for task in TASKS)
    flags = [
      f"--config.model.name={BASE if name == 'base' else folder / name / 'hf'}",
      f"--config.data.eval={sets}",
      f"--config.rollout.max_rows={TEST_PROMPTS}",
    ]
    if main(["--mode=eval", f"--workdir={workdir}", *SHARED, *flags]):
      sys.exit(f"Scoring {name} failed.")
  results = json.loads((workdir / "eval.json").read_text())["after"]["sets"]
  return [results[task]["correct"] for task in TASKS]


def logit_gaps(model: Path) -> dict[str, float]:
  """Compares our logits for `model` with transformers' for it, and for the base as a control."""
  import jax.numpy as jnp
  import numpy as np
  import torch
  from transformers import AutoModelForCausalLM, AutoTokenizer

  from rl_lm.model.attention import plain_attention
  from rl_lm.model.card import ModelCard
  from rl_lm.model.decoder import Decoder
  from rl_lm.model.weights import load_weights
  from rl_lm.types import Layout

  decoder = Decoder(ModelCard.load(model).arch)
  params = load_weights(model, decoder.abstract_params())
  ids = jnp.array([AutoTokenizer.from_pretrained(model).encode(TEXT)])
  positions = jnp.arange(ids.size)[None]
  attend = plain_attention(Layout(0 * ids, 0 * ids, positions))
  ours = decoder.forward(params, ids, positions, attend).hidden @ decoder.head(params).T
  gaps = {}
  for name in (str(model), BASE):
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    logits = theirs(torch.tensor(ids.tolist())).logits.detach().numpy()
    gaps[name] = float(np.abs(ours - logits).max())
  return gaps


def main() -> None:
  folder, methods = Path(sys.argv[1]), sys.argv[2:] or METHODS.split()
  # A child's peak memory starts from its parent's, so these run before anything heavy is imported.
  costs = {"base": "", **{task: train(folder, task) for task in TASKS}}
  models = f"--base={BASE}", f"--experts={','.join(str(folder / task) for task in TASKS)}"
  for method in methods:
    costs[method] = measured(folder / method, "--mode=merge", f"--method={method}", *models)
  diagnosing = measured(folder / "diagnostics", "--mode=diagnose", *models)
  for task in TASKS:
    swap = f"--experts={folder / task}", "--option=alpha=0", "--option=spectra=false"
    costs[f"{task}-swap"] = measured(folder / f"{task}-swap", "--mode=diagnose", models[0], *swap)

  scores = {name: score(folder, name) for name in costs}
  gaps = logit_gaps(folder / methods[0] / "hf")
  print(f"\n{'':16}", *(f"{task:>6} gain kept" for task in TASKS))
  for name, cost in costs.items():
    cells = [
      f"{scores[name][i]:6.3f} {(scores[name][i] - start) / (scores[task][i] - start):9.0%}"
      for i, (task, start) in enumerate(zip(TASKS, scores["base"], strict=True))
    ]
    print(f"{name:16}", *cells, "", cost)
  print(f"Diagnosing took {diagnosing}. See {folder / 'diagnostics' / 'diagnostics.json'}.")
  for name, gap in gaps.items():
    print(f"Our logits for {methods[0]} are within {gap:.1e} of transformers' for {name}.")


if __name__ == "__main__":
  main()
