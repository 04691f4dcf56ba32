"""RLSF (arXiv 2507.21931) with DPO, on prompts alone. See docs/rlsf.md.

  python -m rl_lm.main --config=rlsf_dpo --workdir=runs/rlsf_dpo \
    --config.data.train=questions.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config


def get_config(variant: str = "") -> ConfigDict:
  config, ppo = (
    load_config(f"{name}:{variant}" if variant else name).unlock() for name in ("grpo", "rlsf")
  )
  for key in ("recipe", "model", "optimizer", "eval", "cot_decoding"):
    config[key] = ppo[key]
  config.rlsf = ConfigDict(
    {key: ppo.rlsf[key] for key in ("prompts", "branches", "min_gap", "only_extremes")}
  )
  config.rollout.update(collector="self_pairs", max_new_tokens=ppo.rollout.max_new_tokens)
  config.advantage.name, config.objective.name = "dr_grpo", "dpo"
  config.dpo = ConfigDict(dict(beta=0.2, label_smoothing=0.01))
  if not variant:
    config.rl.steps, config.rollout.prompts_per_step = 320, 32  # Five pairs for each prompt.
  return config
