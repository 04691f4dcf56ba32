"""Checks a finished ISO run's export with PyTorch, independently of the optimizer's own records.

  python -m benchmarks.check_export WORKDIR

It compares transformers' logits with those of the last checkpoint, and the exported matrices'
singular values, in float64, with those that the RL stage began with.
"""

import sys

import jax.numpy as jnp
import numpy as np
import torch
import transformers

import rl_lm
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import models, trained
from rl_lm.model.attention import plain_attention
from rl_lm.types import Layout

TEXT = "What is 4821 + 977?5798 What is 3 + 4?7 The sky is blue because"


def main() -> None:
  workdir = Workdir(sys.argv[1])
  config = rl_lm.load_config(workdir.config)
  card, run, _ = models.open_model(config, workdir)
  trained.load_policy(config, trained.find_trained(config, workdir, named=False), run)
  exported = transformers.AutoModelForCausalLM.from_pretrained(workdir.hf, dtype=torch.float32)

  ids, params = jnp.array([card.tokenizer.encode(TEXT)]), run.params["policy"]
  positions = jnp.arange(ids.size)[None]
  attend = plain_attention(Layout(0 * ids, 0 * ids, positions))
  ours = run.decoder.forward(params, ids, positions, attend).hidden @ run.decoder.head(params).T
  theirs = exported(torch.tensor(ids.tolist())).logits.detach().numpy()
  print(f"Largest difference in a logit: {np.abs(ours - theirs).max():.1e}")

  if config.supervised.steps:
    warm = workdir.store.newest(workdir.store.all("supervised"))
    start = warm.load({"policy.params": run.abstract_params})["policy.params"]
  else:
    start = models.initial_params(config, run)
  drifts, moves = [], []
  for name, weight in exported.named_parameters():
    if name.endswith("_proj.weight"):
      _, _, layer, _, projection, _ = name.split(".")
      old = np.asarray(start["layers"][projection]["kernel"][int(layer)], np.float64).T
      new = weight.detach().double().numpy()
      before, after = (np.linalg.svd(matrix, compute_uv=False) for matrix in (old, new))
      drifts.append(np.abs(after - before).max() / before[0])
      moves.append(np.linalg.norm(new - old, 2) / before[0])
  print(f"Of {len(drifts)} matrices, relative to each one's largest singular value:")
  print(f"  the largest change of a singular value is {max(drifts):.1e}")
  print(f"  the matrices themselves moved by {min(moves):.1e} to {max(moves):.1e}")


if __name__ == "__main__":
  main()
