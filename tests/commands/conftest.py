import json

import pytest

from rl_lm.config import load_config


def varied(completions, **kwargs):
  """A reward with spread even for a random model."""
  return [float(sum(ord(c) % 3 == 0 for c in text)) for text in completions]


def write_rows(path, rows):
  path.write_text("".join(json.dumps(row) + "\n" for row in rows))
  return str(path)


def read_lines(path, timings=False):
  lines = [json.loads(line) for line in path.read_text().splitlines()]
  return [{k: v for k, v in line.items() if timings or "seconds" not in k} for line in lines]


@pytest.fixture
def config(tmp_path):
  """A few quick steps of a random model on six prompts."""
  config = load_config("grpo")
  config.model.name = "scratch"
  config.model.scratch.update(layers=1, width=16, heads=2)
  rows = [{"question": f"{n}+{n}=", "answer": 2 * n} for n in range(9)]
  config.data.train = write_rows(tmp_path / "train.jsonl", rows[:6])
  config.data.eval = write_rows(tmp_path / "test.jsonl", rows[6:])
  config.reward.name = "tests.commands.conftest:varied"
  config.rollout.update(prompts_per_step=2, group_size=4, max_new_tokens=8, temperature=0.7)
  config.optimizer.learning_rate = 1e-2
  config.rl.steps = 3
  config.mesh.data = 1
  return config
