"""Trains SmolLM2 for three steps, and checks the export with transformers and PEFT.

  python -m benchmarks.lora DATA WORKDIR RANK

DATA is a file of questions, such as GSM8K's. Rank 0 trains the whole model, to compare the memory.
"""

import json
import resource
import sys
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

import rl_lm
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import models, trained
from rl_lm.model.attention import plain_attention
from rl_lm.types import Layout

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Tom has 3 boxes of 12 eggs, and he breaks 5. So he has 3 * 12 - 5 = 31 eggs left."


def digits(completions: Sequence[str], **kwargs: Any) -> list[float]:
  """Short answers are never right, so correctness would leave every group flat."""
  return [float(sum(map(str.isdigit, text))) for text in completions]


def main() -> None:
  data, workdir, rank = sys.argv[1], Workdir(sys.argv[2]), int(sys.argv[3])
  config = rl_lm.load_config("grpo")
  config.model.name, config.data.train, config.rl.steps = MODEL, data, 3
  config.model.lora.update(rank=rank, alpha=32.0)
  config.rollout.update(prompts_per_step=2, group_size=4, max_new_tokens=24)
  config.objective.kl_coefficient = 0.01
  config.optimizer.learning_rate = 3e-4 if rank else 1e-5
  rl_lm.train(config, workdir.path, reward=digits)
  print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")
  for step in map(json.loads, (workdir.path / "metrics.jsonl").read_text().splitlines()):
    print({name: step[name] for name in ("step", "reward", "grad_norm", "mismatch", "kl")})

  import peft  # Only now, as PyTorch's memory is not the run's.
  import torch
  from transformers import AutoModelForCausalLM

  card, run, _ = models.open_model(config, workdir)
  trained.load_policy(config, trained.find_trained(config, workdir, named=False), run)
  ids, params = jnp.array([card.tokenizer.encode(TEXT)]), run.params["policy"]
  positions = jnp.arange(ids.size)[None]
  attend = plain_attention(Layout(0 * ids, 0 * ids, positions))
  ours = run.decoder.forward(params, ids, positions, attend).hidden @ run.decoder.head(params).T
  others = {"base": (AutoModelForCausalLM, MODEL), "merged": (AutoModelForCausalLM, workdir.hf)}
  if rank:
    others["adapter"] = peft.AutoPeftModelForCausalLM, workdir.hf / "adapter"
  for name, (kind, source) in others.items():
    model = kind.from_pretrained(str(source), dtype=torch.float32)
    theirs = model(torch.tensor(ids.tolist())).logits.detach().numpy()
    print(f"Largest difference from the policy's logits, {name}: {np.abs(ours - theirs).max():.1e}")


if __name__ == "__main__":
  main()
