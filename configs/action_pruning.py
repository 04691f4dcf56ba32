"""A language model picks tactics for a small PPO agent. See docs/action_pruning.md.

  pip install '.[action_pruning]'
  python -m rl_lm.main --config=action_pruning --workdir=runs/pruning

The model is frozen. `supervised.steps` fits it to the task's rule first, and `rl.steps` refines it
by GRPO afterwards. `action_pruning:tiny` does the latter, from random weights.

The default model, frozen, plans worse than chance. Name a more capable one, and compare it with
`action_pruning.planner=union` and `random`.
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.recipe, config.reward.name = "action_pruning", "none"
  config.action_pruning = ConfigDict(
    dict(
      task="nasim/small",
      planner="model",
      sample=True,
      plan_steps=5,
      escape=0.05,
      steps=32,
      test_episodes=50,
      rollout_steps=1024,
      epochs=8,
      learning_rate=1e-3,
      reward_scale=0.01,  # A goal node pays 100.
    )
  )
  config.data.system_prompt = "You plan moves in a game."
  config.rl.steps, config.optimizer.measure_spectrum_every = 0, 0

  config = shrink(config, variant)
  if variant:
    config.data.update(train="", eval="")
    config.model.scratch.update(layers=1, width=32, heads=2)
    config.action_pruning.update(task="nasim/tiny", steps=3, rollout_steps=128, test_episodes=4)
    config.supervised.steps = 0
    # At temperature 1, random weights have a favourite name, and every group would be flat.
    config.rollout.update(prompts_per_step=6, group_size=8, temperature=8.0)
    config.rl.update(steps=2, microbatch_tokens=384)
  return config
