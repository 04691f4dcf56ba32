"""Every policy-gradient config trains under a trust region, on stale batches, with ISO or LoRA.

To save time, most take one of the two. With EVERY_COMBINATION=1 in the environment, all take both.
"""

import os

import numpy as np
import pytest
import safetensors.numpy

import rl_lm
from rl_lm.commands.catalog import BUILT_IN
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.types import Score
from tests.commands.conftest import read_lines, small_config

WITH_BOTH = ["ppo", "armor"]  # They have weights beside the policy's: a head, and a reference.
WITH_ISO = [*WITH_BOTH, "dr_grpo", "gspo", "tic_grpo", "dapo", "clip_entropy", "rft"]
WITH_LORA = [*WITH_BOTH, "grpo", "rloo", "cispo", "grpo2", "actor_critic", "reinforce_pp"]
CONFIGS = list(dict.fromkeys(WITH_ISO + WITH_LORA))
if os.environ.get("EVERY_COMBINATION"):
  WITH_ISO = WITH_LORA = CONFIGS
# The advantages of recipes that need data of their own, each with what it reads.
ADVANTAGES = {
  "clipped_grpo": {},
  "prpo": {},
  "stc_advantage": {
    "rollout.collector": "outside_critiques",
    "rl.annotators": ("critique_tokens",),
  },
  "token_baseline": {"reward.name": "tests.commands.test_combinations:coin_by_token"},
  "turn_returns": {},
}
ISO = {
  "optimizer.name": "iso_adamw",
  "trust_region": {"criterion": "max", "max_threshold": 2e-3},
}
LORA = {
  "model.lora.rank": 2,
  "trust_region": {"criterion": "sampled_max", "max_threshold": 1e-3},
}


def coin(completion_ids, **kwargs):
  """Calls half of a random model's responses right."""
  return [float(ids[0] % 2) for ids in completion_ids]


def coin_by_token(episodes):
  return [Score(float(e.tokens[0] % 2), per_token=e.tokens % 2 / 4) for e in episodes]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
  """Returns the keys that all runs share, and the weights that they start from."""
  folder = tmp_path_factory.mktemp("base")
  config = changed(small_config(folder), {"rl.steps": 0, "data.eval": ""})
  rl_lm.train(config, folder / "run")
  keys = {
    "model.name": str(folder / "run/hf"),
    "data.train": config.data.train,
    "reward": {"name": "tests.commands.test_combinations:coin", "timeout": 0.0},
    "rollout": {"prompts_per_step": 2, "group_size": 6, "max_new_tokens": 6, "max_staleness": 1},
    "rl.steps": 3,
    "optimizer.measure_spectrum_every": 0,
    "mesh.data": 1,
  }
  return keys, safetensors.numpy.load_file(folder / "run/hf/model.safetensors")


def config_of(name, *keys):
  config = rl_lm.load_config(name)
  # Two updates for a batch at most, so that runs share the optimizer's program.
  config.rl.update(minibatches=min(config.rl.minibatches, 2), epochs=1)
  config.optimizer.learning_rate = 2e-3 / config.rl.minibatches  # So that all drift equally far.
  if "reset_reference" in config:
    config.reset_reference.every = 2
  for own in keys:
    config = changed(config, own)
  return config


def train(config, folder, before):
  """Returns the log, and each projection before and after, once the shared features have acted."""
  rl_lm.train(config, folder)
  lines = read_lines(folder / "metrics.jsonl")
  assert [line["staleness"] for line in lines] == [0, 1, 1]
  assert not any(line["skipped_updates"] for line in lines)
  stale = lines[1:]
  assert any(line["acceptance"] < 1 for line in stale)
  assert any(line["acceptance"] > 0 and line["grad_norm"] > 0 for line in stale)
  if "anchors" in config:
    assert lines[1]["reference_reset"] and all(line["anchors/keep_rate"] for line in lines)
  after = safetensors.numpy.load_file(folder / "hf/model.safetensors")
  kernels = [(before[name], after[name]) for name in before if "_proj." in name]
  assert kernels and all(np.abs(new - old).max() > 1e-4 for old, new in kernels)
  return lines, kernels


@pytest.mark.parametrize(
  "key", ["advantage.name", "objective.ratio", "objective.surrogate", "objective.critic"]
)
def test_no_built_in_is_left_out(key):
  used = {rl_lm.load_config(name)[key] for name in CONFIGS} | {*ADVANTAGES}
  assert BUILT_IN[key].keys() - used <= {"token_rewards"}  # That one feeds ILQL.


@pytest.mark.parametrize("name", WITH_ISO)
def test_with_iso(name, base, tmp_path):
  _, kernels = train(config_of(name, base[0], ISO), tmp_path, base[1])
  for pair in kernels:
    np.testing.assert_allclose(*np.linalg.svd(pair, compute_uv=False), atol=1e-5)


@pytest.mark.parametrize("name", WITH_LORA)
def test_with_lora(name, base, tmp_path):
  _, kernels = train(config_of(name, base[0], LORA), tmp_path, base[1])
  assert all(np.linalg.matrix_rank(new - old, tol=1e-5) <= 2 for old, new in kernels)


@pytest.mark.parametrize("name", ADVANTAGES)
def test_a_recipes_advantage_with_lora(name, base, tmp_path):
  keys = {"advantage.name": name} | ADVANTAGES[name]
  train(config_of("grpo", base[0], LORA, keys), tmp_path, base[1])


def test_on_stale_batches_the_correction_takes_the_lag_over_from_the_ratio(base, tmp_path):
  keys = {
    "objective": {"correction": "truncated_importance", "clip_low": 1e-3, "clip_high": 1e-3},
    "truncated_importance.cap": 1.01,
  }
  (fresh, *stale), _ = train(config_of("grpo", base[0], LORA, keys), tmp_path, base[1])
  assert fresh["importance_truncated_fraction"] == 0
  assert fresh["importance_weight_effective_share"] == pytest.approx(1)
  assert any(line["importance_truncated_fraction"] > 0 for line in stale)
  assert not any(line["clip_low_fraction"] or line["clip_high_fraction"] for line in stale)


def test_only_iso_with_lora_is_refused(base):
  with pytest.raises(UserError, match="ISO keeps singular values"):
    config_of("grpo", base[0], LORA, ISO)
