"""What a config's keys become, and which of them are left without effect."""

import jax.numpy as jnp
import pytest

import rl_lm
from rl_lm.commands import resolve
from rl_lm.commands.idle_keys import warn_of_idle_keys
from rl_lm.config import changed, default_config, shipped_configs


def test_a_run_shorter_than_its_warm_up_keeps_that_slope():
  options = changed(default_config(), {"optimizer.warmup_steps": 100}).optimizer
  optimizer, params = resolve.optimizer_of("optimizer", options, 2), {"w": jnp.zeros(())}
  update, _ = optimizer.update({"w": jnp.ones(())}, optimizer.init(params), params)
  assert update["w"] == pytest.approx(-options.learning_rate / 100, rel=1e-4)


def test_a_bare_loss_may_ask_for_the_reference():
  def loss(stats, batch, coefficients): ...

  assert not resolve.objective_of(default_config(), loss).needs_reference
  loss.needs_reference = True
  assert resolve.objective_of(default_config(), loss).needs_reference


@pytest.mark.parametrize(
  ("key", "value", "idle_under", "read_under"),
  [
    ("data.filter", "level>1", {"data.train": "task:arithmetic"}, {"data.eval": "a.csv"}),
    ("data.filter", "level>1", {"data.train": "task:arithmetic"}, {"data.eval": "task:a,b=b.csv"}),
    ("optimizer.b2", 0.9, {"optimizer.name": "my.py:sgd"}, {"optimizer.name": "muon"}),
    ("optimizer.final_fraction", 0.1, {}, {"optimizer.decay": "cosine"}),
    ("mesh.sampler.tensor", 2, {}, {"mesh.sampler.devices": 2}),
    ("rollout.max_turns", 2, {}, {"rollout.environment": "tools"}),
    ("objective.clip_high", 0.3, {}, {"rl.epochs": 2}),
    ("objective.clip_low", 0.3, {}, {"rollout.max_staleness": 1}),
  ],
)
def test_a_key_without_effect_is_warned_of(key, value, idle_under, read_under, caplog):
  idle = changed(default_config(), {key: value, **idle_under})
  read = changed(idle, read_under)
  warn_of_idle_keys(read, bool(read.rollout.environment))
  assert not caplog.text
  warn_of_idle_keys(idle, False)
  assert f"Setting {key} has no effect" in caplog.text


@pytest.mark.parametrize("variant", ["", ":tiny"])
@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_sets_no_such_key(name, variant, caplog):
  config = rl_lm.load_config(name + variant)
  warn_of_idle_keys(config, bool(config.rollout.environment))
  resolve.objective_of(config)
  assert not caplog.text
