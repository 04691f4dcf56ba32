"""EVOL-RL (arXiv 2509.15194): TTRL with novelty, an entropy bonus and a higher clip.

  python -m rl_lm.main --config=evol_rl --workdir=runs/evol_rl \
    --config.data.train=prompts.jsonl --config.data.eval=test.jsonl

The training file needs no answers. See docs/evol_rl.md.
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config


def get_config(variant: str = "") -> ConfigDict:
  config = load_config(f"ttrl:{variant}" if variant else "ttrl").unlock()
  del config["ttrl"]
  config.rollout.collector = "evol_rl"
  embedder = "policy" if variant else "sentence-transformers/all-MiniLM-L6-v2"
  config.evol_rl = ConfigDict(dict(votes=0, embedder=embedder, mean_weight=0.5))
  config.objective.update(clip_high=0.28, entropy_coefficient=0.003)
  return config
