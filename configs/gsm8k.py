"""GRPO on GSM8K with Qwen3-0.6B-Base, read through TensorFlow Datasets.

  python -m rl_lm.main --config=gsm8k --mode=plan
  python -m rl_lm.main --config=gsm8k --workdir=runs/gsm8k

Planned for one GPU of 40 GB, such as an A100. It has not run on one: on yours, the first command
says whether it fits. The rate and the batch are usual ones, and are not tuned.
"""

from ml_collections import ConfigDict

from rl_lm.config import default_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = default_config()
  config.model.update(name="Qwen/Qwen3-0.6B-Base", dtype="bfloat16")
  config.mesh.topology = "local"
  config.data.update(train="tfds:gsm8k/train", eval="tfds:gsm8k/test", chat=False)
  config.data.instruction = "Reason step by step, and put your final answer in \\boxed{}.\n"

  config.rollout.update(prompts_per_step=32, group_size=8, max_rows=128)
  config.rollout.update(max_prompt_tokens=256, max_new_tokens=512)
  config.rl.update(steps=230, microbatch_tokens=4096)  # About one epoch.
  config.optimizer.update(learning_rate=2e-6, warmup_steps=10)
  config.eval.temperature = 0.0
  if variant:
    config.model.update(dtype="float32", remat=False)  # Quicker on a CPU.
    config.data.instruction = ""
  return shrink(config, variant)
