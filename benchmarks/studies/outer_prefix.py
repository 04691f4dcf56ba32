"""Outer prefixes against GRPO, against the policy's own prefixes and against a random cut.

  python -m benchmarks.studies.outer_prefix FOLDER

The prompt `124679>17:` asks for some of six digits that add up to 17, as in `9;+6=15;+2=17`. Any
such digits in any order are right. The policy's base is mostly shown the largest digit first. The
weak model, a GPT-2 with a tokenizer of its own, is mostly shown the smallest first.
"""

import collections
import itertools
import random
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

import rl_lm
from benchmarks.studies.digit_tasks import write_rows
from rl_lm.checkpoints.files import read_json
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures, read_metric
from rl_lm.model.card import ModelCard
from rl_lm.model.decoder import Decoder
from rl_lm.model.tokenizer import Tokenizer, byte_tokenizer
from rl_lm.model.weights import save_weights

SEEDS = (0, 1, 2)
PASS_AT = (1, 8, 32)
_SPLITS = {"validation": slice(128), "test": slice(128, 384), "train": slice(384, 900)}
_SHOWN = slice(900, None)
_SORTED_SHARE = 0.8


def written(route: Sequence[int]) -> str:
  """Returns the steps that add these digits in this order."""
  steps = (
    f"+{digit}={total}" for digit, total in zip(route, itertools.accumulate(route), strict=True)
  )
  return ";".join([str(route[0]), *list(steps)[1:]])


def reaches_target(prompts: Sequence[str], completions: Sequence[str], **_: Any) -> list[float]:
  """The reward. Every step must be right, and use another of the prompt's digits."""

  def is_right(prompt: str, text: str) -> bool:
    digits, target = prompt.removesuffix(":").split(">")
    picked = [step.removeprefix("+")[:1] for step in text.split(";")]
    if not set(picked) <= set(digits) or len(set(picked)) < len(picked):
      return False
    route = [int(digit) for digit in picked]
    return text == written(route) and sum(route) == int(target)

  return [float(is_right(*pair)) for pair in zip(prompts, completions, strict=True)]


def _write_inputs(folder: Path, seed: int) -> Figures:
  draws, choices = random.Random(seed), collections.defaultdict(list)
  for digits in itertools.combinations(range(1, 10), 6):
    for some in (*itertools.combinations(digits, 3), *itertools.combinations(digits, 4)):
      choices[f"{''.join(map(str, digits))}>{sum(some)}:"].append(some)
  prompts = draws.sample(list(choices), len(choices))
  for split, part in _SPLITS.items():
    write_rows(folder / f"{split}.jsonl", ({"question": prompt} for prompt in prompts[part]))

  def shown(prompt: str, largest_first: bool) -> dict[str, str]:
    route = sorted(draws.choice(choices[prompt]), reverse=largest_first)
    if draws.random() > _SORTED_SHARE:
      draws.shuffle(route)
    return {"question": prompt, "answer": written(route)}

  for name in ("policy", "weak"):
    rows = [shown(prompt, name == "policy") for prompt in prompts[_SHOWN] * 16]
    write_rows(folder / f"{name}.jsonl", rows)
  _write_new_gpt2(folder / "gpt2", [row["answer"] for row in rows], seed)
  return {}


def _write_new_gpt2(folder: Path, texts: Sequence[str], seed: int) -> None:
  """Its tokenizer joins `;+`, so its tokens cross the ends of steps."""
  backend = byte_tokenizer().backend.train_new_from_iterator(texts, 280, show_progress=False)
  config = {"model_type": "gpt2", "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 64}
  ids = {"vocab_size": len(backend), "bos_token_id": None, "eos_token_id": backend.eos_token_id}
  card = ModelCard(config | ids, {}, Tokenizer(backend))
  card.save(folder)
  save_weights(folder, jax.jit(Decoder(card.arch).random_params)(jax.random.key(seed)))


def prepare(folder: Path, split: str) -> tuple[ConfigDict, dict[str, dict[str, Any]]]:
  """Trains the two models. Returns the config, which evaluates on `split`, and its arms."""
  inputs = rl_lm.sweep("grpo", folder / "inputs", {"new": _write_inputs}, [0]).folders["new"][0]
  config = rl_lm.load_config("outer_prefix")
  config.reward.update(name=f"{__name__}:reaches_target", timeout=0.0)
  config.rollout.update(prompts_per_step=16, max_new_tokens=22, max_rows=256)
  config.rl.update(steps=100, microbatch_tokens=512)
  config.optimizer.measure_spectrum_every = 0
  config.checkpoint.every = config.log.groups = 0
  starts = {"policy": "scratch", "weak": str(inputs / "gpt2")}
  training = {
    name: {
      "recipe": "rlvr",
      "model.name": start,
      "data.train": str(inputs / f"{name}.jsonl"),
      "supervised": {"steps": 500, "batch_size": 32},
      "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2, "decay": "cosine"},
      "rl.steps": 0,
    }
    for name, start in starts.items()
  }
  runs = rl_lm.sweep(config, folder / "models", training, [0]).folders
  base, weak = (str(runs[name][0] / "hf") for name in starts)
  shared = {
    "model.name": base,
    "weak.model": weak,
    "data": {"train": str(inputs / "train.jsonl"), "eval": str(inputs / f"{split}.jsonl")},
    "eval": {"samples": max(PASS_AT), "pass_at": PASS_AT},
    "optimizer": {"learning_rate": 4e-4, "decay": "cosine", "warmup_steps": 5},
    "outer_prefix": {"step_end": ";", "final_answer": ""},
  }
  return changed(config, shared), {
    "grpo": {"recipe": "rlvr"},
    "foreign": {},
    "own": {"weak.model": base},
    "foreign_random_cut": {"outer_prefix.cut": "random"},
  }


def figures(run: Path) -> Figures:
  """Test results, with no prefix, and means over the last fifth of training."""
  steps = read_json(run / "config.json")["rl"]["steps"]

  def tested(step: int) -> dict[str, float]:
    found = read_json(run / "evaluations" / f"test-{step}.json")
    (groups,) = found["samples"].values()
    # Unlike pass@k, the number of different right answers does not stop at one.
    routes = [len({one["completion"] for one in group if one["reward"]}) for group in groups]
    passes = {f"pass@{k}": found["summary"][f"pass@{k}"] for k in PASS_AT}
    return {**passes, "right routes": statistics.fmean(routes)}

  def late(metric: str) -> float | None:
    values = [value for step, value in read_metric(run, metric).items() if step > 0.8 * steps]
    return statistics.fmean(values) if values else None

  return {
    **tested(steps),
    "plain entropy": late("plain/entropy") or late("entropy"),
    "prefixed reward": late("prefixed/reward"),
    **{f"{name} before": value for name, value in tested(0).items()},
  }


if __name__ == "__main__":
  root = Path(sys.argv[1])
  settings, arms = prepare(root, "test")
  print(rl_lm.sweep(settings, root / "study", arms, SEEDS, figures).table())
