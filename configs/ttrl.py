"""TTRL (arXiv 2504.16084): GRPO towards the majority's answer. See docs/evol_rl.md.

  python -m rl_lm.main --config=ttrl --workdir=runs/ttrl \
    --config.data.train=prompts.jsonl --config.data.eval=test.jsonl

The training file needs no answers. The settings are those of EVOL-RL's baseline.
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.rollout.update(collector="ttrl", group_size=32, max_new_tokens=1024)
  config.ttrl = ConfigDict(dict(votes=0))  # Twice the group size.
  config.rl.minibatches = 8  # An update for each prompt.
  config.objective.update(kl_coefficient=0.001, kl_estimator="k3")
  config.optimizer.update(learning_rate=5e-7, decay="cosine", warmup_steps=24)
  if not variant:
    config.data.instruction = r"Reason step by step, and put your final answer in \boxed{}."
    config.eval.update(samples=32, pass_at=(16,), temperature=0.6, top_p=0.95)
  return shrink(config, variant)
