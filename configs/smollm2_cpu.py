"""The main job on a pretrained model: ISO-AdamW, Trust Region Masking and a ternary reward.

  python -m rl_lm.main --config=smollm2_cpu --workdir=runs/smollm2_cpu

SmolLM2-135M-Instruct adds two numbers of 1 to 4 digits, or says "I don't know". It is sized for
two cores and 10 GB. docs/results.md has the figures.
"""

from ml_collections import ConfigDict

from rl_lm.config import default_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = default_config()
  config.model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"
  # The chat template would triple the tokens, and the warm start sets the format anyway.
  config.data.update(train="task:arithmetic", eval="task:arithmetic", chat=False)
  config.data.task.eval_examples = 400

  # The model must master the easiest level first, or always abstaining is its best policy.
  config.supervised.update(steps=48, batch_size=24, abstain_rates=(0.04, 0.16, 0.28, 0.4))
  config.supervised.optimizer.update(learning_rate=3e-4, warmup_steps=5, decay="cosine")

  config.rl.update(steps=30, minibatches=2)
  config.rollout.update(prompts_per_step=16, group_size=6, max_new_tokens=8, max_rows=96)
  config.reward.update(name="ternary", checker="integer")
  # Dividing by a group's spread would undo the meaning of the error penalty.
  config.advantage.name = "dr_grpo"
  config.objective.update(ratio_to="sampler", reduction="constant")
  config.trust_region.criterion = "max"
  # These matrices' singular values are 4 to 8, so this moves weights as AdamW would at 2e-5.
  config.optimizer.update(name="iso_adamw", learning_rate=3e-6)

  config.eval.samples = 2
  return shrink(config, variant)
