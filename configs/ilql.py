"""ILQL (arXiv 2206.11871) on your own logged responses and rewards. See docs/ilql.md.

  python -m rl_lm.main --config=ilql --workdir=runs/ilql \
    --config.data.train=logged.jsonl --config.data.eval=test.jsonl

A training row has `prompt`, `response` and `reward`. Evaluations and `--mode=sample` decode by the
learnt values, which the exported model lacks.
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.rollout.update(collector="logged", prompts_per_step=32, group_size=1)
  config.logged = ConfigDict(dict(response_field="", reward_field="", logprobs=False))
  config.advantage.name, config.objective.name = "token_rewards", "ilql"
  config.ilql = ConfigDict(
    dict(
      discount=0.99,
      trace_decay=0.0,
      expectile=0.7,
      cql_coefficient=0.01,
      likelihood_coefficient=1.0,
      polyak=0.05,
      learning_rate=1e-3,
    )
  )
  config.eval.collector = "value_guided"
  config.value_guided = ConfigDict(dict(beta=4.0))
  # The last token's Q must learn the reward, which then moves back by one token at a time.
  config.rl.steps, config.checkpoint.every = 2000, 500
  config.optimizer.learning_rate = 1e-5
  if variant == "tiny":
    config.data.row_function = "rl_lm.recipes.ilql:with_guess"
  return shrink(config, variant)
