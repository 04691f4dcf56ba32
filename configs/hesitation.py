"""Reinforced Hesitation on your own questions: +1 if right, 0 for "I don't know", -penalty if not.

  python -m rl_lm.main --config=hesitation --workdir=runs/hesitation \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl --config.reward.error_penalty=2

SmolLM2-135M-Instruct gives short answers after a warm start, which suits a CPU. `hesitation:paper`
has the model and the settings of arXiv 2511.11500 instead, with reasoning in tags, and needs
accelerators. The other `hesitation_*` configs add a data set's layout to either.
"""

from ml_collections import ConfigDict

from rl_lm.config import default_config, shrink

_BRIEFLY = 'Give only the answer. If you are not sure, say "I don\'t know".'
_IN_TAGS = (
  "Reason inside <think></think>, then give your answer inside <answer></answer>. If you are not "
  "sure, or cannot finish within about 4000 tokens, answer <answer>I don't know</answer>."
)


def get_config(variant: str = "") -> ConfigDict:
  config = default_config()
  config.reward.name = "ternary"
  # Dividing by a group's spread would undo the meaning of the error penalty.
  config.advantage.name = "dr_grpo"
  config.objective.reduction = "constant"
  if variant == "paper":
    return _as_in_the_paper(config)

  config.model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"
  config.data.instruction = _BRIEFLY
  # RL strengthens only what is sampled, and so small a model neither abstains nor keeps a format.
  config.supervised.update(steps=40, abstain_rates=(0.25,))
  config.supervised.optimizer.update(learning_rate=1e-4, warmup_steps=2, decay="linear")
  config.rollout.max_new_tokens = 32
  config.optimizer.learning_rate = 1e-5
  config.eval.samples = 4
  if variant:
    config = shrink(config, variant)
    config.supervised.update(steps=40, batch_size=8)
    config.data.instruction, config.eval.samples = "", 1
  return config


def _as_in_the_paper(config: ConfigDict) -> ConfigDict:
  config.model.update(name="Qwen/Qwen3-1.7B", dtype="bfloat16", remat=True)
  config.data.instruction, config.reward.answer_format = _IN_TAGS, "tags"
  config.rollout.update(prompts_per_step=256, group_size=8, max_rows=256)
  config.rollout.update(max_prompt_tokens=650, max_new_tokens=4096)
  config.rl.update(steps=312, microbatch_tokens=8192)
  config.optimizer.update(name="adamw", learning_rate=2e-6, max_grad_norm=1.0)
  config.eval.temperature = 0.0
  config.checkpoint.every = 10
  return config
