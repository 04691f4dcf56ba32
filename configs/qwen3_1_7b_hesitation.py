"""Reinforced Hesitation on Qwen3-1.7B: Knights and Knaves, where a wrong answer costs something.

  python -m rl_lm.main --config=qwen3_1_7b_hesitation --mode=plan
  python -m rl_lm.main --config=qwen3_1_7b_hesitation --workdir=gs://BUCKET/hesitation \
    --distributed --config.reward.error_penalty=1

Planned for a TPU v6e slice of 16 chips; docs/planning.md has the figures. It has been compiled for
that slice, and has not run on one. The settings are the paper's (arXiv 2511.11500), which trains a
model for each penalty in 0, 1, 2, 5, 10 and 20. The puzzles and the wording are our own.
"""

from ml_collections import ConfigDict

from rl_lm.config import default_config, shrink

_INSTRUCTION = (
  "Reason inside <think></think>, then give your answer inside <answer></answer>. If you are not "
  "sure, or cannot finish within about 4000 tokens, answer <answer>I don't know</answer>."
)


def get_config(variant: str = "") -> ConfigDict:
  config = default_config()
  config.model.update(name="Qwen/Qwen3-1.7B", dtype="bfloat16", remat=True)
  config.mesh.update(topology="v6e:4x4", data=1, fsdp=8, tensor=2)
  config.data.update(train="task:knights_knaves", eval="task:knights_knaves")
  config.data.task.update(levels=(5, 6, 7), train_examples=80_000, eval_examples=10_000)
  config.data.instruction = _INSTRUCTION

  config.rollout.update(prompts_per_step=256, group_size=8, max_rows=256)
  config.rollout.update(max_prompt_tokens=650, max_new_tokens=4096)
  config.reward.update(name="ternary", answer_format="tags", checker="knights_knaves")
  # Dividing by a group's spread would undo the meaning of the error penalty.
  config.advantage.name = "dr_grpo"
  config.objective.reduction = "constant"

  config.rl.update(steps=312, microbatch_tokens=8192)
  config.optimizer.update(name="adamw", learning_rate=2e-6, max_grad_norm=1.0)
  config.eval.temperature = 0.0
  config.checkpoint.every = 10
  if not variant:
    return config

  # The small model does sums, and is taught the tags, which take 32 of its tokens.
  config.supervised.abstain_rates = (0.2,)
  config = shrink(config, variant)
  config.model.update(dtype="float32", remat=False)  # Quicker on a CPU.
  config.supervised.update(steps=120, batch_size=6)
  config.rollout.prompts_per_step = 4
  config.data.instruction, config.reward.checker = "", "integer"
  config.rollout.max_new_tokens = 48
  return config
