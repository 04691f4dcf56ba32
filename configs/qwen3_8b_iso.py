"""The ISO paper's recipe on Qwen3-8B-Base: ISO-AdamW under DAPO's loss, on maths problems.

  python -m rl_lm.main --config=qwen3_8b_iso --mode=plan
  python -m rl_lm.main --config=qwen3_8b_iso --workdir=gs://BUCKET/qwen3_8b_iso --distributed \
    --config.data.train=train.parquet --config.data.eval=test.parquet

Planned for a TPU v6e slice of 64 chips; docs/planning.md has the figures. It has been compiled for
that slice, and has not run on one. The settings are those that third parties report for the paper's
4B model (arXiv 2607.19331). The data is yours to name.
"""

from ml_collections import ConfigDict

from rl_lm.config import default_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = default_config()
  config.model.update(name="Qwen/Qwen3-8B-Base", dtype="bfloat16", remat=True)
  config.mesh.update(topology="v6e:8x8", data=1, fsdp=16, tensor=4)
  config.data.instruction = "Reason step by step, and put your final answer in \\boxed{}."

  config.rollout.update(prompts_per_step=256, group_size=12, max_rows=512)
  config.rollout.update(max_prompt_tokens=1024, max_new_tokens=8192)
  config.rollout.collector = "dynamic_sampling"

  config.rl.update(steps=210, microbatch_tokens=10_240)
  # The recipe's upper clip of 0.28 would act only with rl.minibatches above 1.
  config.objective.update(reduction="token_mean", kl_coefficient=1e-3)
  config.optimizer.update(name="iso_adamw", learning_rate=7.5e-7, max_grad_norm=1.0)
  config.checkpoint.every = 10
  if variant:
    config.model.update(dtype="float32", remat=False)  # Quicker on a CPU.
    config.data.instruction = ""
  return shrink(config, variant)
