"""One trial of TRL.

Settings: `micro` (sequences per backward pass), `attention`, `cache` and `checkpointing`.
"""

import os
import tempfile
from typing import Any

import datasets
import torch
import transformers
import trl

from benchmarks.speed.workload import LEARNING_RATE, MODEL, Trial, spread_reward


def main() -> None:
  trial = Trial()
  work, settings = trial.workload, trial.settings
  torch.set_num_threads(len(os.sched_getaffinity(0)))
  tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
  model = transformers.AutoModelForCausalLM.from_pretrained(
    MODEL, dtype=torch.float32, attn_implementation=settings.get("attention", "sdpa")
  )
  model.generate = trial.timing(model.generate)

  def reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
    trial.tokens.append(sum(len(ids) for ids in completion_ids))
    return spread_reward(completions)

  class Clock(transformers.TrainerCallback):
    def on_step_end(self, *_: Any, **__: Any) -> None:
      trial.end_step()

  batching: dict[str, Any] = {
    "num_generations": work.group_size,
    "per_device_train_batch_size": settings["micro"],
    "gradient_accumulation_steps": work.prompts_per_step * work.group_size // settings["micro"],
    "max_steps": work.steps,
    "shuffle_dataset": False,
  }
  sampling: dict[str, Any] = {
    "max_completion_length": work.new_tokens,
    "generation_kwargs": {"min_new_tokens": 0 if work.ragged else work.new_tokens},
    "cache_implementation": settings.get("cache"),
    "top_k": 0,
  }
  update: dict[str, Any] = {
    "optim": "adamw_torch_fused",
    "learning_rate": LEARNING_RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "beta": 0.0,
    "bf16": False,
    "activation_checkpointing": settings.get("checkpointing", False),
  }
  with tempfile.TemporaryDirectory() as folder:
    quiet: dict[str, Any] = {
      "output_dir": folder,
      "save_strategy": "no",
      "report_to": "none",
      "disable_tqdm": True,
    }
    trl.GRPOTrainer(
      model,
      reward,
      trl.GRPOConfig(use_cpu=True, **batching, **sampling, **update, **quiet),
      datasets.Dataset.from_dict({"prompt": trial.prompts(tokenizer)}),
      processing_class=tokenizer,
      callbacks=[Clock()],
    ).train()
  trial.report(trl.__version__)


if __name__ == "__main__":
  main()
